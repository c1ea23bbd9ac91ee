"""Turning what happens to a run into outcomes for its code: steps' results, mail and the passing of time."""

import zlib
from collections.abc import Iterable, Sequence

from msgspec import Raw

from headrace.engine.replay.generation import Generation, Undecodable, too_large_for_now
from headrace.engine.replay.interface import StepError
from headrace.engine.replay.interpreter import Interpreter
from headrace.engine.replay.mail import outcome_of
from headrace.engine.replay.mailbox import Mailbox, ReadAside, ReadInbox
from headrace.engine.replay.recorded import CancelledChildEnd, ChildCall, StepCall, Timer
from headrace.model.features import Feature
from headrace.model.hooks import hook_name
from headrace.model.journal import AttemptFailed, Consume, Done, Entry, Failed, Outcome, Received
from headrace.model.letters import Letter
from headrace.model.payloads import MAX_BYTES, types_of
from headrace.model.runs import failure, without_traceback
from headrace.sdk.app import WorkflowDefinition

# Every replay reads all of a step's attempts, and some steps are retried for weeks.
_TRACED_ATTEMPTS = 100


class LiveInterpreter(Interpreter):
    """Its methods do nothing more once there is a verdict."""

    def __init__(self, definition: WorkflowDefinition, generation: Generation, mailbox: Mailbox) -> None:
        super().__init__(definition, generation)
        self._mailbox = mailbox
        mailbox.of_entity = self.is_entity

    def record(self, entry: Outcome, now: int, *beside: Entry) -> None:
        """Journal an outcome, with any entries that must be stored with it, and apply it."""
        self.generation.now = now
        self.apply(entry, (entry, *beside))

    def catch_up(self, now: int) -> None:
        """Go on from the end of a replay."""
        generation = self.generation
        self.drive()
        for child in list(generation.children.values()) if generation.children else ():
            # Its child reported while the run was closing, before a retry.
            reported = isinstance(child, CancelledChildEnd) and child.child_key not in generation.summary.cancelled
            if reported and self.verdict is None:
                self.record(Done(child.key, now), now)

    # Steps

    def step_ended(self, call: StepCall, outcome: bytes | StepError, started: int, now: int) -> None:
        if (
            isinstance(outcome, bytes)
            and len(outcome) > MAX_BYTES
            and Feature.LARGE_VALUES not in self.generation.features
        ):
            refusal = too_large_for_now(outcome, f"the result of step {call.step.name}")
            outcome = StepError(failure(refusal.code, refusal.message), fatal=True)
        if isinstance(outcome, bytes):
            try:
                self.generation.now = now
                done = Done(call.key, now, Raw(outcome), started, call.attempt, call.notes(types_of(outcome)))
                return self.apply(done, (done,))
            except Undecodable as error:
                outcome = StepError(error.failure, fatal=True)
        retry = call.step.retry
        if outcome.fatal or call.attempt >= retry.max_attempts:
            return self.record(Failed(call.key, now, outcome.failure, started, call.attempt, notes=call.notes()), now)
        seconds = outcome.retry_after_seconds
        if seconds is None:
            chance = zlib.crc32(f"{call.idempotency_key}{call.attempt}".encode()) / 2**32
            seconds = retry.seconds_after(call.attempt, chance)
        next_at = now + round(seconds * 1000)
        why = outcome.failure if call.attempt <= _TRACED_ATTEMPTS else without_traceback(outcome.failure)
        self.generation.summary.add(AttemptFailed(call.key, now, why, started, call.attempt, next_at, call.notes()))
        call.retry(call.attempt + 1, next_at)

    # Mail

    @property
    def has_work(self) -> bool:
        """Whether the code is yet to be started, or can be given a message that has been read."""
        mailbox = self._mailbox
        if self.is_entity and self.main is None:
            return bool(mailbox.unread)
        return self.main is None or (bool(mailbox.unread) and mailbox.next_signal(self.generation.signals) is not None)

    def awaited_signals(self) -> Iterable[str]:
        if self.is_entity:
            return self._definition.shape.signal_names
        waits = self.generation.signals.waits
        return [name for name in waits if hook_name(name) is None] if self.generation.hooks else waits

    def start_next(self, now: int) -> None:
        """Start a workflow's continuation, or give an entity its next message."""
        if not self.is_entity:
            self.generation.now = now
            self.start()
            return
        letter = self._mailbox.unread.pop(0)
        if letter.request is not None:
            return self.take(letter, now)
        self._mailbox.seen.add(letter.dedupe_id)
        # An update leaves the inbox with its answer, and not before.
        self.record(Received(letter, now), now, *([Consume(letter.dedupe_id)] * (letter.kind == "signal")))

    def take(self, letter: Letter, now: int) -> None:
        self._mailbox.seen.add(letter.dedupe_id)
        if (outcome := outcome_of(letter, self.tickets, now)) is None:
            self.generation.summary.add(Consume(letter.dedupe_id))
        else:
            self.record(outcome, now, Consume(letter.dedupe_id))

    def take_handed(self, letter: Letter, now: int) -> None:
        """Take a letter that is in no inbox, if it is a success that the code waits for.

        Nothing will keep out a stored copy of it. That of a success is ignored, but a failure's could outlive a retry.
        """
        if letter.kind == "lock":
            awaited = letter.name in self.tickets.sections
        else:
            # The end of a cancelled child is known by its letter's Consume.
            awaited = isinstance(self.generation.children.get(letter.name), ChildCall)
        if awaited and letter.failure is None and type(outcome := outcome_of(letter, self.tickets, now)) is Done:
            self.record(outcome, now)

    def take_signals(self, now: int) -> None:
        """Take those of the unread signals that the code awaits or has room for."""
        mailbox = self._mailbox
        while mailbox.unread and self.verdict is None and self.main is not None:
            if (position := mailbox.next_signal(self.generation.signals)) is None:
                return
            self.take(mailbox.unread.pop(position), now)

    def take_aside(self, letters: Sequence[Letter], now: int) -> None:
        """Take signals that were set aside. Once one of a name is left, so are those after it, to keep their order."""
        signals = self.generation.signals
        passed_over: set[str] = set()
        for letter in letters:
            if self.verdict is not None or self.main is None:
                return
            if letter.name in passed_over or not (signals.has_room or letter.name in signals.waits):
                passed_over.add(letter.name)
            elif letter.dedupe_id not in self._mailbox.seen:
                self.take(letter, now)

    # Timers

    def next_timer(self) -> tuple[int, int] | None:
        """The next timer's time, and the clock when it was set. None too while an awaited signal may lie unread."""
        if (wake := self.generation.next_wake()) is None:
            return None
        at, set_at, call = wake
        request = self._mailbox.wanted(self.generation.signals.waits)
        looks_past = isinstance(request, ReadAside) or (isinstance(request, ReadInbox) and bool(request.set_aside))
        if looks_past or (request is not None and isinstance(call, Timer) and call.limits_a_wait):
            return None
        return at, set_at

    def fire_timers(self, now: int) -> None:
        """Fire those that are due. One set meanwhile waits for the next tick, or zero sleeps could hold the worker."""
        generation = self.generation
        clock = generation.clock
        while self.verdict is None and (wake := self.next_timer()) and wake[0] <= now and wake[1] <= clock:
            call = generation.pop_wake()
            if isinstance(call, StepCall):
                call.start()
            else:
                self.record(Done(call.key, now), now)
                self.take_signals(now)
