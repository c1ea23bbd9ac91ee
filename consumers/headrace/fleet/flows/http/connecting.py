"""Opening connections. A name is looked up once, and the address that was judged is the one connected to."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import httpcore

from headrace.fleet.flows.http.addresses import AddressGuard
from headrace.fleet.flows.http.errors import HttpError, HttpRefused

# Given a workspace and a host; given an address, a port and a timeout.
Resolve = Callable[[str, str], Awaitable[Sequence[str]]]
Connect = Callable[[str, int, float | None], Awaitable[httpcore.AsyncNetworkStream]]

_opened: ContextVar[list[httpcore.AsyncNetworkStream]] = ContextVar("opened")
_LOOKUP_THREADS = 64
_LOOKUPS_A_WORKSPACE = 4
# How long an address is tried if the host has another.
_ADDRESS_SECONDS = 3.0


class Resolver:
    """A lookup cannot be stopped, so it has a thread that the worker's own connections do not need."""

    def __init__(self, look_up: Callable[..., Sequence[Any]] = socket.getaddrinfo) -> None:
        self._look_up = look_up
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, "headrace-dns")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def __call__(self, workspace: str, host: str) -> list[str]:
        turns = self._turns.setdefault(workspace, asyncio.Semaphore(_LOOKUPS_A_WORKSPACE))
        await turns.acquire()
        lookup = asyncio.wrap_future(self._threads.submit(self._addresses, host))
        # The turn lasts as long as the thread works, even if the step has given up.
        lookup.add_done_callback(lambda _: turns.release())
        return await asyncio.shield(lookup)

    def _addresses(self, host: str) -> list[str]:
        try:
            found = self._look_up(host.encode(), None, type=socket.SOCK_STREAM)
        except OSError:
            return []
        return list(dict.fromkeys(each[4][0] for each in found))


class GuardedBackend(httpcore.AsyncNetworkBackend):
    def __init__(self, workspace: str, guard: AddressGuard, resolve: Resolve, connect: Connect) -> None:
        self._workspace = workspace
        self._guard = guard
        self._resolve = resolve
        self._connect = connect

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        if not (addresses := await self._resolve(self._workspace, host)):
            raise HttpError("no address was found for this name")
        if not (permitted := list(filter(self._guard.permits, addresses))):
            raise HttpRefused("its address is not public, and the operator has not listed it in `flows.allow_networks`")
        for address in permitted[:-1]:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await self._open(address, port, _ADDRESS_SECONDS)
        return await self._open(permitted[-1], port, timeout)

    async def _open(self, address: str, port: int, timeout: float | None) -> httpcore.AsyncNetworkStream:
        task = asyncio.current_task()
        assert task is not None
        cancels, stream = task.cancelling(), await self._connect(address, port, timeout)
        _opened.get().append(stream)
        # AnyIO takes a cancel that comes as it connects for one of its own, and goes on.
        if task.cancelling() > cancels:
            raise asyncio.CancelledError
        return stream


@asynccontextmanager
async def closing_if_cancelled() -> AsyncIterator[None]:
    """Around a request. httpcore leaves a new socket open if it is cancelled in the TLS handshake, or just after."""
    streams: list[httpcore.AsyncNetworkStream] = []
    token = _opened.set(streams)
    try:
        yield
    except asyncio.CancelledError:
        for stream in streams:
            await stream.aclose()
        raise
    finally:
        _opened.reset(token)
