"""A run in memory. Events go in with the time; journal entries and steps to start come out.

Live events and replayed ones take the same path. The workflow runs ahead of the journal, which is safe
because it can only ask: its owner starts a step, or carries out an effect, once the entries that were
pending when it asked are stored.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw

from headrace.engine import programs
from headrace.engine.books import Books
from headrace.engine.calls import Task
from headrace.engine.context import Continue, RunContext
from headrace.engine.delivery import cap_failure
from headrace.engine.history import read_history
from headrace.engine.mail import outcome_of
from headrace.engine.turn import Mismatch, StepCall, Turn
from headrace.model.errors import BadInput, Cancelled, Code
from headrace.model.journal import (
    Adopted,
    AttemptFailed,
    Bury,
    Capped,
    Consume,
    Done,
    Ended,
    Entry,
    Failed,
    Interrupted,
    Outcome,
    Received,
    Retried,
    RetryChild,
    Saved,
    Send,
    StartChild,
    Started,
)
from headrace.model.letters import Letter
from headrace.model.runs import CANCELLED, Failure, Head, Status, failure
from headrace.sdk.app import Catalog, WorkflowDefinition

UNKNOWN_WORKFLOW_AFTER_MS = 600_000
_MESSAGES_PER_COMMIT = 64
_OVERDUE = Failure(Code.DEADLINE_EXCEEDED.value, "The run did not end before its deadline")


class StepError(NamedTuple):
    failure: Failure
    fatal: bool = False
    retry_after_seconds: float | None = None


class Execution:
    def __init__(self, head: Head, catalog: Catalog, max_attempts: int) -> None:
        self.head = head
        self.pending: list[Entry] = []
        self.abandoned: list[StepCall] = []
        self.books = Books(head, self.pending)
        # Why this worker cannot continue the run.
        self.parked: str | None = None
        # The exception that failed the run, for the log.
        self.error: BaseException | None = None
        # Mail that the run will not take: an entity's messages in waiting, or anything after the end.
        self.unread: list[Letter] = []
        self.seen: set[str] = set()
        self._catalog = catalog
        self.max_attempts = max_attempts
        self._definition: WorkflowDefinition | None = None
        self._is_entity = False
        # None again once the run has been interrupted.
        self._deadline: int | None = None
        self._turn: Turn | None = None
        self._context: RunContext
        self._main: Task | None = None
        self._replaying = False

    # Events

    def begin(self, journal: Sequence[Entry], letters: Sequence[Letter], now: int) -> None:
        history = self._read(journal, now) if journal or self.head.retries else []
        books, head = self.books, self.head
        if books.ended is None:
            unstarted = books.version is None or (head.epoch == 1 and not journal)
            cancels = [each for each in letters if each.kind == "cancel" and (each.force or unstarted)]
            if cancels:
                self._stop(cancels[0].failure or CANCELLED, now, cancels[0].force)
            elif head.attempt > (books.capped or self.max_attempts) and (books.capped or not books.in_flight):
                self._fail_at_cap(now)
            elif head.not_before is None or head.not_before <= now:
                self._start(history, unstarted, now)
        if letters:
            self.receive(letters, now)

    def receive(self, letters: Sequence[Letter], now: int) -> None:
        """`letters` is the unread inbox, or its first page."""
        self.unread.clear()
        for letter in letters:
            if letter.dedupe_id in self.seen:
                continue
            # A run whose code has never run has nothing to clean up.
            if letter.kind == "cancel" and self.books.ended is None and (letter.force or self.books.version is None):
                self._stop(letter.failure or CANCELLED, now, letter.force)
            turn = self._turn
            if turn is None or (letter.is_message and (self._is_entity or self._main is None)):
                self.unread.append(letter)
                continue
            self.seen.add(letter.dedupe_id)
            if (outcome := outcome_of(letter, self._context._tickets, now)) is not None:
                self._live(outcome, now)
            self.pending.append(Consume(letter.dedupe_id))

    def tick(self, now: int) -> None:
        """Fire what is due, and give an idle entity its next messages."""
        for _ in range(_MESSAGES_PER_COMMIT):
            if self._turn is None or self._main is not None:
                break
            if not self._is_entity:
                self._run_main(now)
                self.receive(list(self.unread), now)
            elif self.unread:
                letter = self.unread.pop(0)
                self.seen.add(letter.dedupe_id)
                # An update leaves the inbox with its answer.
                self._live(Received(letter, now), now, *([Consume(letter.dedupe_id)] * (letter.kind == "signal")))
            else:
                break
        while (turn := self._turn) is not None and (wake := turn.next_wake()) is not None and wake <= now:
            call = turn.pop_wake()
            if isinstance(call, StepCall):
                turn.startable.append(call)
            else:
                self._live(Done(call.key, now), now)
        if self._turn is not None and self._deadline is not None and self._deadline <= now:
            self._live(Interrupted(_OVERDUE, now), now)

    def step_done(self, call: StepCall, value: object, started: int, now: int) -> None:
        turn = call.turn
        if call.done or turn is not self._turn:
            return
        try:
            data = call.codec.encode(value)
            value = call.codec.decode(data)
        except BadInput as error:
            self.step_failed(call, StepError(failure(error.code, error.message), fatal=True), started, now)
            return
        self.books.add_step(Done(call.key, now, Raw(data), started, call.attempt))
        del turn.open[call.key]
        turn.now = now
        call.end(value)
        self._drive(turn)

    def step_failed(self, call: StepCall, error: StepError, started: int, now: int) -> None:
        if call.done or call.turn is not self._turn:
            return
        retry = call.step.retry
        if error.fatal or call.attempt >= retry.max_attempts:
            self._live(Failed(call.key, now, error.failure, started, call.attempt), now)
            return
        seconds = error.retry_after_seconds
        if seconds is None:
            chance = zlib.crc32(f"{call.idempotency_key}{call.attempt}".encode()) / 2**32
            seconds = retry.seconds_after(call.attempt, chance)
        next_at = now + round(seconds * 1000)
        self.books.add(AttemptFailed(call.key, now, error.failure, started, call.attempt, next_at))
        call.retry(call.attempt + 1, next_at)

    def put_back(self, steps: Sequence[StepCall]) -> None:
        """These were taken, and have not been started."""
        for call in steps:
            call.turn.startable.append(call)

    def resume(self, head: Head) -> None:
        """Go on under a new claim, with no replay."""
        self.head = self.books.head = head
        self.seen = {self.books.asking.dedupe_id} if self.books.asking else set()

    def note_start(self, call: StepCall, now: int) -> None:
        self.books.add(Started(call.key, now))

    def park(self, reason: str) -> None:
        """Forget whatever the code asked for since the last commit."""
        self.parked = reason
        self.pending.clear()
        self.books.ended = None
        self.close()

    def close(self) -> None:
        turn, self._turn, self._main = self._turn, None, None
        if turn is not None:
            if turn.open:
                self.abandoned += [call for call in turn.open.values() if isinstance(call, StepCall)]
            turn.close()

    # What the owner asks

    def take_entries(self) -> list[Entry]:
        """A retried run that is waiting for its locks again does not yet act on other runs."""
        entries, held = self.pending[:], []
        if self._turn is not None and (tickets := self._context._tickets).gates and tickets.blocked:
            held = [entry for entry in entries if isinstance(entry, StartChild | RetryChild | Send)]
            entries = [entry for entry in entries if not isinstance(entry, StartChild | RetryChild | Send)]
        self.pending[:] = held
        return entries

    def take_steps(self) -> list[StepCall]:
        turn = self._turn
        if turn is None or not turn.startable or ((tickets := self._context._tickets).gates and tickets.blocked):
            return []
        steps, turn.startable = [call for call in turn.startable if not call.done], []
        return steps

    def needs_ticks(self) -> bool:
        turn = self._turn
        return turn is not None and (self._main is None or self._deadline is not None or bool(turn.wakes))

    def waits_for_events(self) -> bool:
        """True if it asks for nothing, and time alone can change nothing."""
        turn = self._turn
        return not (turn is None or self.pending or turn.startable or self.abandoned or self.needs_ticks())

    @property
    def waits_for_signal(self) -> bool:
        return self._turn is not None and any(self._turn.waits.values())

    @property
    def has_work(self) -> bool:
        """Whether another `tick` would start a message or a continuation."""
        return self._turn is not None and self._main is None and (bool(self.unread) or not self._is_entity)

    def wake_at(self) -> int | None:
        if self._turn is not None:
            wake, deadline = self._turn.next_wake(), self._deadline
            return wake if deadline is None else deadline if wake is None else min(wake, deadline)
        return self.head.not_before if self.parked is None and self.books.ended is None else None

    def waiting_for(self) -> str:
        if self._turn is None:
            return self.parked or "its start time"
        return "a message" if self._main is None else self._turn.waiting_for()

    # Starting and replaying

    def _read(self, journal: Sequence[Entry], now: int) -> list[Entry]:
        entries, owed, self.seen = read_history(journal, self.head.retries, now)
        self.pending += owed
        for entry in entries:
            self.books.observe(entry)
        return entries

    def _start(self, history: list[Entry], unstarted: bool, now: int) -> None:
        books, head = self.books, self.head
        try:
            self._open_turn(now)
        except Mismatch as missing:
            parked_since = head.parked.since if head.parked else now
            if books.version is None and now - parked_since >= UNKNOWN_WORKFLOW_AFTER_MS:
                why = failure(Code.UNKNOWN_WORKFLOW, f"No worker has a workflow named {head.workflow}")
                books.end(Ended(Status.FAILED, now, failure=why))
            else:
                self.park(str(missing))
            return
        if unstarted and self._deadline is not None and self._deadline <= now:
            self._stop(_OVERDUE, now)
            return
        in_flight = books.in_flight
        self._replaying = True
        if not (self._is_entity and books.generation):
            self._run_main(now)
        for entry in history:
            if isinstance(entry, Outcome) and self.parked is None:
                self._apply(entry)
        self._replaying = False
        if (turn := self._turn) is None:
            return
        if books.children and (unmade := next((call for call in books.children if not turn.made(call)), None)):
            self.park(f"the replay does not fit: the journal has {unmade}, which the code no longer calls")
            return
        self._drive(turn)
        if head.attempt > self.max_attempts and books.capped is None and self._turn is turn:
            why = cap_failure(self.max_attempts)
            if in_flight in turn.open:
                self._live(Failed(in_flight, now, why), now, Capped(head.attempt), Bury(why))
            else:
                self._fail_at_cap(now)

    def _open_turn(self, now: int) -> None:
        books, name = self.books, self.head.workflow
        version, newest = books.version, self._catalog.newest.get(name)
        between_messages = books.saved is not None and books.saved.entity and not books.outcomes
        if newest is not None and (version is None or (between_messages and newest.version > version)):
            version = newest.version
            books.add(Adopted(version))
        definition = self._definition = self._catalog.find(name, version)
        if definition is None:
            raise Mismatch(f"a worker that has workflow {name}" + ("" if version is None else f" version {version}"))
        self._is_entity = definition.is_entity
        if books.saved is not None and books.saved.entity != self._is_entity:
            raise Mismatch(f"the replay does not fit: {name} has changed between a workflow and an entity")
        self._deadline = None if books.interrupted else _deadline_of(self.head, definition)
        turn = self._turn = Turn(books, now, self.abandoned)
        self._context = RunContext(turn, self._is_entity)
        for letter in books.saved.signals if books.saved else ():
            turn.receive_signal(letter)

    def _run_main(self, now: int, letter: Letter | None = None) -> None:
        turn, definition, saved = self._turn, self._definition, self.books.saved
        assert turn is not None and definition is not None
        turn.now = now
        if not definition.is_entity:
            main = programs.run_workflow(self._context, definition, saved.data if saved else self.head.input)
            self._main = Task(turn, main)
        elif saved is None or letter is None:
            self._main = Task(turn, programs.start_entity(self._context, definition, self.head.input))
        else:
            self._main = Task(turn, programs.handle_message(self._context, definition, saved.data, letter))
        turn.ready.append(self._main)
        self._drive(turn)

    def _live(self, entry: Outcome, now: int, *beside: Entry) -> None:
        assert self._turn is not None
        self._turn.now = now
        self.books.add(entry)
        if self.books.interrupted:
            self._deadline = None
        for other in beside:
            self.books.add(other)
        self._apply(entry)

    def _apply(self, entry: Outcome) -> None:
        turn = self._turn
        assert turn is not None
        match entry:
            case Done() | Failed():
                try:
                    turn.apply(entry)
                except Mismatch as mismatch:
                    self.park(str(mismatch))
                    return
            case Received() if self._is_entity:
                self._run_main(turn.now, entry.letter)
                return
            case Received():
                turn.receive_signal(entry.letter)
            case Interrupted() if self._main is None:
                self._stop(entry.failure, turn.now)
                return
            case Interrupted() if not turn.shielded:
                turn.interrupt(Cancelled(entry.failure.message, entry.failure.code))
            case Retried():
                self._context._tickets.rejoin(entry.count)
        self._drive(turn)

    def _drive(self, turn: Turn) -> None:
        turn.drive()
        main = self._main
        if main is None or self._replaying:
            return
        if main.done:
            self._conclude(turn, main)
        elif (tickets := self._context._tickets).gates and not self.books.interrupted and (refused := tickets.refusal):
            self.close()
            self.books.end(programs.ending(refused, turn.actions, turn.now))

    # Ending

    def _conclude(self, turn: Turn, main: Task) -> None:
        now, books, error = turn.now, self.books, main.error
        if isinstance(error, Mismatch):
            self.park(str(error))
            return
        self.close()
        if isinstance(error, Continue):
            self._save(error.input, now, turn.unread_signals())
        elif error is not None:
            self.error = error
            books.end(programs.ending(error, turn.actions, now))
        elif isinstance(main.value, programs.Handled):
            self._save(main.value.state, now, (), main.value.result)
        else:
            books.end(Ended(Status.COMPLETED, now, Raw(main.value)))

    def _save(self, data: bytes, now: int, signals: tuple[Letter, ...], result: bytes | None = None) -> None:
        old = self.books
        old.settle()
        version = self._catalog.newest[self.head.workflow].version
        self.books = Books(self.head, self.pending)
        self.books.phase = old.phase
        self.books.add(Saved(old.generation + 1, version, self.head.retries, Raw(data), now, self._is_entity, signals))
        if result is not None:
            self.books.end(Ended(Status.COMPLETED, now, Raw(result)))
        elif old.interrupted is not None:
            self._stop(old.interrupted, now)
        else:
            self._open_turn(now)

    def _stop(self, why: Failure, now: int, force: bool = False) -> None:
        """End with no more workflow code."""
        self.close()
        self.parked = None
        self.books.end(programs.stopped(why, now), force=force)

    def _fail_at_cap(self, now: int) -> None:
        why = cap_failure(self.max_attempts)
        self.close()
        no_retry = programs.CLEANED_UP if self.books.capped else None
        self.books.add(Bury(why))
        self.books.end(Ended(Status.FAILED, now, failure=why, no_retry=no_retry))


def _deadline_of(head: Head, definition: WorkflowDefinition) -> int | None:
    if head.deadline is None and definition.deadline_ms is not None:
        return (head.not_before or head.created) + definition.deadline_ms
    return head.deadline
