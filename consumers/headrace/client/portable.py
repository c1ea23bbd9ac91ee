"""One client for a whole program: it has a connection for each event loop that uses it, and new ones after a fork."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from headrace.client.connection import Connection
from headrace.client.forks import start_afresh_after_fork
from headrace.model.settings import Settings


class PortableConnection:
    """It stands for the running loop's `Connection`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        start_afresh_after_fork(self)
        self._lock = threading.Lock()
        self._by_loop: dict[asyncio.AbstractEventLoop, tuple[Connection, AsyncGenerator[None, None]]] = {}
        # It is made now, so that a bad setting is refused now.
        self._unused: Connection | None = Connection.to(settings)

    def __getattr__(self, name: str) -> Any:
        loop = asyncio.get_running_loop()
        return getattr((self._by_loop.get(loop) or self._open(loop))[0], name)

    async def close(self) -> None:
        """Close every loop's connection. A later call would open one again."""
        for loop, (_, closer) in list(self._by_loop.items()):
            if loop is asyncio.get_running_loop():
                await closer.aclose()
            elif loop.is_running():
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(asyncio.ensure_future, closer.aclose())

    def start_afresh(self) -> object:
        inherited = self._by_loop, self._unused
        self._lock, self._by_loop, self._unused = threading.Lock(), {}, None
        return inherited

    def _open(self, loop: asyncio.AbstractEventLoop) -> tuple[Connection, AsyncGenerator[None, None]]:
        with self._lock:
            connection, self._unused = self._unused or Connection.to(self.settings), None
            for ended in [each for each in list(self._by_loop) if each.is_closed()]:
                del self._by_loop[ended]
            closer = self._close_with_loop(loop, connection)
            with suppress(StopIteration):
                closer.asend(None).send(None)
            self._by_loop[loop] = connection, closer
            return connection, closer

    async def _close_with_loop(
        self, loop: asyncio.AbstractEventLoop, connection: Connection
    ) -> AsyncGenerator[None, None]:
        """A loop that ends closes its unfinished generators, and has no other hook."""
        try:
            yield
        finally:
            self._by_loop.pop(loop, None)
            if asyncio._get_running_loop() is loop:
                await connection.close()
