"""A quarantine process, as its parent sees it."""

import asyncio

from headrace.fleet.runtime.metrics import Counts, Metrics
from headrace.fleet.runtime.pipes import Child, elapsed_while_waiting
from headrace.model.settings import Settings
from headrace.sdk.loading import AppSpec

PULSE_SECONDS = 1.0
_EXIT_SECONDS = 3
# What a process needs, after `drain_seconds`, to hand its runs back.
_HAND_BACK_SECONDS = 5


class ProcessStuck(Exception):
    """The process gave no sign of life for too long, and has been killed."""


class SpawnedProcess:
    """A quarantine process that is a real child of the worker.

    The parent sends a group's epochs, or None to make it give way. The child sends its owner name, its metrics' counts
    and whether it is free.
    """

    def __init__(
        self, settings: Settings, metrics: Metrics, parent: str, app_spec: AppSpec, failed_starts: int
    ) -> None:
        self._settings = settings
        self._metrics = metrics
        self._parent = parent
        self._app_spec = app_spec
        self._child = Child("headrace.fleet.process.quarantine_child")
        self._counts: Counts = {}
        # Twice the stall limit, so that code which the process can interrupt by itself fails with its own cause.
        self._silence_seconds = 2 * settings.delivery.stall_seconds
        # An app that is only slow to start gets longer each time.
        self._start_seconds = self._silence_seconds * 2 ** min(failed_starts, 3)
        self._drain_seconds = float("inf")
        self.owner = ""

    @property
    def memory_mb(self) -> float:
        return self._child.memory_mb

    async def open(self) -> bool:
        await self._child.start()
        setup = (self._app_spec, self._settings.model_dump_json(exclude_unset=True), self._parent)
        return await self._ask(setup, self._start_seconds)

    async def run(self, epochs: dict[str, int]) -> bool:
        return await self._ask(epochs, self._silence_seconds)

    def give_way(self) -> None:
        self._child.send(None)

    def drain(self) -> None:
        self._drain_seconds = self._settings.drain_seconds + _HAND_BACK_SECONDS
        self._child.terminate()

    async def close(self) -> None:
        await self._child.close(_EXIT_SECONDS)

    async def _ask(self, request: object, silence_seconds: float) -> bool:
        self._child.send(request)
        free = False
        while not free:
            try:
                self.owner, counts, free = await self._receive(silence_seconds)
            except EOFError:
                # An exit is a death whatever its status, because a step can end the process with 0 too.
                await self.close()
                return False
            self._metrics.add_counts(self._counts, counts)
            self._counts = counts
        return True

    async def _receive(self, silence_seconds: float) -> tuple[str, Counts, bool]:
        news: asyncio.Future[tuple[str, Counts, bool]] = asyncio.ensure_future(self._child.receive())
        silent = 0.0
        try:
            async for seconds in elapsed_while_waiting(news, PULSE_SECONDS / 4):
                silent += seconds
                self._drain_seconds -= seconds
                if silent > silence_seconds or (self._drain_seconds < 0 and silent > 2 * PULSE_SECONDS):
                    news.cancel()
                    await self._child.close()
                    raise ProcessStuck
            return news.result()
        finally:
            news.cancel()
