"""The calls whose outcomes go into the journal: steps, timers and children."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from headrace.engine.replay.calls import Call
from headrace.model.call_keys import CallKey, CallKind
from headrace.model.errors import Cancelled, RunFailed, StepFailed
from headrace.model.journal import Failed, Notes, StartChild
from headrace.model.runs import Failure
from headrace.sdk.codec import UNHINTED, Codec
from headrace.sdk.steps import StepDefinition

if TYPE_CHECKING:
    from headrace.engine.replay.generation import Generation

UNTYPED = Codec(UNHINTED, "the result of an entity, or of a child that was called by name")


class Recorded(Call):
    __slots__ = ("codec", "generation", "key")

    def __init__(self, generation: "Generation", key: CallKey, codec: Codec = UNTYPED) -> None:
        Call.__init__(self, generation)
        self.generation = generation
        self.key = key
        self.codec = codec
        generation.open[key] = self

    def describe(self) -> str:
        return f"{self.key.kind} {self.key.name}".rstrip()

    def exception(self, entry: Failed) -> BaseException:
        return RunFailed(entry.failure.code, entry.failure.message)

    def cancel(self, reason: Cancelled) -> None:
        self.withdraw()
        self.end(error=reason)

    def withdraw(self) -> None:
        self.generation.open.pop(self.key, None)


class Work(Recorded):
    """A step or a child: something that acts on the world for a while."""

    __slots__ = ()

    def start(self) -> None:
        raise NotImplementedError


class StepCall(Work):
    __slots__ = ("arguments", "attempt", "keywords", "limit_key", "not_before", "step")
    # Set when a step that has a limit is handed out: a hash of its key, or why it has none.
    limit_key: str | Failure

    def __init__(
        self, generation: "Generation", step: StepDefinition, arguments: list[Any], keywords: dict[str, Any]
    ) -> None:
        Recorded.__init__(self, generation, generation.next_key(step.name), step.result)
        self.step = step
        self.arguments = arguments
        self.keywords = keywords
        self.attempt = 1
        self.not_before = 0
        if generation.summary.attempts and (earlier := generation.summary.attempts.get(self.key)):
            generation.unobserved[self] = None
            self.retry(earlier.attempt + 1, earlier.next_at)
        else:
            generation.begin(self)

    @property
    def idempotency_key(self) -> str:
        return self.generation.unique(self.key)

    @property
    def execution(self) -> int:
        summary = self.generation.summary
        return self.attempt + summary.unfinished.get(self.key, 0) + summary.voided.get(self.key, 0)

    @property
    def is_wanted(self) -> bool:
        return not (self.done or self.generation.closed)

    def notes(self, types: str = "") -> Notes | None:
        step = self.step
        if not (types or step.label or step.namesakes):
            return None
        return Notes(types, step.label, step.origin if step.namesakes else "")

    def start(self) -> None:
        self.generation.startable.append(self)

    def retry(self, attempt: int, not_before: int) -> None:
        self.attempt, self.not_before = attempt, not_before
        self.generation.wake(not_before, self)

    def describe(self) -> str:
        return f"attempt {self.attempt} of step {self.step.name}"

    def exception(self, entry: Failed) -> BaseException:
        return StepFailed(entry.failure.code, entry.failure.message, entry.failure.type)

    def withdraw(self) -> None:
        super().withdraw()
        self.generation.abandoned.append(self)


class Compensation(StepCall):
    """Its entries say where it was registered, which tells a fork what has been undone."""

    __slots__ = ("_registered_after",)

    def __init__(
        self,
        generation: "Generation",
        step: StepDefinition,
        arguments: list[Any],
        keywords: dict[str, Any],
        registered_after: str,
    ) -> None:
        self._registered_after = registered_after
        super().__init__(generation, step, arguments, keywords)

    def notes(self, types: str = "") -> Notes:
        return replace(super().notes(types) or Notes(), registered_after=self._registered_after)


class Timer(Recorded):
    __slots__ = ("limits_a_wait",)

    def __init__(self, generation: "Generation", delay_ms: int, *, limits_a_wait: bool = False) -> None:
        super().__init__(generation, generation.next_key(CallKind.TIMER.named()))
        self.limits_a_wait = limits_a_wait
        generation.wake(generation.fact(self.key, generation.now + delay_ms), self)


class ChildCall(Work):
    __slots__ = ("_entry", "guarded", "run_id")

    def __init__(self, generation: "Generation", entry: StartChild, codec: Codec, guarded: bool) -> None:
        super().__init__(generation, entry.call, codec)
        # It works inside a lock section of this run's.
        self.guarded = guarded
        self.run_id = entry.run_id
        self._entry: StartChild | None = entry
        generation.children[self.run_id] = self
        if self.key in generation.summary.recorded:
            generation.unobserved[self] = self._entry = None
        else:
            generation.begin(self)

    def start(self) -> None:
        if self._entry is not None:
            # One that was held back is created now, and not when the code asked for it.
            self._entry.at = max(self._entry.at, self.generation.now)
            self.generation.summary.add(self._entry)
            self._entry = None

    def describe(self) -> str:
        return f"{super().describe()} ({self.run_id})"

    def withdraw(self) -> None:
        super().withdraw()
        generation = self.generation
        generation.children.pop(self.run_id, None)
        if self._entry is None:
            generation.summary.cancel_child(self.key)
            generation.clean_ups.child_cancelled(self)
            if self.guarded:
                generation.children[self.run_id] = CancelledChildEnd(generation, self.key, self.run_id)


class CancelledChildEnd(Recorded):
    """The end of a cancelled child, which its lock section awaits."""

    __slots__ = ("child_key", "run_id")

    def __init__(self, generation: "Generation", child_key: CallKey, run_id: str) -> None:
        super().__init__(generation, child_key.follow_up("end"))
        self.child_key = child_key
        self.run_id = run_id

    def describe(self) -> str:
        return f"the end of cancelled child {self.run_id}"

    def cancel(self, reason: Cancelled) -> None:
        pass
