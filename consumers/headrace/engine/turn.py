"""One generation of a run in memory: its open calls, and how each recorded outcome reaches them."""

import hashlib
import heapq
import sys
from collections import deque
from itertools import islice
from typing import Any

from headrace.engine.books import Books
from headrace.engine.calls import Call, Driver
from headrace.model.errors import BadInput, Cancelled, Code, RunFailed, StepFailed
from headrace.model.journal import Done, Fact, Failed
from headrace.model.letters import Letter, Reply
from headrace.model.runs import MAX_CALLS, failure
from headrace.sdk.codec import Codec
from headrace.sdk.steps import StepDefinition

UNTYPED = Codec(Any, "the value")


class Mismatch(Exception):
    """The code at hand does not fit the journal, or is missing. The message says how."""


class Recorded(Call):
    """A call whose outcome goes into the journal."""

    __slots__ = ("codec", "key", "turn")

    def __init__(self, turn: "Turn", key: str, codec: Codec = UNTYPED) -> None:
        super().__init__(turn)
        self.turn = turn
        self.key = key
        self.codec = codec
        turn.open[key] = self

    def describe(self) -> str:
        return self.key.rpartition("#")[0].removeprefix("@")

    def exception(self, entry: Failed) -> BaseException:
        return RunFailed(entry.failure.code, entry.failure.message)

    def cancel(self, reason: Cancelled) -> None:
        self.withdraw()
        self.end(error=reason)

    def withdraw(self) -> None:
        self.turn.open.pop(self.key, None)


class StepCall(Recorded):
    __slots__ = ("arguments", "attempt", "not_before", "step")

    def __init__(self, turn: "Turn", step: StepDefinition, arguments: list[Any]) -> None:
        super().__init__(turn, turn.next_key(step.name), step.result)
        self.step = step
        self.arguments = arguments
        self.attempt = 1
        self.not_before = 0
        turn.unobserved[self] = None
        if turn.books.attempts and (earlier := turn.books.attempts.get(self.key)):
            self.retry(earlier.attempt + 1, earlier.next_at)
        else:
            turn.startable.append(self)

    @property
    def idempotency_key(self) -> str:
        return self.turn.unique(self.key)

    def retry(self, attempt: int, not_before: int) -> None:
        self.attempt, self.not_before = attempt, not_before
        self.turn.wake(not_before, self)

    def describe(self) -> str:
        return f"attempt {self.attempt} of step {self.step.name}"

    def exception(self, entry: Failed) -> BaseException:
        return StepFailed(entry.failure.code, entry.failure.message, entry.failure.type)

    def withdraw(self) -> None:
        super().withdraw()
        self.turn.abandoned.append(self)


class Timer(Recorded):
    __slots__ = ()

    def __init__(self, turn: "Turn", delay_ms: int) -> None:
        super().__init__(turn, turn.next_key("@timer"))
        turn.wake(turn.fact(self.key, turn.now + delay_ms), self)


class ChildCall(Recorded):
    __slots__ = ("guarded", "run_id")

    def __init__(self, turn: "Turn", key: str, run_id: str, codec: Codec, guarded: bool) -> None:
        """A `guarded` child works under a lock of this run's."""
        super().__init__(turn, key, codec)
        self.guarded = guarded
        self.run_id = run_id
        turn.children[run_id] = self
        turn.unobserved[self] = None

    def describe(self) -> str:
        return f"{super().describe()} ({self.run_id})"

    def withdraw(self) -> None:
        super().withdraw()
        self.turn.children.pop(self.run_id, None)
        self.turn.books.cancel_child(self.key)
        if self.guarded:
            self.turn.children[self.run_id] = Farewell(self.turn, self.key, self.run_id)


class Farewell(Recorded):
    """The end of a cancelled child. The lock that it worked under is kept until then."""

    __slots__ = ("run_id",)

    def __init__(self, turn: "Turn", child_key: str, run_id: str) -> None:
        super().__init__(turn, f"{child_key}.end")
        self.run_id = run_id

    def describe(self) -> str:
        return f"the end of cancelled child {self.run_id}"

    def cancel(self, reason: Cancelled) -> None:
        pass


class SignalWait(Call):
    __slots__ = ("codec", "name", "taken", "timer", "turn")

    def __init__(self, turn: "Turn", name: str, codec: Codec, timeout_ms: int | None) -> None:
        super().__init__(turn)
        self.turn, self.name, self.codec = turn, name, codec
        self.taken: tuple[int, Letter] | None = None
        self.timer: Timer | None = None
        turn.waits.setdefault(name, deque()).append(self)
        turn.match_signals(name)
        if timeout_ms is not None and not self.done:
            self.timer = Timer(turn, timeout_ms)
            self.timer.listen(self._lapsed)

    def take(self, arrived_at: int, letter: Letter, value: Any) -> None:
        self.taken = (arrived_at, letter)
        self.end(value)
        self.ended_at = arrived_at

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        if self.done:
            return
        self.turn.waits[self.name].remove(self)
        super().end(value, error)
        if self.timer is not None:
            self.timer.lose(Cancelled())

    def lose(self, reason: Cancelled) -> None:
        super().lose(reason)
        if self.taken is not None:
            self.turn.signals[self.name].appendleft(self.taken)
            self.taken = None

    def _lapsed(self, timer: Call) -> None:
        self.end(error=timer.error or TimeoutError(f"no signal named {self.name} came in time"))


