"""`headrace encryption`."""

from collections import Counter

from headrace.cli.common import ConfigOption, JsonOption, print_note, print_table
from headrace.cli.operating import counted, group, session
from headrace.encryption.ciphers import MasterKeys
from headrace.store.data_keys import DataKeys

app = group()


@app.callback()
def _group() -> None:
    pass


@app.command()
def status(json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show each master key, by fingerprint: who has it, and how many data keys would be lost without it."""
    with session(config) as on:
        store = on.connection.store
        here = MasterKeys(on.connection.settings.encryption.keys).fingerprints
        data_keys, workers = on.call(DataKeys(store.database).all()), on.call(store.workers.all())
    lists = [worker.get("master_keys", ()) for worker in workers if worker.get("role") != "quarantine"]
    held = Counter(name for names in lists for name in names)
    wraps = Counter(name for key in data_keys for name in key.wrapped)
    alone = Counter(name for key in data_keys if len(key.wrapped) == 1 for name in key.wrapped)
    rows = [
        {
            "fingerprint": name,
            "here": "no" if name not in here else "first" if name == here[0] else "yes",
            "workers": held[name],
            "wraps": wraps[name],
            "wraps alone": alone[name],
        }
        for name in dict.fromkeys((*here, *held, *wraps))
    ]
    print_table(rows, json=json, empty="Encryption is off: no process has `encryption.keys`, and there is no data key.")
    if rows and (keyless := sum(not names for names in lists)):
        print_note(f"{counted(keyless, 'worker')} with no `encryption.keys` would store payloads in plain.")
