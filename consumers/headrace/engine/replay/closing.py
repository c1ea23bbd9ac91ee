"""A generation whose code is over. It is journaled as ended or saved only after the children that this depends on.

Nothing records that a run is closing: its replay, a forced cancel that stays in its inbox, or its attempt past the cap
leads every later owner to the same point.
"""

from msgspec import Raw, Struct

from headrace.engine.failures import stopped
from headrace.engine.replay.mail import child_ended, is_eviction
from headrace.engine.replay.recorded import UNTYPED, CancelledChildEnd, ChildCall
from headrace.engine.replay.summary import JournalSummary
from headrace.model.hooks import HOOK_ENDED
from headrace.model.journal import Consume, Ended, Interrupted, Saved, WriteDeadLetter
from headrace.model.letters import RUN_FINISHED, Letter, Reply
from headrace.model.payloads import types_of
from headrace.model.runs import CANCELLED, Failure, Status
from headrace.sdk.app import WorkflowDefinition


class Closing(Struct, eq=False):
    # None if the run goes on from `data`.
    ended: Ended | None
    # An entity's state, or a continuation's input.
    data: bytes = b""
    # What an entity gave to ctx.finish.
    result: bytes | None = None
    answered: tuple[Letter, Reply] | None = None
    # Signals that the code never read.
    signals: tuple[Letter, ...] = ()
    calls: dict[str, ChildCall | CancelledChildEnd] = {}
    forced_by: Letter | None = None
    # Why the run itself becomes a dead letter.
    dead_letter: Failure | None = None
    # The exception that ended it, for the log.
    error: BaseException | None = None
    of_entity: bool = False
    waiting_for: str = ""

    def waits_for_child(self, summary: JournalSummary) -> bool:
        """Cancel the children that must go, and say whether one of them has yet to end."""
        child = summary.wind_down(self.ended, self.forced_by is not None and self.forced_by.force)
        if child is not None:
            self.waiting_for = f"the end of child {child.run_id}, before its own"
        return child is not None

    def end(self, summary: JournalSummary, ended: Ended, now: int) -> None:
        """Journal the run's end. Unread signals become dead letters, unless a retry may yet read them."""
        if self.forced_by is not None:
            summary.add(Consume(self.forced_by.dedupe_id))
        if self.dead_letter is not None:
            summary.add(WriteDeadLetter(self.dead_letter))
        for letter in self.signals:
            if not (ended.retryable or letter.reminder):
                summary.add(WriteDeadLetter(RUN_FINISHED, letter))
        if ended.retryable:
            ended.unread = tuple(letter.id for letter in self.signals)
        else:
            # Lists would otherwise have to pass over these for as long as the run is kept.
            for hook in summary.hooks.values():
                if hook.form is not None:
                    summary.close_hook(hook, now)
        ended.at = now
        summary.end(ended)

    def save(self, old: JournalSummary, newest: WorkflowDefinition, now: int) -> JournalSummary:
        """Journal what the next generation starts from, and return that one's summary."""
        head = old.head
        if old.hooks:
            self._close_hooks(old, now)
        if self.answered is not None:
            old.answer(*self.answered)
        old.leave_all()
        version = newest.version if newest.is_entity == self.of_entity or old.version is None else old.version
        # Whatever the old generation's code still asks for, as it is unwound, goes nowhere.
        summary, old.pending = JournalSummary(head, old.pending), []
        summary.phase, summary.tags = old.phase, old.tags
        data, at = Raw(self.data), max(now, old.children_until)
        number, types = old.generation_number + 1, types_of(self.data)
        summary.add(Saved(number, version, head.retries, data, at, self.of_entity, self.signals, types, old.tags))
        if old.state is not None:
            summary.set_state(old.state, now)
        if self.result is not None:
            summary.end(Ended(Status.COMPLETED, now, Raw(self.result), types=types_of(self.result)))
        elif old.stopped is not None:
            self.end(summary, stopped(old.stopped, now), now)
        return summary

    def _close_hooks(self, old: JournalSummary, now: int) -> None:
        """The next generation has no way to wait for these. At a run's end, its head tells senders the same."""
        for hook in old.hooks.values():
            old.close_hook(hook, now)
        for letter in self.signals:
            if letter.request is not None:
                old.answer(letter, Reply(failure=HOOK_ENDED))
        self.signals = tuple(letter for letter in self.signals if letter.request is None)

    def interrupt(self, why: Failure, now: int) -> None:
        """Stop a failed run after all, which was letting its children finish for a retry."""
        if self.ended is not None and self.ended.retryable:
            self.ended = stopped(why, now)

    def receive(self, letter: Letter, summary: JournalSummary, now: int) -> None:
        """Take any letter but a message or a forced cancel."""
        if letter.kind == "child":
            self._child_ended(letter, summary, now)
        elif letter.kind == "cancel" or (is_eviction(letter) and letter.name in summary.tickets and summary.children):
            self.receive_interruption(letter.failure or CANCELLED, summary, now)
        summary.add(Consume(letter.dedupe_id))

    def receive_interruption(self, why: Failure, summary: JournalSummary, now: int) -> None:
        if summary.is_news(why) or summary.children:
            summary.add(Interrupted(why, now))
            self.interrupt(why, now)

    def _child_ended(self, letter: Letter, summary: JournalSummary, now: int) -> None:
        """Record a child's result, so that a retry has it."""
        call = self.calls.get(letter.name)
        keys = [call.key] if call else [key for key, child in summary.children.items() if child.run_id == letter.name]
        for key in keys:
            if key in summary.children and summary.reports_on(letter, key):
                summary.add(child_ended(key, letter, now, call.codec if call else UNTYPED))
