"""A pool of connections for each workspace, so that none can use up another's.

These are httpx's own pools, from httpcore, without its client: that would keep cookies, log URLs, decompress with no
bound, and leave no way to choose the address.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import httpcore
import httpx

from headrace.fleet.flows.http.addresses import AddressGuard
from headrace.fleet.flows.http.connecting import Connect, GuardedBackend, Resolve, Resolver, closing_if_cancelled
from headrace.flows import limits
from headrace.sdk.steps import running_step

Send = Callable[[httpx.Request], Awaitable[httpcore.Response]]

# So that one run's widest loop does not wait for itself.
REQUESTS_A_WORKSPACE = limits.CONCURRENCY
# In the pools of all workspaces that have no request now.
IDLE_CONNECTIONS = 200
_IDLE_SECONDS = 15.0


def _is_not_of_a_flow(record: logging.LogRecord) -> bool:
    return getattr(running_step.get(), "name", None) != "flow.http"


# At debug level httpcore logs an answer's headers, which may echo a secret.
for _name in ("httpcore.http11", "httpcore.connection"):
    logging.getLogger(_name).addFilter(_is_not_of_a_flow)


@dataclass
class _Pool:
    connections: httpcore.AsyncConnectionPool
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(REQUESTS_A_WORKSPACE))
    users: int = 0
    idle_since: float = 0.0


class Pools:
    def __init__(
        self, allow_networks: Iterable[str], resolve: Resolve | None = None, connect: Connect | None = None
    ) -> None:
        self._backend = partial(
            GuardedBackend,
            guard=AddressGuard(allow_networks),
            resolve=resolve or Resolver(),
            connect=connect or httpcore.AnyIOBackend().connect_tcp,
        )
        self._tls = httpx.create_ssl_context()
        self._busy: dict[str, _Pool] = {}
        # Oldest first.
        self._idle: dict[str, _Pool] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def turn(self, workspace: str) -> AsyncIterator[Send]:
        pool = self._busy.get(workspace) or self._idle.pop(workspace, None) or self._new_pool(workspace)
        self._busy[workspace] = pool
        pool.users += 1
        try:
            async with pool.room:
                yield partial(_send, pool.connections)
        finally:
            pool.users -= 1
            if not pool.users:
                self._set_aside(workspace)

    async def close(self) -> None:
        pools, self._idle = [*self._busy.values(), *self._idle.values()], {}
        await asyncio.gather(*self._closing, *(pool.connections.aclose() for pool in pools), return_exceptions=True)

    def _new_pool(self, workspace: str) -> _Pool:
        return _Pool(
            httpcore.AsyncConnectionPool(
                self._tls,
                max_connections=None,
                max_keepalive_connections=REQUESTS_A_WORKSPACE,
                keepalive_expiry=_IDLE_SECONDS,
                network_backend=self._backend(workspace),
            )
        )

    def _set_aside(self, workspace: str) -> None:
        pool = self._idle[workspace] = self._busy.pop(workspace)
        now = pool.idle_since = asyncio.get_running_loop().time()
        kept = sum(map(_weight, self._idle.values()))
        for name, oldest in list(self._idle.items()):
            if kept <= IDLE_CONNECTIONS and oldest.idle_since > now - _IDLE_SECONDS:
                break
            kept -= _weight(self._idle.pop(name))
            # In a task, so that a step that is cancelled does not leave it half closed.
            self._closing.add(task := asyncio.create_task(oldest.connections.aclose()))
            task.add_done_callback(self._closing.discard)


def _weight(pool: _Pool) -> int:
    return len(pool.connections.connections) or 1


async def _send(pool: httpcore.AsyncConnectionPool, request: httpx.Request) -> httpcore.Response:
    url = request.url
    target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
    async with closing_if_cancelled():
        return await pool.handle_async_request(
            httpcore.Request(request.method, target, headers=request.headers.raw, content=request.content)
        )
