"""Rotating master keys: data keys are wrapped again, and nothing that they encrypt is touched."""

from collections.abc import Sequence

from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.model.errors import ConfigError
from headrace.model.features import Feature
from headrace.model.logs import log
from headrace.store.data_keys import DataKeys
from headrace.store.store import Store
from headrace.store.workers import shared_features

LOOK_SECONDS = 10
# Clients that still have an older key first go on making data keys under it.
_AGAIN_MS = 600_000
_AT_ONCE = 500


class KeyRotation:
    def __init__(self, store: Store, share: ChoreShare, keys: Sequence[str]) -> None:
        from headrace.encryption.ciphers import MasterKeys

        self._store = store
        self._share = share
        self._masters = MasterKeys(keys)
        self.fingerprints = self._masters.fingerprints
        self._done_for: tuple[set[str], int] | None = None

    async def refuse_older_workers(self) -> None:
        now = self._store.now()
        if Feature.ENCRYPTION not in shared_features(e for e in await self._store.workers.all() if e["expires"] >= now):
            raise ConfigError(
                "encryption.keys is set, but a worker of an earlier release is alive, and could not read what this one "
                "would store. Upgrade every worker first, and then set the keys"
            )

    async def rewrap(self) -> None:
        """Wrap every data key under this worker's first key, and under no key that all workers have dropped."""
        if not self._share.includes("key-rotation"):
            return
        store, masters = self._store, self._masters
        in_use = {name for worker in await store.workers.all() for name in worker.get("master_keys", ())}
        in_use.update(self.fingerprints)
        if self._done_for == (done_for := (in_use, store.now() // _AGAIN_MS)):
            return
        data_keys, changes = DataKeys(store.database), []
        for each in await data_keys.all():
            is_current = self.fingerprints[0] in each.wrapped and in_use.issuperset(each.wrapped)
            if not is_current and (key := masters.unwrap(each.id, each.wrapped)):
                kept = {name: data for name, data in each.wrapped.items() if name in in_use}
                changes.append((each, kept | masters.wrap(each.id, key)))
        for first in range(0, len(changes), _AT_ONCE):
            await data_keys.rewrap(changes[first : first + _AT_ONCE])
        if changes:
            log.info("encryption.rewrapped", data_keys=len(changes), master_key=self.fingerprints[0])
        self._done_for = done_for
