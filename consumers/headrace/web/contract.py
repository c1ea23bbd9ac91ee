"""Declaring routes, and the OpenAPI document that follows from them.

Bodies and answers are msgspec types, which pass users' JSON through unparsed; FastAPI checks the parameters.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from pydantic import AfterValidator

from headrace.model.errors import BadInput
from headrace.model.payloads import MAX_NAME_BYTES, NULL, check_name
from headrace.web import warnings
from headrace.web.paths import from_segment
from headrace.web.problems import PROBLEM_TYPE, Problem, ProblemError
from headrace.web.request import ApiRequest

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_SCHEMAS = "x-schemas"
# In place of an answer's type.
EVENTS = "text/event-stream"
_ABOUT_EVENTS = (
    "Server-sent events, each with JSON as its data. A `message` is a chunk: `id`, `call`, and `value` or `base64`. "
    "A `reset` voids the chunks of its `call` whose ids are at least its `since`. `end` and `stopped` are last. "
    "After `interrupted`, or a connection that just ends, ask again with `Last-Event-ID`."
)
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Stands in for a missing id, so that the request can be repeated safely.",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_NAME_BYTES},
}


def _validator(check: Callable[[str, str], str]) -> AfterValidator:
    def validate(text: str | None) -> str | None:
        try:
            return None if text is None else check(text, "it")
        except BadInput as error:
            raise ValueError(error.message) from None

    return AfterValidator(validate)


async def _current_request(request: Request) -> ApiRequest:
    current: ApiRequest = request.scope["headrace.request"]
    return current


CurrentRequest = Annotated[ApiRequest, Depends(_current_request)]


async def _managing(request: CurrentRequest) -> ApiRequest:
    if request.caller.workspace is not None and not request.caller.manage:
        raise ProblemError(403, "FORBIDDEN", "This needs an operator's key, or one made with `keys create --manage`")
    return request


Managing = Annotated[ApiRequest, Depends(_managing)]
Segment = Annotated[str, Path(min_length=1, description="Percent-encoded, slashes too."), _validator(from_segment)]
Filter = Annotated[str | None, Query(min_length=1, max_length=MAX_NAME_BYTES), _validator(check_name)]
Cursor = Annotated[str | None, Query(max_length=8192, description="The `cursor` of the page before.")]
PageSize = Annotated[int, Query(ge=1, le=500)]
Search = Annotated[str | None, Query(max_length=MAX_NAME_BYTES, description="Any part of a name, in any letter case.")]
Bound = Annotated[str, msgspec.Meta(max_length=8192, description="From a count: change only what was counted.")]
Wait = Annotated[float, Query(ge=0, le=60, description="The most seconds to wait.")]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_BYTES)]


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A request's body. A misspelt field is refused, since ignoring `runId` would lose the start's idempotency."""


def null() -> msgspec.Raw:
    """A payload's default. It comes from a factory because msgspec cannot write a Raw default into a schema."""
    return msgspec.Raw(NULL)


class Routes:
    def __init__(self, tag: str) -> None:
        self.router = APIRouter(tags=[tag], route_class=warnings.WarningRoute)

    def add(
        self,
        route: str,
        answers: dict[int, Any],
        *,
        body: type[Body] | None = None,
        other_body: dict[str, Any] | None = None,
        idempotent: bool = False,
        keyless: bool = False,
    ) -> Callable[[_Handler], _Handler]:
        """Declare a route, given as a method and a path. `answers` gives the type for each status of success.

        That is None for no body. `keyless` only describes the route: `access.py` decides.
        """
        method, path = route.split()
        schemas: dict[str, Any] = {}

        def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
            if kind is None:
                return {"description": "Nothing."}
            if kind is EVENTS:
                return {"description": _ABOUT_EVENTS, "content": {EVENTS: {"schema": {"type": "string"}}}}
            (schema,), named = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
            schemas.update(named)
            return {"content": {media_type: {"schema": schema}}}

        responses: dict[int | str, dict[str, Any]] = {status: content(kind) for status, kind in answers.items()}
        for response in responses.values():
            response["headers"] = {warnings.HEADER: warnings.DESCRIBED}
        responses["4XX"] = {"description": "Refused; `detail` says why.", **content(Problem, PROBLEM_TYPE)}
        responses[503] = {"description": "Busy, or Kafka or MongoDB is away.", **content(Problem, PROBLEM_TYPE)}
        extra: dict[str, Any] = {_SCHEMAS: schemas}
        if body is not None:
            required = any(field.required for field in msgspec.structs.fields(body))
            extra["requestBody"] = {"required": required, **content(body)}
        if other_body is not None:
            extra["requestBody"] = other_body
        if keyless:
            extra["security"] = []
        if idempotent:
            extra["parameters"] = [_IDEMPOTENCY_KEY]

        def register(handler: _Handler) -> _Handler:
            self.router.add_api_route(
                path,
                handler,
                methods=[method],
                status_code=min(answers),
                response_class=Response if EVENTS in answers.values() else JSONResponse,
                responses=responses,
                operation_id=handler.__name__,
                openapi_extra=extra,
            )
            return handler

        return register


def document(app: FastAPI) -> dict[str, Any]:
    found = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    components = found.setdefault("components", {})
    for path in found["paths"].values():
        for operation in path.values():
            components.setdefault("schemas", {}).update(operation.pop(_SCHEMAS))
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return found | {"security": [{"key": []}]}
