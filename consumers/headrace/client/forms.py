"""Listing and answering the forms that flows have open."""

import builtins
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec import Raw

from headrace.client import hooks
from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection, new_id
from headrace.client.description import as_datetime
from headrace.client.results import Page, check_limit, from_cursor, to_cursor
from headrace.flows.fields import fit_answers
from headrace.flows.values import CODEC
from headrace.model import payloads
from headrace.model.durations import to_datetime
from headrace.model.errors import BadInput, Code, HookNotFound
from headrace.model.forms import ANSWER_ID, is_form_token, link_of
from headrace.model.hooks import digest_of, is_token, letter_id
from headrace.model.letters import Letter, Request
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.runs import FINISHED, unscoped
from headrace.store import forms as stored
from headrace.store.forms import FoundForm

_PAGE = 100
# A failed run's forms stay, for its retry. A page passes over this many pages of those before it gives a cursor.
_READS_A_PAGE = 10


class FormNotFound(HookNotFound):
    """No open form has this id or link."""


class FormAnswered(FormNotFound):
    """Someone else was first."""


class WrongAnswers(BadInput):
    """`faults` has, for each wrong field, the rest of a sentence that begins with its name."""

    def __init__(self, faults: dict[str, str]) -> None:
        wrong = "; ".join(f"`{name}` {fault}" for name, fault in faults.items())
        super().__init__(Code.INVALID_INPUT, f"the answers are not valid: {wrong}")
        self.args, self.faults = (faults,), faults


@dataclass(frozen=True)
class FormInfo:
    """An open form. Whoever has its `url` can answer it. With no `public_url`, that is only a path."""

    id: str
    run_id: str
    flow: str
    title: str
    assignee: str | None
    fields: dict[str, dict[str, Any]] = field(hash=False)
    opened: datetime
    expires: datetime | None
    url: str = field(repr=False)


class AsyncForms:
    """Lists and answers the forms that flows have open."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def list(
        self, *, assignee: str | None = None, run_id: str | None = None, workspace: str = DEFAULT_WORKSPACE
    ) -> builtins.list[FormInfo]:
        """The open forms, oldest first."""
        page = await read_page(self._connection, workspace, assignee, run_id, _PAGE, None)
        forms = page.items
        while page.cursor is not None:
            page = await read_page(self._connection, workspace, assignee, run_id, _PAGE, page.cursor)
            forms += page.items
        return forms

    async def answer(
        self, form: str, answers: Mapping[str, Any] | None = None, *, workspace: str = DEFAULT_WORKSPACE
    ) -> None:
        """Answer the form with this id or link, and return once that is stored. A link needs no `workspace`.

        Raises HookNotFound if it is unknown, answered or closed, and BadInput, which names each wrong field.
        """
        connection = self._connection
        if isinstance(form, str) and is_form_token(token := form.rpartition("/")[2]):
            await accept(connection, await by_token(connection, token), answers, "link")
        else:
            await accept(connection, await by_id(connection, workspace, form), answers, "client")


class Forms(Blocking):
    """Lists and answers the forms that flows have open."""

    __slots__ = ()

    list = blocking(AsyncForms.list)
    answer = blocking(AsyncForms.answer)


async def read_page(
    connection: Connection,
    workspace: str,
    assignee: str | None,
    run_id: str | None,
    limit: int,
    cursor: str | None,
    server: str | None = None,
) -> Page[FormInfo]:
    """`server` stands in for a missing `public_url`."""
    payloads.check_name(workspace, "`workspace`")
    if run_id is not None:
        payloads.check_name(run_id, "`run_id`")
    if not isinstance(assignee, str | None):
        raise BadInput(Code.INVALID_INPUT, f"`assignee` must be text, not {type(assignee).__name__}")
    after, limit = from_cursor(cursor or ""), check_limit(limit)
    await connection.store.database.sync_clock()
    forms: list[FormInfo] = []
    for _ in range(_READS_A_PAGE):
        found = await stored.Forms(connection.store.database).page(workspace, assignee, run_id, after, limit + 1)
        statuses = await hooks.statuses(connection, {each.hook.key for each in found})
        for each in found:
            if not each.is_settled and _is_open(connection, each, statuses.get(each.hook.key)):
                if len(forms) == limit:
                    return Page(forms, to_cursor(after))
                forms.append(_info(each, connection.settings.public_url or each.hook.about.public_url or server))
            after = each.place
        if len(found) <= limit:
            return Page(forms)
    return Page(forms, to_cursor(after))


async def by_token(connection: Connection, token: str) -> FoundForm:
    """Raises FormNotFound unless the form is open."""
    return await _find(connection, digest_of(token) if is_form_token(token) else "", None)


async def by_id(connection: Connection, workspace: str, id: str) -> FoundForm:
    """Raises FormNotFound unless the form is open."""
    return await _find(connection, id, payloads.check_name(workspace, "`workspace`"))


async def accept(connection: Connection, found: FoundForm, answers: object, by: str) -> None:
    """Store the answers, if they are the first."""
    if not isinstance(answers := {} if answers is None else answers, Mapping):
        raise BadInput(Code.INVALID_INPUT, "the answers must be a map of the form's fields to their values")
    values, faults = fit_answers(found.form.fields, answers)
    if faults:
        raise WrongAnswers(faults)
    hooks.check_size(payload := CODEC.encode(values), "the answer")
    request = Request(ANSWER_ID, at=connection.store.now(), by=by)
    identity, types = letter_id(found.token, ANSWER_ID), payloads.types_of(payload)
    letter = Letter("signal", identity, found.hook.about.signal, Raw(payload), types=types, request=request)
    forms = stored.Forms(connection.store.database)
    if not await forms.answer(found, letter, connection.stamps, new_id()):
        raise _settled(connection, found)
    await forms.unlist(found)
    if not await hooks.tell_run(connection, found.hook, letter):
        raise _not_found()


async def _find(connection: Connection, digest: str, workspace: str | None) -> FoundForm:
    if not is_token(digest):
        raise _not_found()
    await connection.prepare()
    found = await stored.Forms(connection.store.database).find(digest)
    if found is None or workspace not in (None, unscoped(found.hook.key)[0]):
        raise _not_found()
    if not _is_open(connection, found, (await hooks.statuses(connection, [found.hook.key])).get(found.hook.key)):
        raise _not_found()
    if found.is_settled:
        raise _settled(connection, found)
    return found


def _is_open(connection: Connection, found: FoundForm, status: str | None) -> bool:
    return status not in (None, *FINISHED) and not _has_expired(connection, found)


def _has_expired(connection: Connection, found: FoundForm) -> bool:
    return found.form.expires is not None and found.form.expires <= connection.store.now()


def _settled(connection: Connection, found: FoundForm) -> FormNotFound:
    return _not_found() if _has_expired(connection, found) else FormAnswered("The form has been answered already")


def _not_found() -> FormNotFound:
    return FormNotFound("No such form is open: it has been answered or has closed, or its id or link is mistyped")


def _info(found: FoundForm, public_url: str | None) -> FormInfo:
    form = found.form
    return FormInfo(
        found.hook.digest,
        unscoped(found.hook.key)[1],
        form.flow,
        form.title,
        form.assignee,
        form.fields,
        to_datetime(found.opened),
        as_datetime(form.expires),
        link_of(public_url, found.token),
    )
