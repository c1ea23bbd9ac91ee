"""Checking tenants' flows off the event loop, since reading YAML is slow."""

import asyncio
from collections import Counter
from collections.abc import Callable
from weakref import WeakValueDictionary

from headrace.client.flows import Checked
from headrace.web.bodies import busy

_WAITING_A_WORKSPACE = 8


class FlowChecks:
    """One check runs at a time, and workspaces take turns."""

    def __init__(self) -> None:
        self._one = asyncio.Lock()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waiting: Counter[str] = Counter()

    async def run(self, workspace: str, check: Callable[[], Checked]) -> Checked:
        if self._waiting[workspace] >= _WAITING_A_WORKSPACE:
            raise busy(f"This workspace has {_WAITING_A_WORKSPACE} flows waiting to be checked")
        self._waiting[workspace] += 1
        try:
            async with self._turns.setdefault(workspace, asyncio.Lock()), self._one:
                return await asyncio.to_thread(check)
        finally:
            self._waiting -= Counter([workspace])
