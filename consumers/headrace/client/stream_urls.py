"""Making and revoking the addresses at which a browser reads a stream."""

import re

from headrace.client.connection import Connection
from headrace.model.durations import DAY_MS, Duration, to_ms
from headrace.model.errors import BadInput, Code, ConfigError, Refused
from headrace.model.features import Feature
from headrace.model.payloads import check_name
from headrace.model.runs import scoped
from headrace.store.stream_urls import TOKEN_LENGTH, StreamUrls

DEFAULT_TTL_SECONDS = 3600
MAX_TTL_DAYS = 365
NO_PUBLIC_URL = (
    "A stream's address needs the setting `public_url` (HEADRACE_PUBLIC_URL): where browsers reach `headrace serve`, "
    "such as https://headrace.example.com"
)
_PATH = "/api/v1/streams/"
_URL = re.compile(rf"(?:.*{_PATH})?([\w-]{{{TOKEN_LENGTH}}})(?:[?#].*)?", re.ASCII)


async def make_url(
    connection: Connection,
    workspace: str,
    run_id: str,
    name: str,
    ttl: Duration,
    *,
    server: str | None = None,
    made_by: str | None = None,
) -> tuple[str, int]:
    """Return a new address, and the time at which it lapses. `server` stands in for a missing `public_url`."""
    check_name(name, "the stream's name")
    ttl_ms = _checked_ms(ttl)
    if not (server := connection.settings.public_url or server):
        raise ConfigError(f"{NO_PUBLIC_URL}. While `headrace dev` runs, it is set for you")
    # An earlier release would leave the address behind when it removes the run.
    await connection.require(Feature.STREAMS)
    await connection.prepare(workspace)
    if await connection.store.heads.tombstones([scoped(workspace, run_id)]):
        raise Refused(f"Run {run_id} has been deleted")
    url, token = await StreamUrls(connection.store.database).create(workspace, run_id, name, ttl_ms, made_by)
    return f"{server}{_PATH}{token}", url.expires


async def revoke_url(connection: Connection, key: str, url: str, name: str | None = None) -> int:
    if not (isinstance(url, str) and (match := _URL.fullmatch(url.strip()))):
        raise BadInput(Code.INVALID_MESSAGE, f"`url` is not a stream's address, which ends in {_PATH} and a token")
    await connection.prepare()
    return await StreamUrls(connection.store.database).revoke(key, name=name, token=match[1])


async def revoke_urls(connection: Connection, key: str, name: str) -> int:
    check_name(name, "the stream's name")
    await connection.prepare()
    return await StreamUrls(connection.store.database).revoke(key, name=name)


def _checked_ms(ttl: Duration) -> int:
    try:
        ttl_ms = to_ms(ttl)
    except ValueError as error:
        raise BadInput(Code.INVALID_MESSAGE, f"`ttl`: {error}") from None
    if not 0 < ttl_ms <= MAX_TTL_DAYS * DAY_MS:
        raise BadInput(Code.INVALID_MESSAGE, f"`ttl` must be above zero and at most {MAX_TTL_DAYS} days")
    return ttl_ms
