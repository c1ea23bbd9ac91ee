"""A run's journal, head and refused mail, told as what happened when."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from headrace.client.description import as_datetime, ongoing_of, progress_of
from headrace.client.shown import shown
from headrace.engine.replay.forking import fork_points
from headrace.engine.replay.hook_history import hook_of
from headrace.engine.replay.hooks import WAIT_BEGAN
from headrace.model import journal
from headrace.model.call_keys import CallKey, CallKind
from headrace.model.forms import step_of
from headrace.model.hooks import hook_name
from headrace.model.letters import Glance, Letter
from headrace.model.runs import Failure, Head, Status

SpanStatus = Literal["completed", "failed", "retrying", "running", "waiting", "abandoned", "refused", "unread"]
_OPEN = ("retrying", "running", "waiting")


@dataclass(frozen=True)
class FailedAttempt:
    attempt: int
    started: datetime | None
    ended: datetime | None
    error: Failure


@dataclass
class Span:
    """A call, a time in a queue or, with equal start and end, an event.

    A step appears once its first attempt has ended, or has been executing for a second or two.
    """

    # step, child, timer, lock, hook, form or queued; or an event: signal, update, callback, answer, crash, fork, phase,
    # retry, interrupted or saved.
    kind: str
    name: str
    status: SpanStatus
    started: datetime | None
    ended: datetime | None = None
    # `<name>#<occurrence>`; None unless it is a call.
    call: str | None = None
    attempts: int = 1
    failures: list[FailedAttempt] = field(default_factory=list)
    # When a timer fires, or the next attempt is due.
    until: datetime | None = None
    child_id: str | None = None
    detached: bool = False
    # A step's or child's, and a signal's or update's. In place of a large one, `preview` has the start of its JSON.
    result: Any = None
    payload: Any = None
    preview: str | None = None
    # A signal's or update's id, and why it was refused or its handler failed.
    id: str | None = None
    error: Failure | None = None
    # A fork has copied it from its origin, with its times.
    reused: bool = False
    # Its `call` can be given to a fork as `from_step`.
    forkable: bool = False
    # What a running step last gave to `heartbeat`.
    progress: Any = None
    # What a form's answer came by: `link`, `key ID` or `client`.
    by: str | None = None


def timeline(head: Head | None, pages: Sequence[journal.Page], refused: Iterable[Glance] = ()) -> list[Span]:
    teller = _Teller()
    for page in pages:
        teller.tell_page(page)
    if head is not None:
        teller.tell_present(head)
    for signal in refused:
        teller.tell_refused(signal)
    for call in fork_points(head, [entry for page in pages for entry in page.entries]) if head else ():
        if call in teller.calls:
            teller.calls[call].forkable = True
    return sorted(teller.spans, key=lambda span: (not span.reused, span.started.timestamp() if span.started else 0))


class _Teller:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        # Those of the present generation.
        self.calls: dict[str, Span] = {}
        self._messages: dict[str, Span] = {}
        # The time of the latest entry, before which the run cannot have been waiting for a worker.
        self._latest = 0
        self._ended_at: dict[str, int] = {}
        self._saved_at = 0
        # The signals that the latest ending has kept for a retry.
        self._kept: tuple[str, ...] = ()

    def tell_page(self, page: journal.Page) -> None:
        if page.crash is not None:
            self._crash(*page.crash)
        if page.queued is not None:
            self._queued("for a worker", *page.queued)
        for entry in page.entries:
            self._tell(entry)
            if not isinstance(entry, journal.Saved | journal.Forked):
                self._latest = max(self._latest, getattr(entry, "at", None) or 0)

    def tell_present(self, head: Head) -> None:
        """Add what only the head knows."""
        ongoing, progress = ongoing_of(head), progress_of(head)
        for step in ongoing.steps if ongoing else ():
            # The note may be older than the journal, in which the attempt or its generation has then ended.
            if max(self._ended_at.get(step.call, 0), self._saved_at) <= step.started:
                span = self._call(CallKey(step.call), step.started)
                span.name, span.attempts = step.label or span.name, len(span.failures) + 1
                span.status, span.ended, span.until = "running", None, None
                span.progress = progress.get(step.call)
        unread = {*(ongoing.unread if ongoing else ()), *(self._kept if head.status.finished else ())}
        for id in unread:
            if (span_of_signal := self._messages.get(f"signal:{id}")) is not None:
                span_of_signal.status = "unread"
        if head.status in (Status.NOT_STARTED, Status.ENQUEUED):
            since = (head.was_due or head.due if head.epoch else None) or head.not_before or head.created
            if head.attempt > 1 and head.left != head.epoch:
                # No claim has recorded it yet.
                self._crash(since, head.attempt, "")
            self._queued(
                f"for its {head.joins or 'release'}" if head.hold or head.joins else "for a worker", since, None
            )

    def tell_refused(self, signal: Glance) -> None:
        if (dedupe_id := f"{signal.kind}:{signal.id}") not in self._messages:
            self._message(signal.kind, signal.name, signal.id, signal.payload, signal.at)
        self._refuse(dedupe_id, signal.failure)

    def _message(self, kind: str, name: str, id: str, payload: bytes, at: int) -> None:
        span = self._messages[f"{kind}:{id}"] = self._event(kind, name, at)
        span.id, (span.payload, span.preview) = id, shown(payload)
        if kind == "signal" and (hook := hook_name(name)) is not None:
            span.kind, span.name = ("callback", hook) if (step := step_of(hook)) is None else ("answer", step)

    def _letter(self, letter: Letter, at: int) -> None:
        request = letter.request
        self._message(letter.kind, letter.name, letter.id, bytes(letter.payload), (request and request.at) or at)
        if request is not None:
            span = self._messages[letter.dedupe_id]
            span.id, span.by = request.id, request.by

    def _hook(self, entry: journal.OpenHook | journal.CloseHook | journal.Fact) -> None:
        """A hook is waiting until a wait has ended, and again from the start of the next."""
        span = self._call(hook_of(entry.call), entry.at)
        if (step := step_of(entry.call.name)) is not None:
            span.kind, span.name = "form", step
        if isinstance(entry, journal.OpenHook) or WAIT_BEGAN in entry.call.rpartition("#")[2]:
            span.status, span.ended = "waiting", None
        elif span.status == "waiting":
            is_answered = isinstance(entry, journal.Fact) and entry.value
            span.status, span.ended = "completed" if is_answered else "abandoned", as_datetime(entry.at)

    def _refuse(self, dedupe_id: str, why: Failure | None) -> None:
        if why is not None and (span := self._messages.get(dedupe_id)) is not None:
            span.status, span.error = "refused", why

    def _tell(self, entry: journal.Entry) -> None:
        match entry:
            case journal.Done() | journal.Failed() | journal.AttemptFailed():
                _note_attempt(self._call(entry.call, entry.started or entry.at), entry)
                self._ended_at[entry.call] = entry.at
            case journal.Started():
                span = self._call(entry.call, entry.at)
                span.status = "running"
            case journal.StartChild():
                span = self._call(entry.call, entry.at)
                span.kind, span.name, span.child_id = "child", entry.workflow, entry.run_id
                if not entry.awaited:
                    span.status, span.ended, span.detached = "completed", span.started, True
            case journal.Fact() if entry.call.kind == CallKind.TIMER:
                self._call(entry.call, entry.at).until = as_datetime(entry.value)
            case journal.OpenHook() | journal.CloseHook() | journal.Fact() if entry.call.kind == CallKind.HOOK:
                self._hook(entry)
            case journal.Received():
                self._letter(entry.letter, entry.at)
            case journal.Answer():
                self._refuse(entry.dedupe_id, entry.reply.failure)
            case journal.WriteDeadLetter() if entry.letter is not None:
                self._refuse(entry.letter.dedupe_id, entry.failure)
            case journal.Interrupted():
                self._event("interrupted", entry.failure.code, entry.at)
            case journal.Retried():
                self._event("retry", f"retry {entry.count}", entry.at)
            case journal.Phase():
                self._event("phase", entry.phase, entry.at)
            case journal.Forked():
                self._abandon_calls(self._latest)
                for span in self.spans:
                    span.reused = span.reused or span.kind not in ("queued", "crash")
                self._event("fork", entry.origin, entry.at)
            case journal.Ended():
                self._abandon_calls(entry.at)
                self._kept = entry.unread
            case journal.Saved():
                self._abandon_calls(entry.at)
                # Occurrences are counted anew after a save.
                self.calls.clear()
                self._saved_at = entry.at
                self._event("saved", "state" if entry.entity else "continued", entry.at)
                for letter in (each for each in entry.signals if each.dedupe_id not in self._messages):
                    self._letter(letter, entry.at)

    def _call(self, call: CallKey, started: int) -> Span:
        if call not in self.calls:
            self.calls[call] = Span(call.kind, call.name or call.kind, "waiting", as_datetime(started), call=str(call))
            self.spans.append(self.calls[call])
        return self.calls[call]

    def _abandon_calls(self, at: int) -> None:
        for span in self.calls.values():
            if span.status in _OPEN:
                span.status, span.ended, span.until = "abandoned", as_datetime(at), None

    def _event(self, kind: str, name: str, at: int, status: SpanStatus = "completed") -> Span:
        self.spans.append(span := Span(kind, name, status, as_datetime(at), as_datetime(at)))
        return span

    def _crash(self, at: int, delivery: int, call: str) -> None:
        during = f" during {call}" if call else ""
        self._event("crash", f"its worker died{during}; delivery {delivery} follows", at, "failed")

    def _queued(self, name: str, since: int, until: int | None) -> None:
        # A forced cancel backdates a run's due time, to put it ahead of others.
        since = max(since, self._latest)
        if until is None or until > since:
            status: SpanStatus = "waiting" if until is None else "completed"
            self.spans.append(Span("queued", name, status, as_datetime(since), as_datetime(until)))


def _note_attempt(span: Span, entry: journal.Done | journal.Failed | journal.AttemptFailed) -> None:
    if entry.notes and entry.notes.label:
        span.name = entry.notes.label
    span.attempts = max(entry.attempt, len(span.failures) + 1)
    span.status, span.ended, span.until = "completed", as_datetime(entry.at), None
    if isinstance(entry, journal.Done):
        span.result, span.preview = shown(entry.result)
    else:
        span.status = "failed"
        span.failures.append(
            FailedAttempt(span.attempts, as_datetime(entry.started or entry.at), span.ended, entry.failure)
        )
    if isinstance(entry, journal.AttemptFailed):
        span.status, span.ended, span.until = "retrying", None, as_datetime(entry.next_at)
