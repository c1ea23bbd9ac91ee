"""A journal, told as what happened when."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from headrace.client.description import as_datetime
from headrace.model import journal
from headrace.model.call_keys import CallKey, CallKind
from headrace.model.runs import Failure

SpanStatus = Literal["completed", "failed", "retrying", "running", "waiting", "abandoned"]
_OPEN = ("retrying", "running", "waiting")


@dataclass(frozen=True)
class FailedAttempt:
    attempt: int
    started: datetime | None
    ended: datetime | None
    error: Failure


@dataclass
class Span:
    """A call or, with equal start and end, an event. A step appears once its first attempt has ended."""

    # step, child or timer, or an event: signal, update, lock, cancel, phase, retry, interrupted or saved.
    kind: str
    name: str
    status: SpanStatus
    started: datetime | None
    ended: datetime | None = None
    # `<name>#<occurrence>`; None for an event.
    call: str | None = None
    attempts: int = 1
    failures: list[FailedAttempt] = field(default_factory=list)
    # When a timer fires, or the next attempt is due.
    until: datetime | None = None
    child_id: str | None = None


def timeline(entries: Iterable[journal.Entry]) -> list[Span]:
    spans: list[Span] = []
    calls: dict[str, Span] = {}

    def span_of(call: CallKey, started: int) -> Span:
        if call not in calls:
            calls[call] = Span(call.kind, call.name or call.kind, "waiting", as_datetime(started), call=str(call))
            spans.append(calls[call])
        return calls[call]

    for entry in entries:
        match entry:
            case journal.Done() | journal.Failed() | journal.AttemptFailed():
                _note_attempt(span_of(entry.call, entry.started or entry.at), entry)
            case journal.Started():
                span_of(entry.call, entry.at).status = "running"
            case journal.StartChild():
                span = span_of(entry.call, entry.at)
                span.kind, span.name, span.child_id = "child", entry.workflow, entry.run_id
                if not entry.awaited:
                    span.status, span.ended = "completed", span.started
            case journal.Fact() if entry.call.kind == CallKind.TIMER:
                span_of(entry.call, entry.at).until = as_datetime(entry.value)
            case journal.Ended() | journal.Saved():
                for span in calls.values():
                    if span.status in _OPEN:
                        span.status, span.ended, span.until = "abandoned", as_datetime(entry.at), None
                if isinstance(entry, journal.Saved):
                    # Occurrences are counted anew after a save.
                    calls.clear()
        if event := _event(entry):
            spans.append(event)
    return sorted(spans, key=lambda span: span.started.timestamp() if span.started else 0)


def _note_attempt(span: Span, entry: journal.Done | journal.Failed | journal.AttemptFailed) -> None:
    if entry.notes and entry.notes.label:
        span.name = entry.notes.label
    span.attempts = max(entry.attempt, len(span.failures) + 1)
    span.status, span.ended, span.until = "completed", as_datetime(entry.at), None
    if not isinstance(entry, journal.Done):
        span.status = "failed"
        span.failures.append(
            FailedAttempt(span.attempts, as_datetime(entry.started or entry.at), span.ended, entry.failure)
        )
    if isinstance(entry, journal.AttemptFailed):
        span.status, span.ended, span.until = "retrying", None, as_datetime(entry.next_at)


def _event(entry: journal.Entry) -> Span | None:
    kind: str
    match entry:
        case journal.Received() if entry.letter.kind != "child":
            kind, name = entry.letter.kind, entry.letter.name
        case journal.Interrupted():
            kind, name = "interrupted", entry.failure.code
        case journal.Retried():
            kind, name = "retry", f"retry {entry.count}"
        case journal.Phase():
            kind, name = "phase", entry.phase
        case journal.Saved():
            kind, name = "saved", "state" if entry.entity else "continued"
        case _:
            return None
    return Span(kind, name, "completed", as_datetime(entry.at), as_datetime(entry.at))
