"""The process behind `headrace serve`."""

import asyncio
import gc
import ipaddress
import resource
import signal
import socket
from functools import partial
from types import FrameType
from typing import Any

import structlog
import uvicorn
from starlette.types import ASGIApp

from headrace.client.connection import Connection
from headrace.model.errors import ConfigError
from headrace.model.settings import Settings
from headrace.store.keys import Keys
from headrace.web.app import build
from headrace.web.connections import BoundedProtocol, Bounds, Connections
from headrace.web.request import WebServices
from headrace.web.stopping import Stopping

_log = structlog.get_logger(__name__)
_LINGER_SECONDS = 5
_DRAIN_SECONDS = 10
# The part of the drain in which requests may still wait. The rest is for reading and sending their answers.
_WAIT_SECONDS = 5
# For Kafka, MongoDB, the console's files and connections that are being refused.
_OTHER_FILES = 256


async def serve(settings: Settings, host: str, port: int, linger_seconds: int | None = None) -> None:
    family, address = _resolve(host, port)
    loopback = ipaddress.ip_address(address).is_loopback
    if linger_seconds is None:
        linger_seconds = 0 if loopback else _LINGER_SECONDS
    connection = Connection.to(settings)
    try:
        if not loopback and not await Keys(connection.store.database).ever_made():
            raise ConfigError(
                f"There are no API keys, so anyone who can reach {host} could act on every run. "
                "Run `headrace keys create --operator` first, or serve on 127.0.0.1"
            )
        with _listen(family, address, port) as listener:
            await _run(WebServices(connection, loopback=loopback), listener, linger_seconds)
    finally:
        await connection.close()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopping: Stopping) -> None:
        super().__init__(config)
        self._stopping = stopping

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:  # A person at a terminal, and not a rollout.
            self.config.timeout_lame_duck = 0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("serve.stopping", linger_seconds=self.config.timeout_lame_duck)
        self._stopping.begin(self.config.timeout_lame_duck + _WAIT_SECONDS)
        await super().shutdown(sockets)


def http_server(
    app: ASGIApp, connections: Connections, stopping: Stopping | None = None, linger_seconds: int = 0
) -> uvicorn.Server:
    protocol: Any = partial(BoundedProtocol, connections)
    config = uvicorn.Config(
        app,
        http=protocol,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=connections.bounds.idle_seconds,
        # A load balancer learns of a stop only after the signal. Meanwhile each answer closes its connection, so that
        # no client is about to reuse one when the server goes.
        timeout_lame_duck=linger_seconds,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return _Server(config, stopping or Stopping())


async def _run(services: WebServices, listener: socket.socket, linger_seconds: int) -> None:
    connections = Connections(Bounds(connections=_room_for(Bounds.connections)))
    services.readers.connections = connections.bounds.connections
    server = http_server(build(services), connections, services.stopping, linger_seconds)
    # Uvicorn raises the signal again once it has drained, which by default would kill us before we close.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if listener.family == socket.AF_INET6 else address
    _log.info("serve.started", url=f"http://{host}:{port}/", max_connections=connections.bounds.connections)
    # Full collections would otherwise walk every imported module while requests wait.
    gc.freeze()
    # A full one still walks every open reader of a stream: 150 ms for 1,000. The first number is more than a poll for
    # those readers makes and frees, so that only real growth leads to one.
    gc.set_threshold(10_000, 2, 30)
    chores = list(map(asyncio.create_task, (services.history.keep(), connections.watch(), services.readers.watch())))
    try:
        await server.serve([listener])
    finally:
        for chore in chores:
            chore.cancel()
        await services.flow_processes.close()


def _room_for(connections: int) -> int:
    """Raise the limit on open files for that many connections, and return how many it allows.

    A server that is out of files could not even refuse a client.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _OTHER_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _OTHER_FILES, allowed // 2)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host!r}: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, str(address[0])


def _listen(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {address} port {port}: {error.strerror}. Try another --port") from None
