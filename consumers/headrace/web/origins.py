"""What a browser needs of the routes that read streams: CORS, and answers after which EventSource tries again."""

import re

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.model.settings import Settings
from headrace.web import events
from headrace.web.paths import API
from headrace.web.problems import ProblemError, explain

_READS_A_STREAM = re.compile(rf"{API}(/workspaces/[^/]+/runs/[^/]+)?/streams/[^/]+".encode())
_PREFLIGHT = {
    "access-control-allow-methods": "GET",
    "access-control-allow-headers": "last-event-id, cache-control",
    "access-control-max-age": "3600",
}


def allowed_origin(scope: Scope, settings: Settings) -> bytes | None:
    """The request's `Origin`, if it has one. Raises a 403 unless that is the server's own or in `allowed_origins`."""
    headers: dict[bytes, bytes] = dict(scope["headers"])
    if (sent := headers.get(b"origin")) is None:
        return None
    origin, allowed = sent.decode("latin-1").lower(), settings.allowed_origins
    # The scheme is ignored, because a proxy may have ended TLS.
    is_own = sent.partition(b"://")[2].lower() == headers.get(b"host", b"?").lower()
    if is_own or "*" in allowed or origin in allowed or f"{settings.public_url}/".lower().startswith(f"{origin}/"):
        return sent
    raise ProblemError(403, "FOREIGN_ORIGIN", f"The origin {origin[:200]} is not in the setting `allowed_origins`")


def own_url(request: Request) -> str | None:
    """What stands in for `public_url` on loopback. Any other `Host` may be a proxy's, whose scheme is not known."""
    return f"http://{request.url.netloc}" if request.url.hostname in ("127.0.0.1", "localhost", "::1") else None


class BrowserMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (match := _READS_A_STREAM.fullmatch(scope["raw_path"])):
            return await self._app(scope, receive, send)
        app, added = self._app, []
        # Never for the route that takes keys: on a server that has none, any allowed page could read any stream.
        if not match[1]:
            added.append((b"vary", b"origin"))
            try:
                if origin := allowed_origin(scope, self._settings):
                    added.append((b"access-control-allow-origin", origin))
                if scope["method"] == "OPTIONS":
                    app = Response(None, 204, _PREFLIGHT)
            except ProblemError as refusal:
                app = explain(refusal)
        await app(scope, receive, _Sender(scope, send, added).send)


class _Sender:
    """EventSource gives up for good on a 503, so it is given that as a stream of one event, and reconnects."""

    def __init__(self, scope: Scope, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._send = send
        self._headers = headers
        self._is_event_source = (b"accept", events.MEDIA_TYPE.encode()) in scope["headers"]
        self._is_unavailable = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if message["status"] == 503 and self._is_event_source:
                self._is_unavailable = True
                message["status"], message["headers"] = 200, events.HEADERS
            message["headers"] = [*message["headers"], *self._headers]
        elif self._is_unavailable:
            message["body"] = events.interrupted(message["body"])
        await self._send(message)
