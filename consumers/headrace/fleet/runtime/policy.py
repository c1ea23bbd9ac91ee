"""A worker's copy of the controls: limits, pauses and switches."""

import asyncio

from headrace.engine.rules.admission import Policy
from headrace.model.controls import DEFAULTS, Control
from headrace.model.settings import ThrottleSettings
from headrace.store.store import Store

_FRESH_MS = 200
# A change may be stamped a while before it is stored, so each read goes back over this much.
_OVERLAP_MS = 5000
_RELOAD_MS = 60_000


class PolicyCache(Policy):
    def __init__(self, store: Store, throttle: ThrottleSettings) -> None:
        super().__init__(Control(DEFAULTS, 0, throttle.soft, throttle.hard, throttle.is_set))
        self._store = store
        self._read_at = 0
        self._reloaded_at = 0
        self._reading = asyncio.Lock()

    async def refresh(self, fresh_ms: int = _FRESH_MS) -> None:
        """Read the controls that have changed, unless that has just been done. Concurrent callers share a read."""
        asked = self._store.now()
        if asked - self._read_at < fresh_ms:
            return
        async with self._reading:
            if asked - self._read_at >= fresh_ms:
                await self._read(self._store.now())

    async def _read(self, now: int) -> None:
        reload = now - self._reloaded_at > _RELOAD_MS
        self.update(await self._store.controls.changed_since(0 if reload else self._read_at - _OVERLAP_MS))
        self._read_at = now
        if reload:
            self._reloaded_at = now
