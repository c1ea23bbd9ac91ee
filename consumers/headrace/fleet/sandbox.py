"""Where trigger functions and queries run: no run exists to charge, so one that hangs or dies must cost only itself."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import structlog

from headrace.engine.functions import Call, evaluate, failed, outline
from headrace.fleet.base import Base
from headrace.fleet.pipes import Child
from headrace.sdk.app import Catalog

log = structlog.get_logger()

DEADLINE_SECONDS = 5
_START_SECONDS = 120
_RESTART_SECONDS = 3
_TICK_SECONDS = 0.5
_CALLS_AT_ONCE = 1000


class Sandbox(Protocol):
    async def open(self) -> None:
        """Get ready ahead of the first call. A sandbox that cannot start is an outage: this and `run` wait."""

    async def run(self, calls: Sequence[Call]) -> list[Any]:
        """For each call, what it gives or a Failure."""

    async def close(self) -> None: ...


class LocalSandbox:
    """In this process, with no deadline and no memory limit: for tests and simulation."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def open(self) -> None:
        pass

    async def run(self, calls: Sequence[Call]) -> list[Any]:
        return [evaluate(self._catalog, call) for call in calls]

    async def close(self) -> None:
        pass


class ProcessSandbox:
    """One child process, started on first use and replaced when it dies."""

    def __init__(self, base: Base, app_spec: str) -> None:
        self._greeting = (app_spec, outline(base.catalog), base.settings.quarantine.memory_mb)
        self._child: Child | None = None
        self._turn = asyncio.Lock()
        self._deaths = base.metrics.counter("sandbox_deaths", "Times that trigger functions or queries hung or died")

    async def open(self) -> None:
        async with self._turn:
            await self._started()

    async def run(self, calls: Sequence[Call]) -> list[Any]:
        results: list[Any] = []
        singly = False
        while len(results) < len(calls):
            asked = calls[len(results) : len(results) + (1 if singly else _CALLS_AT_ONCE)]
            try:
                async with self._turn:
                    await self._started()
                    results += await self._ask(msgspec.msgpack.encode(asked), DEADLINE_SECONDS)
            except (EOFError, TimeoutError) as error:
                hung = isinstance(error, TimeoutError)
                self._deaths.inc()
                log.warning("sandbox.hung" if hung else "sandbox.died", calls=len(asked))
                # A first death proves nothing even of a lone call: the process may have gone while it was idle.
                if singly or (hung and len(asked) == 1):
                    outcome = f"did not return within {DEADLINE_SECONDS} s" if hung else "killed its process"
                    results.append(failed(asked[0], outcome))
                singly = True
        return results

    async def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            await child.close()

    async def _started(self) -> None:
        while self._child is None:
            self._child = Child("headrace.fleet.sandbox_child")
            try:
                problem = await self._ask(self._greeting, _START_SECONDS)
            except (EOFError, OSError) as error:
                problem = f"its process did not come up ({type(error).__name__})"
            if problem is not None:
                await self.close()
                log.error("sandbox.not_started", cause=problem, outcome="trigger functions and queries wait")
                await asyncio.sleep(_RESTART_SECONDS)

    async def _ask(self, request: object, seconds: float) -> Any:
        """A child that does not answer is ended, so that no later request gets this one's answer."""
        assert self._child is not None
        answer = asyncio.ensure_future(self._child.ask(request))
        try:
            # In ticks, so that time in which this process was frozen or blocked is not held against the child.
            for _ in range(round(seconds / _TICK_SECONDS)):
                await asyncio.wait([answer], timeout=_TICK_SECONDS)
                if answer.done():
                    return answer.result()
            raise TimeoutError
        except BaseException:
            answer.cancel()
            await self.close()
            raise
