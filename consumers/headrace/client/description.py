"""A run as callers see it."""

from dataclasses import dataclass, field
from datetime import datetime

from headrace.engine.rules.admission import REMEDIES
from headrace.engine.rules.delivery import is_suspect
from headrace.model.durations import to_datetime
from headrace.model.runs import Failure, Head, Status
from headrace.model.tags import from_stored

_LAST_MS = 253_402_300_799_000


@dataclass(frozen=True)
class RunDescription:
    workspace: str
    run_id: str
    status: Status
    workflow: str | None = None
    version: int | None = None
    # The delivery attempt. It rises when a worker dies, and goes back to 1 once the run has got past that.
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
    retries: int = 0
    created: datetime | None = None
    due: datetime | None = None
    ended: datetime | None = None
    tags: dict[str, str] = field(default_factory=dict, hash=False)


def as_datetime(time_ms: int | None) -> datetime | None:
    return None if time_ms is None else to_datetime(min(time_ms, _LAST_MS))


def describe(head: Head) -> RunDescription:
    return RunDescription(
        workspace=head.workspace,
        run_id=head.run_id,
        status=head.status,
        workflow=head.workflow,
        version=head.version,
        attempt=head.attempt,
        waiting_for=_waiting_for(head),
        error=head.error,
        owner=head.owner,
        lane=head.lane,
        reason=head.reason,
        phase=head.phase,
        parent_id=head.parent,
        retries=head.retries,
        created=as_datetime(head.created),
        due=None if head.status.finished else as_datetime(head.due),
        ended=as_datetime(head.ended),
        tags=from_stored(head.tags),
    )


def _waiting_for(head: Head) -> str | None:
    if head.status is Status.NOT_STARTED:
        return f"release: {REMEDIES.get(head.reason or '', head.reason)}"
    if head.status is Status.ENQUEUED:
        where = f"quarantine on {head.lane}" if is_suspect(head.attempt) else head.lane
        return f"its turn on {where}: " + (f"queued on partition {head.sent.partition}" if head.sent else "due")
    return head.waiting_for if head.status in (Status.WAITING, Status.RUNNING) else None
