"""Forms: listing and answering them with a key that manages their workspace, and the page that a link leads to."""

from typing import Annotated

import msgspec
from fastapi import Query, Request, Response

from headrace.client import forms, hook_forms, hook_payloads
from headrace.client.forms import FormAnswered, FormInfo, FormNotFound, WrongAnswers
from headrace.client.results import Page
from headrace.model.errors import BadInput, Unavailable
from headrace.model.runs import unscoped
from headrace.store.forms import FoundForm
from headrace.web import form_page
from headrace.web.contract import CurrentRequest, Cursor, Filter, Managing, PageSize, Routes, Segment
from headrace.web.origins import own_url
from headrace.web.problems import Problem, ProblemError, answer, explain
from headrace.web.request import ApiRequest
from headrace.web.routes.hooks import body_without_key

routes = Routes("forms")

_FORMS = "/workspaces/{workspace}/forms"
_LINK = "/forms/{token}"
_ANSWERS = {
    "description": "The form's fields, each with its value.",
    "content": {"application/json": {"schema": {"type": "object"}}},
}
_CLOSED = "It has been answered, or its time is up, or it is no longer needed. Or else the link is incomplete."
_AWAY = "The service is unavailable. Try again in a moment."


class AnswerStored(msgspec.Struct):
    """The answer is stored, and the run will go on with it."""

    id: str


@routes.add(f"GET {_FORMS}", {200: Page[FormInfo]})
async def list_forms(
    request: Managing,
    http: Request,
    workspace: Segment,
    assignee: Annotated[str | None, Query(min_length=1, max_length=320)] = None,
    run_id: Filter = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> Response:
    """List the open forms, oldest first, with their links."""
    return answer(await forms.read_page(request.connection, workspace, assignee, run_id, limit, cursor, own_url(http)))


@routes.add(f"POST {_FORMS}/{{id}}/answer", {202: AnswerStored}, other_body=_ANSWERS)
async def answer_form(request: Managing, workspace: Segment, id: Segment) -> Response:
    """Answer a form. 404 if it is unknown or has closed, 409 if someone was first, and 422 names each wrong field."""
    by = f"key {request.caller.key_id}" if request.caller.key_id else "client"
    try:
        found = await forms.by_id(request.connection, workspace, id)
        await forms.accept(request.connection, found, hook_payloads.exact_json(request.body or b"{}"), by)
    except FormNotFound as error:
        raise _as_problem(error) from None
    return answer(AnswerStored(id), 202)


async def _show_page(request: CurrentRequest, token: str) -> Response:
    """It does nothing else, since mail and chat programs open links by themselves."""
    try:
        return form_page.form_page((await forms.by_token(request.connection, token)).form)
    except Exception as error:
        return _trouble(error)


async def _answer_by_link(request: CurrentRequest, http: Request, token: str) -> Response:
    """A browser sends a form and is given a page. A program may send JSON, and is given JSON."""
    content_type = http.headers.get("content-type", "")
    is_json = hook_payloads.is_json(content_type)
    try:
        found = await forms.by_token(request.connection, token)
        async with body_without_key(http, unscoped(found.hook.key)[0]) as body:
            if not is_json:
                return await _answer_page(request, found, hook_forms.fields_of(body, content_type))
            await forms.accept(request.connection, found, hook_payloads.exact_json(body or b"{}"), "link")
    except Exception as error:
        return explain(_as_problem(error)) if is_json else _trouble(error)
    return answer(AnswerStored(found.hook.digest), 202)


async def _answer_page(request: ApiRequest, found: FoundForm, sent: list[tuple[str, str]]) -> Response:
    form = found.form
    typed = form_page.typed_in(form.fields, sent)
    try:
        await forms.accept(request.connection, found, form_page.answers_in(form.fields, typed), "link")
    except WrongAnswers as wrong:
        return form_page.form_page(form, typed, wrong.faults, status=422)
    except BadInput as error:
        return form_page.form_page(form, typed, trouble=error.message, status=422)
    except Unavailable:
        return form_page.form_page(form, typed, trouble=_AWAY, status=503)
    return form_page.notice("Thank you", "Your answer has been received. You can close this page.")


routes.router.add_api_route(_LINK, _show_page, methods=["GET", "HEAD"], include_in_schema=False)
routes.router.add_api_route(_LINK, _answer_by_link, methods=["POST"], include_in_schema=False)


def _as_problem(error: Exception) -> Exception:
    if isinstance(error, FormAnswered):
        return ProblemError(409, "FORM_ANSWERED", str(error))
    return ProblemError(404, "FORM_NOT_FOUND", str(error)) if isinstance(error, FormNotFound) else error


def _trouble(error: Exception) -> Response:
    if isinstance(error, FormAnswered):
        return form_page.notice("This form has been answered", "It takes one answer, and has had it.", 409)
    if isinstance(error, FormNotFound):
        return form_page.notice("This form is closed", _CLOSED, 404)
    problem = msgspec.json.decode(explain(error).body, type=Problem)
    return form_page.notice("That did not work", problem.detail if problem.status < 500 else _AWAY, problem.status)
