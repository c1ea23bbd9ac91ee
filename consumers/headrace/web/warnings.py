"""Telling a caller what was ignored or may miss. It is no error, because programs may have been sending it for long."""

import json
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from headrace.client.filters import padding_warnings, parse_tags, tag_texts
from headrace.web.paths import from_segment

HEADER = "headrace-warning"
DESCRIBED = {
    "description": "What was ignored in the request, or may be a mistake. The answer then lists it too, as `warnings`.",
    "schema": {"type": "string"},
}
_NAMES = ("workspace", "workflow", "run_id")
_NOTED = "headrace.warnings"
_SAID = 5
_HEADER_BYTES = 1500


class _Named(msgspec.Struct):
    workspace: str | None = None
    workflow: str | None = None
    tags: dict[str, str] | None = None


def warn(request: Request, warning: str) -> None:
    """Have the answer to this request carry a warning."""
    request.scope.setdefault(_NOTED, []).append(warning)


class WarningRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, known = super().get_route_handler(), list(dict.fromkeys(_parameters(self.dependant)))
        takes = ", ".join(known) or "none"

        async def handle_and_warn(request: Request) -> Response:
            response = await handle(request)
            unknown = [name for name in request.query_params if name not in known]
            warnings = [f"The query parameter `{name[:64]}` was ignored; this route takes: {takes}" for name in unknown]
            warnings += [*request.scope.get(_NOTED, ()), *padding_warnings(_names(request, known))]
            if warnings:
                _add(response, warnings[:_SAID])
            return response

        return handle_and_warn


def _add(response: Response, warnings: Sequence[str]) -> None:
    """Put warnings in a header, and in the answer if that is an object. Users' JSON in it is not parsed."""
    # Escaped as in JSON, since a header holds only ASCII and no line breaks.
    response.headers[HEADER] = json.dumps(". ".join(warnings))[1:-1][:_HEADER_BYTES].strip()
    if (body := bytes(response.body)).startswith(b'{"'):
        response.body = body[:-1] + b',"warnings":' + json.dumps(warnings).encode() + b"}"
        response.headers["content-length"] = str(len(response.body))


def _parameters(dependant: Dependant) -> Iterator[str]:
    for each in dependant.dependencies:
        yield from _parameters(each)
    yield from (each.alias for each in dependant.query_params)


def _names(request: Request, known: Sequence[str]) -> Iterator[tuple[str, object]]:
    for name, segment in request.path_params.items():
        if name != "token":
            yield f"`{name}`", from_segment(segment, name)
    yield from ((f"`{name}`", request.query_params.get(name)) for name in _NAMES if name in known)
    if "tag" in known:
        yield from tag_texts(parse_tags(request.query_params.getlist("tag"), "`tag`", ":"))
    if body := request.scope["headrace.request"].body:
        with suppress(ValueError, RecursionError):
            named = msgspec.json.decode(body, type=_Named)
            yield from (("`workspace`", named.workspace), ("`workflow`", named.workflow), *tag_texts(named.tags or {}))
