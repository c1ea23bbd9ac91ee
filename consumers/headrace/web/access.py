"""What every request passes first: who may ask what, from where, and how much.

Access is decided here from the path alone, so a new route is closed to workspaces' keys unless it lies under
their own workspace.
"""

import re
from collections import Counter

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.web.authentication import NOBODY, Caller
from headrace.web.bodies import MAX_LARGE_BODY_BYTES, HeldBody
from headrace.web.paths import API, from_segment
from headrace.web.problems import ProblemError, drop_frames, explain
from headrace.web.request import ApiRequest, WebServices
from headrace.web.routes.runs import start_without_waiting

_IN_WORKSPACE = re.compile(rf"{API}/workspaces/([^/]+)/(.*)", re.DOTALL)
# These need no key: the token in the path is all the right there is. Each reads its own body, within its own bounds.
_BY_TOKEN = re.compile(rf"{API}/(hooks|forms|webhooks|streams)/[^/]+")
_HOOK = re.compile(rf"{API}/(hooks|forms|webhooks)/[^/]+")
_TAKES_LARGE_VALUE = re.compile(r"runs(/[^/]+/(signal|update|restart))?")
_TAKES_A_FLOW = re.compile(r"flows/[^/]+|flow-check")
_LOOPBACK_HOST = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_READS = ("GET", "HEAD")
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    b"form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_API_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_PAGE_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]

_Headers = dict[bytes, bytes]


class AccessMiddleware:
    def __init__(self, app: ASGIApp, services: WebServices) -> None:
        self._app = app
        self._services = services
        self._held_bytes: Counter[str | None] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"].decode("latin-1")
        # Some providers' settings pages add a slash to the address that they are given.
        if path.endswith("/") and _HOOK.fullmatch(path[:-1]):
            path = path[:-1]
        scope["path"] = path
        is_api, begun = path.startswith("/api/"), False
        held = HeldBody(self._held_bytes)

        async def send_with_headers(message: Message) -> None:
            nonlocal begun
            if not begun:
                begun = True
                message["headers"] = [*message["headers"], *(_API_HEADERS if is_api else _PAGE_HEADERS)]
            await send(message)

        try:
            headers: _Headers = dict(scope["headers"])
            # A hook is open to any site, and its address may be a tunnel's.
            if path not in ("/healthz", "/readyz") and not _HOOK.fullmatch(path):
                await self._check_host(headers)
            early = await self._admit(scope, headers, receive, held) if is_api else None
            await (early or self._app)(scope, receive, send_with_headers)
        except Exception as error:
            # The framework answers an error through `explain`, and then raises it again.
            if not begun:
                await explain(error)(scope, receive, send_with_headers)
            drop_frames(error)
        finally:
            held.free()
            # An idle connection keeps its last request's scope.
            scope.pop("headrace.request", None)

    async def _check_host(self, headers: _Headers) -> None:
        """On a server with no keys, refuse any `Host` but loopback.

        Another site could point its own name at 127.0.0.1, and would then count as the same origin.
        """
        if not _LOOPBACK_HOST.fullmatch(headers.get(b"host", b"")) and await self._services.authenticator.is_open():
            raise ProblemError(403, "FOREIGN_HOST", "With no keys, `Host` must be localhost, 127.0.0.1 or [::1]")

    async def _admit(self, scope: Scope, headers: _Headers, receive: Receive, held: HeldBody) -> Response | None:
        if _BY_TOKEN.fullmatch(scope["path"]):
            scope["headrace.request"] = ApiRequest(self._services, NOBODY, b"", headers.get(b"idempotency-key"))
            return None
        acts = scope["method"] not in _READS
        if acts:
            _refuse_forgery(headers)
        caller = await self._services.authenticator.identify(headers.get(b"authorization"))
        inside = _IN_WORKSPACE.fullmatch(scope["path"])
        workspace = from_segment(inside[1], "`workspace` in the path") if inside else None
        _check_scope(caller, workspace, scope["path"])
        if acts and inside and workspace and inside[2] not in ("erasure", "reopen"):
            await self._services.closed.refuse(workspace)
        if inside and _TAKES_LARGE_VALUE.fullmatch(inside[2]):
            held.most_bytes = MAX_LARGE_BODY_BYTES
        held.may_be_yaml = bool(inside and _TAKES_A_FLOW.fullmatch(inside[2]))
        body = await held.read(headers, receive, caller.workspace) if acts else b""
        request = scope["headrace.request"] = ApiRequest(self._services, caller, body, headers.get(b"idempotency-key"))
        if inside and workspace and inside[2] == "runs" and scope["method"] == "POST" and not scope["query_string"]:
            # The framework's routing and injection would cost more than the start itself.
            return await start_without_waiting(request, workspace)
        return None


def _refuse_forgery(headers: _Headers) -> None:
    """Refuse a request that another site made a browser send.

    The scheme is ignored, because a proxy may have ended TLS. If the browser sends `Sec-Fetch-Site`, that decides.
    """
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if site is not None:
        foreign = site not in (b"same-origin", b"none")
    else:
        foreign = origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"?").lower()
    if foreign:
        raise ProblemError(403, "FOREIGN_ORIGIN", "The request's `Origin` is another site")


def _check_scope(caller: Caller, workspace: str | None, path: str) -> None:
    if caller.workspace is not None and caller.workspace != workspace and path != f"{API}/caller":
        raise ProblemError(403, "FORBIDDEN", f"This key is confined to the workspace {caller.workspace}")
