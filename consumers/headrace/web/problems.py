"""Answers: JSON for successes, and problem details (RFC 9457) for every error."""

import dataclasses
import time
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from http import HTTPStatus

import msgspec
import structlog
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from headrace.client.flows import FlowNotFound
from headrace.client.shown import encode_exactly
from headrace.model.errors import BadInput, Code, ConfigError, Refused, Rejected, RunFailed, Unavailable
from headrace.model.runs import Failure, without_traceback
from headrace.plumbing.log_limiter import LogLimiter

PROBLEM_TYPE = "application/problem+json"

_log = structlog.get_logger(__name__)
_refusals = LogLimiter(60, max_subjects=100)
# Tracebacks show the app's code, which is not a tenant's to see. Each request sets this for its caller.
may_see_tracebacks = ContextVar("may_see_tracebacks", default=False)


class Problem(msgspec.Struct):
    """Why a request failed. `code` is stable; `detail` is for people."""

    title: str
    status: int
    code: str
    detail: str


class ProblemError(Exception):
    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.code, self.detail, self.headers = status, code, detail, headers


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Every success is answered here, so this is where tracebacks are kept from those who may not see them."""
    body = encode_exactly(value)
    if not may_see_tracebacks.get() and b'"traceback":' in body:
        body = encode_exactly(_without_tracebacks(value))
    return Response(body, status, headers, "application/json")


def _without_tracebacks(value: object) -> object:
    match value:
        case Failure():
            return without_traceback(value)
        case msgspec.Struct():
            fields = msgspec.structs.asdict(value)
            return msgspec.structs.replace(value, **{name: _without_tracebacks(each) for name, each in fields.items()})
        case list() | tuple():
            return list(map(_without_tracebacks, value))
        case dict():
            return {name: _without_tracebacks(each) for name, each in value.items()}
    if dataclasses.is_dataclass(value):
        return {each.name: _without_tracebacks(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return value


def explain(error: Exception) -> Response:
    refusal = _as_problem(error)
    drop_frames(error)
    detail = refusal.detail.encode(errors="replace").decode()
    problem = Problem(HTTPStatus(refusal.status).phrase, refusal.status, refusal.code, detail)
    return Response(encode_exactly(problem), refusal.status, refusal.headers, PROBLEM_TYPE)


def drop_frames(error: BaseException | None) -> None:
    """An error and its frames often refer to each other, and would keep a large body until the next collection."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__, error = None, error.__context__


def _as_problem(error: Exception) -> ProblemError:
    match error:
        case ProblemError():
            return error
        case BadInput():
            return ProblemError(400 if error.code == Code.INVALID_JSON else 422, error.code, error.message)
        case RequestValidationError():
            return ProblemError(422, "INVALID_PARAMETER", "; ".join(map(_parameter, error.errors())))
        case Rejected() | RunFailed():
            return ProblemError(409, error.code, error.message)
        case FlowNotFound():
            return ProblemError(404, "FLOW_NOT_FOUND", str(error))
        case Refused():
            return ProblemError(409, "REFUSED", str(error))
        case Unavailable() | ConfigError():
            # Only an operator can mend a setting or a right, and the caller is seldom one.
            if isinstance(error, ConfigError) and _refusals.allows(str(error), time.monotonic()):
                _log.error("serve.refused", cause=str(error))
            return ProblemError(503, "UNAVAILABLE", str(error), {"retry-after": "2"})
        case HTTPException():
            return ProblemError(error.status_code, HTTPStatus(error.status_code).name, error.detail, error.headers)
    # An exception's text may quote a payload, so only its type and place are logged.
    _log.error("serve.failed", type=type(error).__name__, place="".join(traceback.format_tb(error.__traceback__, -3)))
    return ProblemError(500, "INTERNAL_ERROR", "The server failed; its log has the place")


def _parameter(error: Mapping[str, object]) -> str:
    location = error["loc"]
    assert isinstance(location, tuple)
    cause = str(error["msg"]).removeprefix("Value error, ")
    return f"`{location[1]}` in the {location[0]}: {cause}"
