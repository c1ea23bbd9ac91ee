"""One attempt of an `http` step: its secrets, its request and redirects, and what the answer means."""

import asyncio
import ssl
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol, TypeVar

import httpcore
import httpx

from headrace.fleet.flows.http.errors import HttpBusy, HttpError, HttpRefused
from headrace.fleet.flows.http.pools import Send
from headrace.fleet.flows.http.requests import Options, Requests, method_of, port_of, secrets_in, url_of
from headrace.fleet.flows.http.responses import Answer, read_body
from headrace.fleet.flows.http.scrubbing import Scrubber
from headrace.model.encrypted import NO_KEY, is_encrypted
from headrace.model.secrets import may_go_to
from headrace.store.secrets import Secrets, StoredSecret

T = TypeVar("T")

REDIRECTS = 5
_REDIRECTING = (301, 302, 303, 307, 308)
_QUOTED_CHARACTERS = 300


class Network(Protocol):
    def turn(self, workspace: str) -> AbstractAsyncContextManager[Send]:
        """Wait until the workspace may make another request."""

    async def close(self) -> None: ...


class Exchange:
    """`scrubbing` lets a workspace have one thread at a time."""

    def __init__(self, options: Options, workspace: str, idempotency_key: str, scrubbing: asyncio.Lock) -> None:
        self._options = options
        self._workspace = workspace
        self._idempotency_key = idempotency_key
        self._scrubbing = scrubbing
        self._accepted = options.get("accept", ())
        self._values: dict[str, str] = {}
        self._scrub = Scrubber(())
        # How errors begin. A path or a query may hold anything, so it names only the host.
        self._about = ""

    async def load_secrets(self, stored: Secrets, *, has_keys: bool) -> None:
        names, loaded = set(secrets_in(self._options)), []
        if names:
            loaded = await stored.with_values(self._workspace, names)
        self._values = dict(_opened(loaded))
        if lacking := min(names - self._values.keys(), default=None):
            if any(each.name == lacking for each in loaded):
                raise HttpError(f"the secret {lacking} cannot be read: {NO_KEY}")
            raise HttpRefused(f"the workspace has no secret named {lacking}")
        self._requests = Requests(self._options, self._values, self._idempotency_key)
        url = url_of(self._options["url"], self._values.__getitem__)
        place = url.raw_host.decode().lower(), port_of(url)
        for each in loaded:
            if not may_go_to(each.hosts, *place):
                hosts = ", ".join(each.hosts)
                raise HttpRefused(f"the secret {each.name} may go to {hosts}, and not to {url.netloc.decode()}")
        # A server may repeat a secret that another step has sent it.
        listed = await stored.listed(self._workspace) if has_keys else ()
        if others := {each.name for each in listed if may_go_to(each.hosts, *place)} - names:
            loaded += await stored.with_values(self._workspace, others)
        self._scrub = Scrubber(value for _, value in _opened(loaded))

    async def perform(self, network: Network, seconds: float) -> tuple[Answer, dict[str, Any]]:
        """The wait for the workspace's turn is no part of the deadline, so that a burst of runs does not fail."""
        async with network.turn(self._workspace) as send:
            try:
                async with asyncio.timeout(seconds):
                    answer = await self._follow(send, self._requests.first())
            except TimeoutError:
                raise HttpError(f"there was no whole answer within {seconds:g} s") from None
            except (httpcore.NetworkError, httpcore.ProtocolError, httpx.TransportError, OSError) as error:
                raise _explained(error) from None
            return answer, await self._scrubbed(partial(answer.value, self._scrub), answer.size)

    def judge(self, answer: Answer, text: str, now_ms: int) -> None:
        """Raises if the status is a failure. `text` has been scrubbed."""
        if (status := answer.status) < 400 or status in self._accepted:
            return
        quoted = " ".join(text[:_QUOTED_CHARACTERS].split())
        message = f"it answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip() + f": {quoted}" * bool(
            quoted
        )
        if status < 500 and status not in (408, 429):
            raise HttpRefused(message)
        seconds = answer.retry_after_seconds(now_ms)
        raise HttpError(message) if seconds is None else HttpBusy(message, seconds)

    def report(self, error: HttpError) -> HttpError:
        """A new error that says which request failed, and has no frame or cause that could hold a secret."""
        message = f"{self._about}: {error}" if self._about else str(error)
        return HttpBusy(message, error.seconds) if isinstance(error, HttpBusy) else type(error)(message)

    async def _scrubbed(self, work: Callable[[], T], characters: int) -> T:
        if not self._scrub.is_slow_on(characters):
            return work()
        await self._scrubbing.acquire()
        thread = asyncio.get_running_loop().run_in_executor(None, work)
        # The turn lasts as long as the thread works, even if the step has given up.
        thread.add_done_callback(lambda _: self._scrubbing.release())
        return await asyncio.shield(thread)

    async def _follow(self, send: Send, request: httpx.Request) -> Answer:
        first = self._about = f"{method_of(self._options)} {request.url.netloc.decode()}"
        for _ in range(REDIRECTS + 1):
            response = await send(request)
            try:
                answer = Answer.to(response)
                location = answer.header("location")
                if answer.status not in _REDIRECTING or answer.status in self._accepted or not location:
                    return answer._replace(body=await read_body(response, answer.header("content-encoding")))
            finally:
                await response.aclose()
            scrubbed = await self._scrubbed(partial(self._scrub, location), len(location))
            request = self._requests.redirected(request, answer.status, location, echoes=scrubbed != location)
            self._about = f"{first}, redirected to {request.url.netloc.decode()}"
        raise HttpRefused(f"it has redirected more than {REDIRECTS} times")


def _opened(secrets: list[StoredSecret]) -> Iterator[tuple[str, str]]:
    return ((each.name, each.value.decode()) for each in secrets if not is_encrypted(each.value))


def _explained(error: BaseException) -> HttpError:
    """The libraries' own texts may quote what was sent or received."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return HttpError(f"its certificate is not trusted: {cause.verify_message}")
    if isinstance(error, httpcore.ConnectError | httpx.ConnectError):
        return HttpError("the TLS handshake failed" if cause else "no connection could be made")
    return HttpError("the connection broke, or the answer was not HTTP")
