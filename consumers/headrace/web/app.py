"""The ASGI application: the API, its document and the console."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, PlainTextResponse
from starlette.routing import Match
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from headrace.web.access import AccessMiddleware
from headrace.web.contract import document
from headrace.web.form_links import HideFormLinks
from headrace.web.origins import BrowserMiddleware
from headrace.web.paths import API
from headrace.web.problems import answer, explain
from headrace.web.request import WebServices
from headrace.web.routes import (
    controls,
    erasing,
    fleet,
    flow_paths,
    flows,
    forms,
    hooks,
    listing,
    mail,
    rows,
    runs,
    secrets,
    step_limits,
    streams,
    webhooks,
)

_CONSOLE = Path(__file__).parent / "console"
_SUBJECTS = (
    runs,
    listing,
    mail,
    rows,
    controls,
    step_limits,
    erasing,
    fleet,
    streams,
    hooks,
    flows,
    forms,
    webhooks,
    flow_paths,
    secrets,
)


def build(services: WebServices) -> ASGIApp:
    app = FastAPI(
        title="Headrace",
        version=version("headrace"),
        description="Start, inspect and steer durable workflows.",
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError, Exception), _on_error),
    )
    for subject in _SUBJECTS:
        app.include_router(subject.routes.router, prefix=API)
    described = cache(lambda: document(app))

    async def openapi(request: Request) -> Response:
        return answer(described())

    async def readyz(request: Request) -> Response:
        return PlainTextResponse("stopping\n", 503) if services.stopping.begun else PlainTextResponse("ok\n")

    app.add_route("/openapi.json", openapi, include_in_schema=False)
    app.add_route("/healthz", _healthz, include_in_schema=False)
    app.add_route("/readyz", readyz, include_in_schema=False)
    app.add_route("/", _index, include_in_schema=False)
    app.mount("/console", StaticFiles(directory=_CONSOLE))
    return BrowserMiddleware(AccessMiddleware(HideFormLinks(app), services), services.connection.settings)


async def _healthz(request: Request) -> Response:
    """Answer the liveness probe. It asks neither Kafka nor MongoDB, since a restart would not mend their outage."""
    return PlainTextResponse("ok\n")


async def _index(request: Request) -> Response:
    return FileResponse(_CONSOLE / "index.html")


async def _on_error(request: Request, error: Exception) -> Response:
    response = explain(error)
    if response.status_code == 405 and request.scope["path"].startswith(API):
        # The framework names only the first route's methods.
        inner = {"type": "http", "method": request.method, "path": request.scope["path"].removeprefix(API)}
        declared = (route for subject in _SUBJECTS for route in subject.routes.router.routes)
        matching = (route for route in declared if route.matches(inner)[0] is not Match.NONE)
        response.headers["allow"] = ", ".join(sorted({m for route in matching for m in getattr(route, "methods", ())}))
    return response
