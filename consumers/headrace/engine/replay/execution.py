"""A run in memory, from one generation to the next. `handle` takes an event and the time, and returns a decision.

The workflow runs ahead of the journal. That is safe because it can only ask: its owner starts a step, or carries out an
effect, once the entries that were decided with it or before it are stored.
"""

from collections.abc import Container, Sequence
from itertools import islice

from headrace.engine.failures import CLEANED_UP, AwaitsUpgrade, Runaway, stopped, with_traceback
from headrace.engine.replay.closing import Closing
from headrace.engine.replay.executions import count_crashes, count_unfinished, voided_attempts
from headrace.engine.replay.failure_reports import report_failure
from headrace.engine.replay.flows import find_flow
from headrace.engine.replay.generation import Generation, Mismatch
from headrace.engine.replay.history import read_history
from headrace.engine.replay.hooks import close_ended
from headrace.engine.replay.interface import (
    AsideRead,
    Begin,
    Close,
    Decision,
    Event,
    GiveUp,
    Handed,
    InboxRead,
    Loaded,
    Park,
    Resume,
    StepEnded,
    StepGone,
    StepStarting,
    Tick,
    Waits,
)
from headrace.engine.replay.interpreter import is_note
from headrace.engine.replay.letting_go import UNKNOWN_WORKFLOW_AFTER_MS, Handover, Standing, unclaim_of
from headrace.engine.replay.limit_keys import key_of
from headrace.engine.replay.live import LiveInterpreter
from headrace.engine.replay.loading import Loading, load_entry
from headrace.engine.replay.mailbox import Mailbox, RefuseUnread
from headrace.engine.replay.recorded import StepCall
from headrace.engine.replay.summary import JournalSummary
from headrace.engine.replay.versions import changed_kind, choose_definition, deadline_of
from headrace.engine.rules.delivery import cap_failure
from headrace.model.errors import Code
from headrace.model.journal import (
    Capped,
    Ended,
    Entry,
    Failed,
    Interrupted,
    RetryChild,
    Send,
    StartChild,
    Started,
    WriteDeadLetter,
)
from headrace.model.letters import Letter, Unread
from headrace.model.runs import CANCELLED, Failure, Head, Ongoing, SlowStep, Status, Unclaim, failure
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.catalog import Catalog

_MESSAGES_PER_TICK = 64
_SIGNALS_NAMED = 20
_UPGRADE_MS = 10_000
_OVERDUE = Failure(Code.DEADLINE_EXCEEDED.value, "The run did not end before its deadline")
_ACTS_ON_OTHERS = (StartChild, RetryChild, Send)


