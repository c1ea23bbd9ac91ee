"""One run in full, for `headrace runs show` and the console."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from headrace.client.connection import Connection
from headrace.client.description import FullRunDescription, RunDescription, describe, describe_fully
from headrace.client.large_values import read_value
from headrace.client.retry import why_not
from headrace.client.shown import shown
from headrace.client.timeline import Span, timeline
from headrace.model import payloads
from headrace.model.encrypted import shown_json
from headrace.model.errors import BadInput
from headrace.model.forms import step_of
from headrace.model.hooks import hook_name
from headrace.model.journal import Ended, Page
from headrace.model.letters import Glance
from headrace.model.runs import Status, scoped
from headrace.store.listing import Listing

_ENTRIES_SHOWN = 1000
_CHILDREN_SHOWN = 200
_MAIL_SHOWN = 20


@dataclass(frozen=True)
class UnreadMail:
    kind: str
    name: str
    id: str
    # As in a span.
    payload: Any = None
    preview: str | None = None


@dataclass(frozen=True)
class RunDetail:
    run: FullRunDescription
    input: Any = None
    result: Any = None
    timeline: list[Span] = field(default_factory=list)
    # The journal is longer, and the timeline and the children are those of its end.
    truncated: bool = False
    children: list[RunDescription] = field(default_factory=list)
    unread: list[UnreadMail] = field(default_factory=list)
    more_unread: bool = False
    # Why a failed run cannot be retried, if it cannot.
    no_retry: str | None = None


async def read_detail(connection: Connection, workspace: str, run_id: str, *, load: bool = False) -> RunDetail:
    """Describe a run in full. One that is not stored has the status UNKNOWN, and may have mail.

    Only with `load` is a large input or result read.
    """
    listing = Listing(connection.store.database)
    key = scoped(payloads.check_name(workspace, "`workspace`"), payloads.check_name(run_id, "`run_id`"))
    # The head is read before the journal, so that the journal of a run that has ended is sure to hold its ending.
    store = connection.store
    head = await store.heads.get(key)
    (pages, whole), letters, refused = await asyncio.gather(
        listing.history(key, _ENTRIES_SHOWN),
        store.shown_mail.unread(key, _MAIL_SHOWN + 1),
        store.shown_mail.refused(key, _MAIL_SHOWN),
    )
    entries = [entry for page in pages for entry in page.entries]
    ending = next((entry for entry in reversed(entries) if isinstance(entry, Ended)), None)
    spans = timeline(head, _without_first(pages, len(entries) - _ENTRIES_SHOWN), refused)
    # A letter that is being refused is in both reads.
    refusals = {(each.kind, each.id) for each in refused}
    letters = [each for each in letters if (each.kind, each.id) not in refusals]
    child_ids = list(dict.fromkeys(span.child_id for span in spans if span.child_id))
    children = await listing.heads([scoped(workspace, each) for each in child_ids[-_CHILDREN_SHOWN:]])

    async def value(json: bytes | Raw, types: str) -> Any:
        with suppress(BadInput):
            json = await read_value(store.values, key, json, types, "it") if load else json
        return plain_or_text(json)

    run = FullRunDescription(workspace, run_id, Status.UNKNOWN)
    if head is not None:
        run = await describe_fully(store, head, await value(shown_json(head.input), head.types))
    return RunDetail(
        run=run,
        input=run.input,
        result=await value(ending.result, ending.types) if ending and run.status is Status.COMPLETED else None,
        timeline=spans,
        truncated=not whole or len(entries) > _ENTRIES_SHOWN or len(child_ids) > _CHILDREN_SHOWN,
        children=[describe(child) for child in sorted(children, key=lambda child: child.order) if not child.deleted],
        unread=list(map(_unread, letters[:_MAIL_SHOWN])),
        more_unread=len(letters) > _MAIL_SHOWN,
        no_retry=why_not(head, ending) if head and head.status is Status.FAILED else None,
    )


def _unread(letter: Glance) -> UnreadMail:
    hook = hook_name(letter.name) if letter.kind == "signal" else None
    if hook and (step := step_of(hook)):
        return UnreadMail("answer", step, letter.id, *shown(letter.payload))
    return UnreadMail("callback" if hook else letter.kind, hook or letter.name, letter.id, *shown(letter.payload))


def _without_first(pages: list[Page], entries: int) -> list[Page]:
    """The excess is all on the first page, which was the last to be read."""
    return [pages[0]._replace(entries=pages[0].entries[entries:]), *pages[1:]] if entries > 0 else pages


def plain_or_text(data: bytes | Raw) -> Any:
    """Decode a payload for display. JSON that Python cannot hold, such as 1e999, is shown as its text."""
    try:
        return payloads.decode(data)
    except BadInput:
        return bytes(data).decode(errors="replace")
