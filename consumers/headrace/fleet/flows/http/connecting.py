"""Opening connections. A name is looked up once, and the address that was judged is the one connected to."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import httpcore

from headrace.fleet.flows.http.addresses import AddressGuard
from headrace.fleet.flows.http.errors import HttpError, HttpRefused

# Given a workspace and a host; given an address, a port and a timeout.
Resolve = Callable[[str, str], Awaitable[Sequence[str]]]
Connect = Callable[[str, int, float | None], Awaitable[httpcore.AsyncNetworkStream]]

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
                return _Stream(await self._connect(address, port, _ADDRESS_SECONDS))
        return _Stream(await self._connect(permitted[-1], port, timeout))


class _Stream(httpcore.AsyncNetworkStream):
    """httpcore's own leaves its socket open if it is cancelled during the TLS handshake."""

    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._stream.read(max_bytes, timeout)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        await self._stream.write(buffer, timeout)

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.AsyncNetworkStream:
        try:
            return await self._stream.start_tls(ssl_context, server_hostname, timeout)
        except asyncio.CancelledError:
            await self._stream.aclose()
            raise

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