class Execution:
    """`features` are those that every live worker has. The owner keeps the set up to date.

    A `muted` one is only a trial, and what its code logs is dropped.
    """

    def __init__(
        self,
        catalog: Catalog,
        max_attempts: int,
        head: Head,
        features: Container[str] = (),
        *,
        muted: bool = False,
        public_url: str | None = None,
    ) -> None:
        self._muted = muted
        self.head = head
        self.max_attempts = max_attempts
        # The exception that failed the run, for the log.
        self.error: BaseException | None = None
        # Whether its journal ended at a wait, with no step to execute.
        self.was_waiting = False
        self._catalog = catalog
        self._features = features
        self._public_url = public_url
        self._summary = JournalSummary(head, [])
        self._mailbox = Mailbox(features)
        # At most one of these three is set: the code is running, or is over and awaits children, or cannot run here.
        self._code: LiveInterpreter | None = None
        self._closing: Closing | None = None
        self._parked: str | None = None
        # With none of them: until when and for what its replay is put off, if not for its start time.
        self._put_off: tuple[int, str] | None = None
        self._deadline: int | None = None
        self._runaway: Runaway | None = None
        self._paused: Loading[None] | None = None
        self._flow: WorkflowDefinition | None = None
        # Entries that wait for others to be written with.
        self._crash_counts: Sequence[Entry] = ()
        # Steps that the owner has been given and has not reported on, and steps that the code has given up.
        self._handed_out: dict[StepCall, None] = {}
        self._abandoned: list[StepCall] = []

    def handle(self, event: Event, now: int) -> Decision:
        # The watchdog looks for this frame. The commonest events come first.
        if type(event) is StepEnded:
            self._step_ended(event, now)
        elif type(event) is Begin:
            return self._go_on(self._begin(event.journal, event.mail, event.crashes, now), None, now)
        elif type(event) is Loaded and self._paused is not None:
            return self._go_on(self._paused, event.data, now)
        else:
            self._paused = None
            self._handle_other(event, now)
        return self._decide(now)

    def unclaim(self, handover: Handover, now: int) -> Unclaim:
        """What the head should become if the owner lets go now. It changes nothing."""
        summary, code, closing = self._summary, self._code, self._closing
        standing = Standing(
            summary.ended, summary.version, summary.capped is not None, closing is not None, self._parked
        )
        if code is not None:
            standing.wake_at = self._wake_at(code)
            standing.waiting_for = (
                "a message" if code.main is None else code.tickets.waiting_for() or code.generation.waiting_for()
            )
        elif closing is not None:
            standing.wake_at, standing.waiting_for = self._live_deadline, closing.waiting_for
        else:
            standing.wake_at, standing.waiting_for = self._put_off or (self.head.not_before, "its start time")
        unclaim = unclaim_of(self.head, self.max_attempts, standing, handover, now)
        ongoing = self.ongoing(self.head.epoch + 1)
        return unclaim if ongoing is None else unclaim._replace(ongoing=ongoing)

    def ongoing(self, epoch: int, steps: tuple[SlowStep, ...] = ()) -> Ongoing | None:
        """What the head should say of the run at that epoch, if anything. It changes nothing."""
        if (code := self._code) is None:
            return None
        awaits, unread = code.awaited_signals(), code.generation.signals.unread()
        names, ids = tuple(islice(awaits, _SIGNALS_NAMED)), tuple(each.id for each in unread[-_SIGNALS_NAMED:])
        return Ongoing(epoch, steps, names, ids) if steps or names or ids else None

    @property
    def tags(self) -> tuple[str, ...]:
        """Those that its head should have. What code that does not fit has set is not wanted."""
        return self.head.tags if self._parked else self._summary.tags

    def awaits(self, call: str) -> bool:
        """Whether the code may still want the result of this call. It changes nothing."""
        if self._code is None or self._paused is not None:
            return self._closing is None and self._summary.ended is None
        return call in self._code.generation.open

    def waits(self) -> Waits | None:
        """None unless the code is in memory. It changes nothing."""
        if (code := self._code) is None:
            return None
        locks = [section.key for section in code.tickets.sections.values() if not section.grant.done]
        return Waits(
            code.generation.children, locks, code.is_entity and code.main is None, bool(self._summary.attempts)
        )

    def suspend(self) -> None:
        """Keep the code in memory after an unclaim, for a Resume. That brings the mail afresh."""
        self._mailbox.clear()
        for call in self._handed_out:
            call.start()
        self._handed_out.clear()

    @property
    def replay_length(self) -> int | None:
        """How many outcomes the next owner must replay to get this far. None if no code is in memory."""
        return None if self._code is None else self._summary.outcomes

    @property
    def progress(self) -> int:
        """A count that rises as the code makes calls and yields. The watchdog's thread reads it."""
        code = self._code
        return 0 if code is None else code.generation.calls + code.generation.drives

    def abort(self, runaway: Runaway) -> None:
        """Let nothing that the code does from here on have any effect. The watchdog calls it in mid-event."""
        if self._code is not None:
            self._code.generation.abort(runaway)

    # Decisions

    def _decide(self, now: int) -> Decision:
        summary, code, mailbox = self._summary, self._code, self._mailbox
        abandoned = self._take_abandoned() if self._abandoned else ()
        if code is not None:
            generation = code.generation
            if generation.hooks_to_close:
                close_ended(generation)
            if generation.clean_ups.held:
                generation.now = now
                generation.clean_ups.start_unblocked(generation.open.values())
            # A retried run that is waiting for its locks again does not yet act.
            if code.tickets.gates and code.tickets.blocked:
                entries = [each for each in summary.pending if not isinstance(each, _ACTS_ON_OTHERS)]
                decision = Decision(entries, (), abandoned)
                summary.pending = [each for each in summary.pending if isinstance(each, _ACTS_ON_OTHERS)]
            else:
                # The steps come first, since a limit's key function may have to be stopped.
                steps = self._take_steps(generation) if generation.startable else ()
                decision, summary.pending = Decision(summary.pending, steps, abandoned), []
            if mailbox.unread or code.main is None or generation.wakes or self._deadline is not None:
                decision.wake_at = now if code.has_work else self._wake_at(code)
            if generation.signals.waits:
                decision.awaits_signal = True
        else:
            wake_at = None if self._closing is None else self._live_deadline
            decision = Decision(summary.pending, (), abandoned, wake_at, ended=summary.ended, runaway=self._runaway)
            summary.pending, self._runaway = [], None
        if self._crash_counts and decision.entries:
            decision.entries, self._crash_counts = [*self._crash_counts, *decision.entries], ()
        if not mailbox.is_empty:
            awaited = () if code is None else code.generation.signals.waits
            decision.mail = mailbox.wanted(awaited) if summary.ended is None else RefuseUnread()
        return decision

    def _take_steps(self, generation: Generation) -> list[StepCall]:
        steps = []
        for call in generation.startable:
            if not call.done:
                if call.step.limit is not None:
                    call.limit_key = key_of(call, call.step.limit)
                steps.append(call)
                self._handed_out[call] = None
        generation.startable.clear()
        return steps

    def _take_abandoned(self) -> list[StepCall]:
        abandoned = [call for call in dict.fromkeys(self._abandoned) if call in self._handed_out]
        self._abandoned.clear()
        for call in abandoned:
            del self._handed_out[call]
            call.generation.clean_ups.lingering[call] = None
        return abandoned

    def _wake_at(self, code: LiveInterpreter) -> int | None:
        timer, deadline = code.next_timer(), self._live_deadline
        return deadline if timer is None else timer[0] if deadline is None else min(timer[0], deadline)

    @property
    def _live_deadline(self) -> int | None:
        """A run that is being stopped already has no deadline, so that its clean-up is not cut short."""
        return None if self._summary.stopped else self._deadline

    # Events

    def _handle_other(self, event: Event, now: int) -> None:
        match event:
            case Tick():
                self._tick(now)
            case InboxRead():
                self._receive(event.mail, now)
            case Handed():
                if self._code is not None:
                    self._code.take_handed(event.letter, now)
                    self._follow_verdict(now)
                if self._code is not None:
                    self._code.tickets.leave_finished()
            case StepGone(call=call):
                call.generation.clean_ups.lingering.pop(call, None)
                if (event.suspended or not event.started) and call in self._handed_out:
                    del self._handed_out[call]
                    if event.suspended:
                        self._summary.pending.append(count_unfinished(call, 1, now))
                    call.start()
            case AsideRead():
                self._receive_aside(event, now)
            case Resume():
                asking = self._summary.asking
                self.head = self._summary.head = event.head
                self._mailbox.seen = {asking.dedupe_id} if asking else set()
                self._receive(event.mail, now)
            case StepStarting():
                self._summary.add(Started(event.call.key, now))
            case Park():
                self._park(event.reason)
            case GiveUp(runaway=runaway):
                self.error = runaway if runaway.cause is None else runaway.cause
                if self._summary.ended is None and self._closing is None:
                    self._close(
                        Closing(Ended(Status.FAILED, now, failure=with_traceback(runaway.failure, self.error))), now
                    )
            case Close():
                self._unwind()

    def _step_ended(self, event: StepEnded, now: int) -> None:
        call, code = event.call, self._code
        self._handed_out.pop(call, None)
        if event.lingers:
            call.generation.clean_ups.lingering[call] = None
        if code is not None and call.generation is code.generation and not call.done:
            code.step_ended(call, event.outcome, event.started, now)
            if code.verdict is not None:
                self._follow_verdict(now)

    def _tick(self, now: int) -> None:
        """Give the run the mail that it is ready for, and fire what is due."""
        for _ in range(_MESSAGES_PER_TICK):
            if (code := self._code) is None or not code.has_work:
                break
            if code.main is None:
                code.start_next(now)
            code.take_signals(now)
            self._follow_verdict(now)
        if self._code is not None:
            self._code.fire_timers(now)
            self._follow_verdict(now)
        if (deadline := self._live_deadline) is not None and deadline <= now:
            self._deadline = None
            if self._code is not None:
                self._code.record(Interrupted(_OVERDUE, now), now)
                self._follow_verdict(now)
            elif self._closing is not None:
                self._closing.receive_interruption(_OVERDUE, self._summary, now)
                self._settle(now)

    def _receive(self, mail: Unread, now: int) -> None:
        mailbox = self._mailbox
        mailbox.new_page(mail)
        for letter in mail.letters:
            if letter.dedupe_id in mailbox.seen:
                continue
            summary, code = self._summary, self._code
            # A run whose code has never run has nothing to clean up.
            if letter.kind == "cancel" and summary.ended is None and (letter.force or summary.version is None):
                self._cancel(letter, now)
            elif self._closing is not None and not letter.is_message:
                mailbox.seen.add(letter.dedupe_id)
                self._closing.receive(letter, summary, now)
                self._settle(now)
            elif code is None or (letter.is_message and code.is_entity) or letter.kind == "signal":
                mailbox.unread.append(letter)
            else:
                code.take(letter, now)
                self._follow_verdict(now)
        self._take_signals(now)
        if self._code is not None:
            self._code.tickets.leave_finished()

    def _receive_aside(self, event: AsideRead, now: int) -> None:
        if not event.letters:
            self._mailbox.note_none_aside(event.names)
        if self._code is not None:
            self._code.take_aside(event.letters, now)
        self._take_signals(now)

    def _take_signals(self, now: int) -> None:
        if self._code is not None:
            self._code.take_signals(now)
            self._follow_verdict(now)

    # Beginning

    def _go_on(self, beginning: Loading[None], data: bytes | None, now: int) -> Decision:
        try:
            needs = beginning.send(data)
        except StopIteration:
            self._paused = None
        else:
            self._paused = beginning
            return Decision(needs=needs)
        return self._decide(now)

    def _begin(self, journal: Sequence[Entry], mail: Unread | None, crashes: Sequence[int], now: int) -> Loading[None]:
        summary, head = self._summary, self.head
        history: list[Entry] = []
        if journal or head.retries:
            history, summary.pending, self._mailbox.seen = read_history(journal, head.retries, now)
            for entry in history:
                summary.observe(entry)
            if head.retries:
                summary.voided = voided_attempts(journal, history)
        if summary.ended is None:
            unstarted = summary.version is None or (head.epoch == 1 and not journal)
            cancels = mail and [each for each in mail.letters if each.kind == "cancel" and (each.force or unstarted)]
            if cancels:
                self._cancel(cancels[0], now)
            elif head.attempt > (summary.capped or self.max_attempts) and (summary.capped or not summary.in_flight):
                self._fail_at_cap(now)
            elif head.not_before is None or head.not_before <= now:
                yield from self._replay(history, unstarted, now)
                if crashes and self._code is not None:
                    self._crash_counts = count_crashes(self._code.generation, crashes, now)
        if mail:
            self._receive(mail, now)

    def _replay(self, history: list[Entry], unstarted: bool, now: int) -> Loading[None]:
        summary, head = self._summary, self.head
        if summary.saved is not None:
            summary.saved = yield from load_entry(summary.saved)
        try:
            if head.flow is not None:
                self._flow = yield from self._find_flow()
            code = self._open_generation(now)
        except Mismatch as missing:
            is_unknown = summary.version is None and head.flow is None
            if is_unknown and head.parked and now - head.parked.since >= UNKNOWN_WORKFLOW_AFTER_MS:
                why = failure(Code.UNKNOWN_WORKFLOW, f"No worker has a workflow named {head.workflow}")
                summary.end(Ended(Status.FAILED, now, failure=why))
                report_failure(self._catalog, summary)
            else:
                self._park(str(missing))
            return
        if unstarted and self._deadline is not None and self._deadline <= now:
            self._close(Closing(stopped(_OVERDUE, now)), now)
            return
        if head.types and summary.saved is None:
            yield from code.load_input()
        in_flight = summary.in_flight
        code.generation.replaying = bool(summary.origins) or (not unstarted and self._has_run(history))
        if history:
            yield from code.replay(history)
            code.generation.replaying = False
            if code.verdict is None:
                code.catch_up(now)
            has_steps = code.generation.clean_ups.held or not all(call.done for call in code.generation.startable)
            self.was_waiting = code.verdict is None and not (has_steps or summary.attempts)
        else:
            code.start()
            code.generation.replaying = False
        if code.verdict is None and head.attempt > self.max_attempts and summary.capped is None:
            if in_flight is None or in_flight not in code.generation.open:
                self._fail_at_cap(now)
                return
            why = cap_failure(self.max_attempts)
            code.record(Failed(in_flight, now, why), now, Capped(head.attempt), WriteDeadLetter(why))
        self._follow_verdict(now)

    def _find_flow(self) -> Loading[WorkflowDefinition]:
        return find_flow(self._catalog, self.head)

    def _has_run(self, history: Sequence[Entry]) -> bool:
        """Whether an earlier owner began this generation's code. One may let go between a save and the next."""
        head = self.head
        if self._summary.saved is None or head.waiting_for or head.attempt > 1:
            return True
        return not all(map(is_note, history))

    def _open_generation(self, now: int) -> LiveInterpreter:
        definition = choose_definition(self._catalog, self._summary, self._flow)
        self._deadline = deadline_of(self.head, definition)
        generation = Generation(self._summary, now, self._abandoned, self._features, self._public_url)
        self._code = self._interpret(definition, generation)
        self._code.generation.muted = self._muted
        return self._code

    def _interpret(self, definition: WorkflowDefinition, generation: Generation) -> LiveInterpreter:
        return LiveInterpreter(definition, generation, self._mailbox)

    # Ending

    def _follow_verdict(self, now: int) -> None:
        """End the generation if its code is over."""
        if (code := self._code) is None or (verdict := code.verdict) is None:
            return
        if isinstance(verdict, Mismatch):
            self._park(str(verdict))
        elif isinstance(verdict, AwaitsUpgrade):
            self._put_off = (now + _UPGRADE_MS, verdict.failure.message)
            self._unwind()
        elif isinstance(verdict, Runaway):
            self._runaway = verdict
            self._unwind()
        elif verdict.ended is None and not code.is_entity and self._catalog.newest[self.head.workflow].is_entity:
            self._park(str(changed_kind(self.head.workflow)), keep_entries=True)
        else:
            self.error, verdict.of_entity = verdict.error, code.is_entity
            self._close(verdict, now)

    def _close(self, closing: Closing, now: int) -> None:
        """Every generation ends here."""
        if self._code is not None:
            closing.signals, closing.calls = self._code.generation.signals.unread(), self._code.generation.children
        elif self._closing is not None:
            closing.signals = self._closing.signals
        self._unwind()
        self._parked, self._closing = None, closing
        self._settle(now)

    def _settle(self, now: int) -> None:
        """Journal the run as ended or saved, unless it must still wait for a child."""
        summary, closing = self._summary, self._closing
        assert closing is not None
        if closing.waits_for_child(summary):
            return
        self._closing = None
        if closing.ended is not None:
            closing.end(summary, closing.ended, now)
            if closing.ended.failure is not None:
                report_failure(self._catalog, summary)
            return
        self._summary = closing.save(summary, self._catalog.newest[self.head.workflow], now)
        if self._summary.ended is not None:
            report_failure(self._catalog, self._summary)
        else:
            try:
                self._open_generation(now)
            except Mismatch as mismatch:
                self._park(str(mismatch), keep_entries=True)

    def _cancel(self, letter: Letter, now: int) -> None:
        """End with no more workflow code. The letter stays in the inbox until then, so any later owner does so too."""
        self._close(Closing(stopped(letter.failure or CANCELLED, now), forced_by=letter), now)
        if self._closing is None:
            self._mailbox.seen.add(letter.dedupe_id)

    def _fail_at_cap(self, now: int) -> None:
        why = cap_failure(self.max_attempts)
        ended = Ended(Status.FAILED, now, failure=why, no_retry=CLEANED_UP if self._summary.capped else None)
        self._close(Closing(ended, dead_letter=why), now)

    def _park(self, reason: str, *, keep_entries: bool = False) -> None:
        """Leave the run for other code. What unfitting code has asked for must not reach the journal."""
        if not keep_entries:
            self._summary.pending, self._summary.ended = [], None
        self._unwind()
        self._parked = reason

    def _unwind(self) -> None:
        code, self._code, self._closing = self._code, None, None
        if code is not None:
            self._abandoned += self._handed_out
            code.generation.close()
