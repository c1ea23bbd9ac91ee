"""Calling asyncio code from any thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from headrace.client.forks import start_afresh_after_fork
from headrace.model.errors import HeadraceError

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")


class CoroutineRunner(Protocol):
    def call(self, coroutine: Coroutine[Any, Any, Result]) -> Result: ...

    def close(self) -> None: ...


class LoopThread:
    """Runs coroutines on an event loop that has a thread of its own. Each process starts one when it first calls."""

    def __init__(self) -> None:
        self._closed = False
        self._started: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._lock = threading.Lock()
        start_afresh_after_fork(self)

    def start_afresh(self) -> object:
        inherited, self._started, self._lock = self._started, None, threading.Lock()
        return inherited

    def call(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        if self._closed:
            coroutine.close()
            raise HeadraceError("this Client is closed; make a new one")
        loop, _ = self._started or self._start()
        # The caller's context goes along, so that a call made in a step knows its cause.
        future = copy_context().run(asyncio.run_coroutine_threadsafe, coroutine, loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._closed = True
        if self._started is not None:
            (loop, thread), self._started = self._started, None
            asyncio.run_coroutine_threadsafe(_end_other_tasks(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
        with self._lock:
            if self._started is None:
                # Not uvloop: once libuv has started threads, a forked child crashes at its exit.
                loop = asyncio.SelectorEventLoop()
                thread = threading.Thread(target=loop.run_forever, name="headrace-client", daemon=True)
                thread.start()
                self._started = loop, thread
            return self._started


async def _end_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


class Blocking:
    """A blocking wrapper of an asyncio object. Its methods are made with `blocking`."""

    __slots__ = ("_runner", "_wrapped")

    def __init__(self, runner: CoroutineRunner, wrapped: Any) -> None:
        self._runner = runner
        self._wrapped = wrapped


def blocking(
    method: Callable[Concatenate[Any, Parameters], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[Blocking, Parameters], Result]:
    @wraps(method)
    def call(self: Blocking, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._runner.call(method(self._wrapped, *args, **kwargs))

    return call
