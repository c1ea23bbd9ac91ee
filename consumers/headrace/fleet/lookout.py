"""One look for all the periodic chores, so that an idle worker asks MongoDB once and not once for each."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from headrace.fleet.base import Base
from headrace.model.durations import to_ms
from headrace.store.chores import Chore, pending_chores


class Lookout:
    def __init__(self, base: Base, chores: Mapping[Chore, Callable[[], Coroutine[Any, Any, None]]]) -> None:
        self._base = base
        self._chores = chores
        self._running: dict[Chore, asyncio.Task[None]] = {}

    async def keep(self, every_seconds: float) -> None:
        """Each chore has a task of its own, so one that waits for Kafka holds up no other.

        It looks one period ahead, and skips the next look if that finds nothing.
        """
        try:
            while True:
                pending = await pending_chores(self._base.store.database, to_ms(every_seconds))
                for chore, work in self._chores.items():
                    if chore in pending and (chore not in self._running or self._running[chore].done()):
                        self._running[chore] = self._base.tasks.spawn(work())
                await asyncio.sleep(every_seconds if pending else 2 * every_seconds)
        finally:
            for task in self._running.values():
                task.cancel()
