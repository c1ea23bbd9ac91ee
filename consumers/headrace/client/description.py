"""A run as callers see it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import msgspec

from headrace.engine.rules.admission import REMEDIES
from headrace.engine.rules.delivery import is_suspect
from headrace.model.durations import to_datetime
from headrace.model.encrypted import HIDDEN, KeyMissing, is_encrypted, shown_text
from headrace.model.groups import BATCH, DEBOUNCE
from headrace.model.runs import Failure, Head, Ongoing, Status, without_traceback
from headrace.model.tags import from_stored
from headrace.store.store import Store

_IN_A_GROUP: dict[str | None, str] = {
    DEBOUNCE: "its debounce: a run starts once its key is quiet, or after max_wait",
    BATCH: "its batch: a run starts once that is full, or after max_wait",
}
_RERUNS_LISTED = 100
_LAST_MS = 253_402_300_799_000


@dataclass(frozen=True)
class RunDescription:
    workspace: str
    run_id: str
    status: Status
    workflow: str | None = None
    version: int | None = None
    # The first release's name for `delivery`.
    attempt: int = 1
    # Why an unfinished run is not executing now.
    waiting_for: str | None = None
    error: Failure | None = None
    # The worker that is executing it.
    owner: str | None = None
    # The topic that its next resume goes to.
    lane: str | None = None
    # Why it was held or redirected when it arrived.
    reason: str | None = None
    phase: str | None = None
    parent_id: str | None = None
    # How often an operator has retried it.
    retries: int = 0
    created: datetime | None = None
    due: datetime | None = None
    ended: datetime | None = None
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    # It rises when a worker dies with the run, and goes back to 1 once the run has got past that.
    delivery: int = 1
    # The signals that it waits for now, or that an entity has handlers for.
    awaits_signals: tuple[str, ...] = ()
    # The run that it is a fork or a restart of and, for a fork, the call that it was forked at.
    origin_id: str | None = None
    origin_step: str | None = None
    # For a MERGED start, the run that took its place; and for that run, how many starts it took.
    merged_into: str | None = None
    merged: int = 0
    # Whether it is the run of a flow. `version` is then the flow's.
    is_flow: bool = False


@dataclass(frozen=True)
class FullRunDescription(RunDescription):
    """One run, with what lists leave out. Its `error` has a `traceback`."""

    input: Any = field(default=None, hash=False)
    # Its forks and restarts, oldest first: the latest hundred.
    rerun_ids: tuple[str, ...] = ()
    # What the steps that are executing last gave to `heartbeat`, by call.
    progress: dict[str, Any] = field(default_factory=dict, hash=False)


def as_datetime(time_ms: int | None) -> datetime | None:
    return None if time_ms is None else to_datetime(min(time_ms, _LAST_MS))


def describe(head: Head) -> RunDescription:
    ongoing = ongoing_of(head)
    return RunDescription(
        workspace=head.workspace,
        run_id=head.run_id,
        status=head.status,
        workflow=head.workflow,
        version=head.flow or head.version,
        is_flow=head.flow is not None,
        attempt=head.attempt,
        waiting_for=_waiting_for(head),
        error=None if head.merged_into else head.error,
        owner=head.owner,
        lane=head.lane,
        reason=head.reason,
        phase=head.phase,
        parent_id=head.parent,
        retries=head.retries,
        created=as_datetime(head.created),
        due=None
        if head.status.finished
        else as_datetime(
            head.due
            or (head.look if head.reason == BATCH else head.not_before if head.look and not head.group else None)
        ),
        ended=as_datetime(head.ended),
        tags=from_stored(head.tags),
        delivery=head.attempt,
        awaits_signals=ongoing.awaits if ongoing else (),
        origin_id=head.origin,
        origin_step=head.origin_step,
        merged_into=head.merged_into,
        merged=head.merged,
    )


async def describe_fully(store: Store, head: Head, input: Any) -> FullRunDescription:
    error, rerun_ids = await asyncio.gather(
        _traced_error(store, head), store.heads.reruns_of(head.workspace, head.run_id, _RERUNS_LISTED)
    )
    return FullRunDescription(
        **vars(replace(describe(head), error=error)),
        input=input,
        rerun_ids=tuple(rerun_ids),
        progress=progress_of(head),
    )


def ongoing_of(head: Head) -> Ongoing | None:
    return head.ongoing if head.ongoing and head.ongoing.epoch == head.epoch else None


def progress_of(head: Head) -> dict[str, Any]:
    if (ongoing := ongoing_of(head)) is None or not ongoing.progress:
        return {}
    if is_encrypted(ongoing.progress):
        return {step.call: HIDDEN for step in ongoing.steps}
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(ongoing.progress, type=dict[str, Any])
    return {}


async def _traced_error(store: Store, head: Head) -> Failure | None:
    """The journal has the error with its traceback, unless it is damaged, or the run has been retried since."""
    if head.status is Status.FAILED and head.epoch:
        with suppress(msgspec.DecodeError, KeyMissing, KeyError, TypeError):
            ending = await store.journal.ending(head.key)
            if ending and ending.failure and without_traceback(ending.failure) == head.error:
                return ending.failure
    return None if head.merged_into else head.error


def _waiting_for(head: Head) -> str | None:
    if head.look is not None:
        return _IN_A_GROUP.get(head.reason) or ("its start time" if head.not_before else f"the key of its {head.joins}")
    if head.status is Status.NOT_STARTED:
        return f"release: {REMEDIES.get(head.reason or '', head.reason)}"
    if head.status is Status.ENQUEUED:
        where = f"quarantine on {head.lane}" if is_suspect(head.attempt) else head.lane
        return f"its turn on {where}: " + (f"queued on partition {head.sent.partition}" if head.sent else "due")
    return shown_text(head.waiting_for) if head.status in (Status.WAITING, Status.RUNNING) else None