class Turn(Driver):
    def __init__(self, books: Books, now: int, abandoned: list[StepCall]) -> None:
        super().__init__()
        self.books = books
        self.now = now
        # Steps whose results are no longer wanted; shared by all generations.
        self.abandoned = abandoned
        self.open: dict[str, Recorded] = {}
        self.startable: list[StepCall] = []
        self.children: dict[str, Recorded] = {}
        self.signals: dict[str, deque[tuple[int, Letter]]] = {}
        self.waits: dict[str, deque[SignalWait]] = {}
        # Compensation is not cut short by a cancel.
        self.shielded = False
        self._occurrences: dict[str, int] = {}
        self._calls = 0
        self.wakes: list[tuple[int, int, Recorded]] = []

    def next_key(self, name: str, *, acts: bool = True) -> str:
        if self.closed:
            raise GeneratorExit
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise BadInput(
                Code.LIMIT_EXCEEDED, f"a run may record {MAX_CALLS:,} calls; use ctx.continue_as_new or children"
            )
        if acts:
            self.actions += 1
            if (handling := sys.exception()) is not None:
                vars(handling)["headrace_cleaned"] = True
        count = self._occurrences[name] = self._occurrences.get(name, 0) + 1
        return f"{name}#{count}"

    def made(self, key: str) -> bool:
        name, _, count = key.rpartition("#")
        return self._occurrences.get(name, 0) >= int(count)

    def unique(self, name: str) -> str:
        """The same on every replay, and different in any other run or generation."""
        books = self.books
        seed = f"{books.head.key}/{books.head.order}/{books.generation}/{name}"
        return hashlib.blake2b(seed.encode(), digest_size=16).hexdigest()

    def fact(self, key: str, value: int) -> int:
        if key not in self.books.facts:
            self.books.add(Fact(key, value, self.now))
        return self.books.facts[key]

    def wake(self, at: int, call: Recorded) -> None:
        self.clock += 1
        heapq.heappush(self.wakes, (at, self.clock, call))

    def next_wake(self) -> int | None:
        while self.wakes and self.wakes[0][2].done:
            heapq.heappop(self.wakes)
        return self.wakes[0][0] if self.wakes else None

    def pop_wake(self) -> Recorded:
        return heapq.heappop(self.wakes)[2]

    def apply(self, entry: Done | Failed) -> None:
        call = self.open.pop(entry.call, None)
        if call is None:
            made = ", ".join(islice(self.open, 3)) or "no call"
            raise Mismatch(f"the replay does not fit: the journal has {entry.call} next, but the code waits for {made}")
        if isinstance(call, ChildCall | Farewell):
            self.children.pop(call.run_id, None)
        if isinstance(entry, Failed):
            error = call.exception(entry)
            vars(error)["headrace_entry"] = entry
            call.end(error=error)
            return
        try:
            value = call.codec.decode(entry.result)
        except BadInput as invalid:
            raise Mismatch(f"the replay does not fit: {invalid.message}") from None
        call.end(value)

    def receive_signal(self, letter: Letter) -> None:
        self.clock += 1
        self.signals.setdefault(letter.name, deque()).append((self.clock, letter))
        self.match_signals(letter.name)

    def match_signals(self, name: str) -> None:
        signals, waits = self.signals.get(name), self.waits.get(name)
        while signals and waits:
            arrived_at, letter = signals.popleft()
            try:
                value = waits[0].codec.decode(letter.payload)
            except BadInput as error:
                # The fact keeps a replay from burying it again.
                if (key := f"@invalid {letter.id}") not in self.books.facts:
                    self.fact(key, 0)
                    self.books.answer(letter, Reply(failure=failure(error.code, error.message)))
            else:
                waits[0].take(arrived_at, letter, value)

    def unread_signals(self) -> tuple[Letter, ...]:
        unread = [signal for signals in self.signals.values() for signal in signals]
        return tuple(letter for _, letter in sorted(unread, key=lambda signal: signal[0]))

    def interrupt(self, reason: Cancelled) -> None:
        """Cancel every open call, so that each task meets `reason` where it waits."""
        for call in [*(wait for waits in self.waits.values() for wait in waits), *self.open.values()]:
            if not call.done:
                call.cancel(reason)
        self.unobserved.clear()

    def waiting_for(self) -> str:
        things = [f"signal {name}" for name, waits in self.waits.items() if waits][:3]
        things += [call.describe() for call in islice(self.open.values(), 3)]
        more = len(self.open) - 3
        return ", ".join(dict.fromkeys(things)) + (f" and {more} more" if more > 0 else "")
