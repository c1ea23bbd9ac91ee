"""What `ctx.hook` gives: an address for callbacks, and the callbacks that come to it."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from headrace.model.durations import Duration

Payload = TypeVar("Payload", covariant=True)


class Headers(dict[str, str]):
    """Names are in lower case, and are found in any."""

    def __missing__(self, name: str) -> str:
        if name == name.lower():
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(name.lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


@dataclass(frozen=True)
class Callback(Generic[Payload]):
    """A payload with the request that brought it, for checking a signature."""

    payload: Payload
    id: str
    # Byte for byte as it was sent.
    body: bytes = field(repr=False)
    # A name may be given in any letter case. `Authorization`, `Proxy-Authorization` and cookies are never here.
    headers: Mapping[str, str] = field(repr=False)


class Hook(Protocol[Payload]):
    """Takes callbacks from anyone who has its token, until it is closed or the code that opened it has ended."""

    @property
    def token(self) -> str:
        """128 random bits as text; the same on replay."""

    @property
    def url(self) -> str:
        """Where to POST a callback. Raises ConfigError if the worker has no `public_url`."""

    def wait(self, *, timeout: Duration | None = None) -> Awaitable[Payload]:
        """The payload of the oldest unread callback. Raises TimeoutError after `timeout`."""

    def receive(self, *, timeout: Duration | None = None) -> Awaitable[Callback[Payload]]:
        """As `wait`, with the request's body and headers."""

    def close(self) -> None:
        """Take no more callbacks: from now on the token is unknown."""
