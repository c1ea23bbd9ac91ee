"""Effects counted outside the product, in a file that survives SIGKILL of whoever wrote to it."""

import json
import os
import time
from pathlib import Path

from tests.support.waiting import wait_for, wait_for_async

VARIABLE = "HEADRACE_TEST_LEDGER"


class Ledger:
    def __init__(self, path=None):
        """With no path, the ledger of the fleet that started this process."""
        self.path = Path(path or os.environ[VARIABLE])

    def record(self, event, /, **fields):
        line = json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **fields}) + "\n"
        with self.path.open("ab", buffering=0) as file:  # One appending write, so processes never mix their lines.
            file.write(line.encode())

    def entries(self, event=None, /, **fields):
        """The entries, oldest first, that have this event and these fields."""
        wanted = fields if event is None else {"event": event, **fields}
        whole_lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [entry for entry in map(json.loads, whole_lines) if all(entry.get(k) == v for k, v in wanted.items())]

    def count(self, event=None, /, **fields):
        return len(self.entries(event, **fields))

    def wait(self, event, count=1, /, *, timeout=60, **fields):
        """Wait for at least `count` such entries, and return them."""
        wait_for(
            lambda: self.count(event, **fields) >= count,
            timeout,
            what=lambda: f"{count} of {event} {fields}, with {self.count(event, **fields)} so far",
        )
        return self.entries(event, **fields)

    def open_gate(self, name):
        """Let go of the steps that wait at this gate, now and later."""
        self._gate(name).touch()

    def is_open(self, name):
        return self._gate(name).exists()

    def wait_at_gate(self, name, timeout=300):
        wait_for(lambda: self.is_open(name), timeout, what=f"the gate {name}")

    async def wait_at_gate_async(self, name, timeout=300):
        await wait_for_async(lambda: self.is_open(name), timeout, what=f"the gate {name}")

    def _gate(self, name):
        return self.path.with_name(f"{self.path.name}.{name}.open")


def record(event, /, **fields):
    """For steps: write to the ledger of the fleet that runs them."""
    Ledger().record(event, **fields)
