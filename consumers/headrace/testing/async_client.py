"""The kit's client for async tests, whose event loop is not the kit's."""

import asyncio
import inspect
import threading
from collections.abc import Coroutine
from functools import wraps
from typing import Any, Self, cast

from headrace.client.async_run import AsyncRun
from headrace.client.controls import AsyncLimits, AsyncSchedules, AsyncWorkflows
from headrace.client.finding import AsyncRuns
from headrace.client.flows import AsyncFlows
from headrace.client.forms import AsyncForms
from headrace.client.hooks import AsyncHooks
from headrace.client.locks import AsyncLocks
from headrace.client.results import Paged
from headrace.client.retention import AsyncRetention
from headrace.client.rows import AsyncRows
from headrace.client.secrets import AsyncSecrets
from headrace.client.step_limits import AsyncStepLimits
from headrace.client.streams import AsyncChunks
from headrace.client.workspaces import AsyncWorkspaces
from headrace.model.streams import Chunk
from headrace.testing.world import World

_PARTS = (
    AsyncRun,
    AsyncChunks,
    AsyncFlows,
    AsyncSecrets,
    AsyncForms,
    AsyncHooks,
    AsyncLocks,
    AsyncRows,
    AsyncRuns,
    AsyncLimits,
    AsyncStepLimits,
    AsyncWorkflows,
    AsyncSchedules,
    AsyncWorkspaces,
    AsyncRetention,
)


class OnKitsLoop:
    """Stands for an `AsyncClient`, or for what one gives. Calls take turns, and the test's loop goes on meanwhile."""

    def __init__(self, world: World, target: object, turn: "threading.Lock | None" = None) -> None:
        self._world = world
        self._target = target
        self._turn = turn or threading.Lock()

    def __repr__(self) -> str:
        return repr(self._target)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def close(self) -> None:
        """It lives as long as its kit, so that code under test may close it."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (chunk := await self._finish(_next_of(cast(AsyncChunks, self._target)))) is None:
            raise StopAsyncIteration
        return chunk

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not inspect.ismethod(member):
            return self._wrapped(member)

        @wraps(member)
        async def finish(*arguments: Any, **keywords: Any) -> Any:
            return self._wrapped(await self._finish(member(*arguments, **keywords)))

        if inspect.iscoroutinefunction(member):
            return finish
        return lambda *arguments, **keywords: self._wrapped(member(*arguments, **keywords))

    async def _finish(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        # A step that uses the client is on the kit's loop already.
        in_step = asyncio.get_running_loop() is self._world.loop
        return await (coroutine if in_step else asyncio.to_thread(self._call, coroutine))

    def _call(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        with self._turn:
            return self._world.call(coroutine)

    def _wrapped(self, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], AsyncRun):
            return list(map(self._wrapped, value))
        if isinstance(value, Paged):
            return Paged(lambda cursor: self._finish(value.read(cursor)))
        return OnKitsLoop(self._world, value, self._turn) if isinstance(value, _PARTS) else value


async def _next_of(chunks: AsyncChunks) -> Chunk | None:
    # Not `anext` with a default, which would hide from the kit's clock that this waits for a stream.
    async for chunk in chunks:
        return chunk
    return None
