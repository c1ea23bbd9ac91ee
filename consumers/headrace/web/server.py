"""The process behind `headrace serve`."""

import asyncio
import gc
import ipaddress
import signal
import socket

import structlog
import uvicorn

from headrace.client.connection import Connection
from headrace.model.errors import ConfigError
from headrace.model.settings import Settings
from headrace.store.keys import Keys
from headrace.web.app import build
from headrace.web.call import Services

_log = structlog.get_logger(__name__)
_DRAIN_SECONDS = 10
# Longer than load balancers' usual 60 s, so that they never reuse a connection as it closes.
_KEEP_ALIVE_SECONDS = 75


async def serve(settings: Settings, host: str, port: int) -> None:
    family, address = _resolve(host, port)
    loopback = ipaddress.ip_address(address).is_loopback
    connection = Connection.to(settings)
    try:
        if not loopback and not await Keys(connection.store.database).ever_made():
            raise ConfigError(
                f"There are no API keys, so anyone who can reach {host} could act on every run. "
                "Run `headrace keys create --operator` first, or serve on 127.0.0.1"
            )
        with _listen(family, address, port) as listener:
            await _run(Services(connection, loopback=loopback), listener)
    finally:
        await connection.close()


async def _run(services: Services, listener: socket.socket) -> None:
    config = uvicorn.Config(
        build(services),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    # Uvicorn raises the signal again once it has drained, which by default would kill us before we close.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if listener.family == socket.AF_INET6 else address
    _log.info("serve.started", url=f"http://{host}:{port}/")
    # Full collections would otherwise walk every imported module while requests wait.
    gc.freeze()
    sampling = asyncio.create_task(services.history.keep())
    try:
        await server.serve([listener])
    finally:
        sampling.cancel()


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
