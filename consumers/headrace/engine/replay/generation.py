"""One generation of a run in memory: its open calls, and how each recorded outcome reaches them."""

import hashlib
import heapq
import sys
from collections.abc import Container, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from random import Random

from headrace.engine.failures import Runaway
from headrace.engine.replay.calls import REPEATS_ALLOWED, Arrived, Driver
from headrace.engine.replay.clean_ups import CleanUps
from headrace.engine.replay.hooks import RunHook, leave_to_origin
from headrace.engine.replay.recorded import CancelledChildEnd, ChildCall, Recorded, StepCall, Work
from headrace.engine.replay.signals import Signals
from headrace.engine.replay.summary import EMPTY, JournalSummary
from headrace.model.call_keys import CallKey, CallKind
from headrace.model.errors import BadInput, Cancelled, Code, Fatal
from headrace.model.features import Feature
from headrace.model.hooks import describe_signal
from headrace.model.journal import Done, Entry, Fact, Failed, Notes
from headrace.model.runs import MAX_CALLS, failure, identity_of
from headrace.sdk.steps import running_step

# Runs of one workflow make the same calls, so they can share their keys.
_key_of = lru_cache(maxsize=4096)(CallKey.of)
_IN_A_STEP = "ctx works only in its workflow, not inside a step; return a value, and call ctx from there"
running_workflow: ContextVar["Generation | None"] = ContextVar("headrace_workflow", default=None)


class Mismatch(Exception):
    """The code at hand does not fit the journal, or is missing. The message says how."""


class Undecodable(Mismatch):
    """A result does not fit the type that the code expects."""

    def __init__(self, error: BadInput) -> None:
        super().__init__(f"the replay does not fit: {error.message}")
        self.failure = failure(error.code, error.message)


def too_large_for_now(data: bytes, what: str) -> BadInput:
    why = f"{what} is {len(data):,} bytes; the size limit is 900 KB until every worker has been upgraded"
    return BadInput(Code.LIMIT_EXCEEDED, why)


class Generation(Driver):
    # Python keeps up to 30 attributes compact by itself, and this has more.
    __slots__ = (
        "_chance",
        "_occurrences",
        "_others_were_open",
        "_patches",
        "_strays",
        "abandoned",
        "calls",
        "children",
        "clean_ups",
        "features",
        "hooks",
        "hooks_to_close",
        "last_ended",
        "muted",
        "now",
        "open",
        "origins",
        "public_url",
        "recorded_further",
        "replaying",
        "shielded",
        "signals",
        "startable",
        "state",
        "summary",
        "wakes",
    )

    def __init__(
        self,
        summary: JournalSummary,
        now: int,
        abandoned: list[StepCall],
        features: Container[str],
        public_url: str | None = None,
    ) -> None:
        super().__init__()
        self.summary = summary
        self.now = now
        # Steps whose results are no longer wanted; shared by all generations.
        self.abandoned = abandoned
        self.open: dict[CallKey, Recorded] = {}
        self.startable: list[StepCall] = []
        self.children: dict[str, ChildCall | CancelledChildEnd] = {}
        self.signals = Signals(self)
        # By the names of their signals.
        self.hooks: dict[str, RunHook] = EMPTY
        self.hooks_to_close: list[RunHook] = EMPTY
        self.public_url = public_url
        self.clean_ups = CleanUps(summary)
        # Compensation is not cut short by a cancel.
        self.shielded = False
        # In a replay: whether the journal says what the code did after this point.
        self.recorded_further = False
        # The code is doing what it has done before, under an earlier owner; or all of it is only a trial.
        self.replaying = self.muted = False
        self.calls = 0
        self.wakes: list[tuple[int, int, Recorded]] = []
        # The latest call to end or, if others were open beside it, the first of them all to end.
        self.last_ended = ""
        self._others_were_open = False
        # What the code has given to ctx.set_state since that was last journaled.
        self.state: bytes | None = None
        # In a fork's replay: the runs whose recorded calls it has yet to get past, the present one first.
        self.origins = summary.origins
        self._chance: Random | None = None
        self.features = features
        self._strays: Sequence[Work] = ()
        self._occurrences: dict[str, int] = {}
        self._patches: dict[str, bool] | None = None

    @property
    def repeats_itself(self) -> bool:
        return self.replaying or self.muted or self.closed

    def next_key(self, series: str, *, acts: bool = True) -> CallKey:
        """Count a call and give it its key. One that `acts` may change something outside the run."""
        if running_step.get() is not None:
            raise Fatal(_IN_A_STEP)
        self.calls += 1
        if self.closed or self.calls > MAX_CALLS:
            self._refuse()
        if acts:
            self.actions += 1
            if (handling := sys.exception()) is not None:
                self.handling.clean_up_after(handling)
        return self._count(series)

    def may_note(self) -> bool:
        """Whether the code may set tags or state now. Those are not calls, so adding them changes no replay."""
        if running_step.get() is not None:
            raise Fatal(_IN_A_STEP)
        return not self.closed

    def _count(self, series: str) -> CallKey:
        number = self._occurrences[series] = self._occurrences.get(series, 0) + 1
        return _key_of(series, number)

    def _refuse(self) -> None:
        """Raise in code that may make no more calls. If it keeps catching that, it gets a call that never ends."""
        if not self.closed:
            error = BadInput(
                Code.LIMIT_EXCEEDED, f"a run may record {MAX_CALLS:,} calls; use ctx.continue_as_new or children"
            )
            if self.calls <= MAX_CALLS + 100 * REPEATS_ALLOWED:
                raise error
            self.abort(Runaway.of(error))
        self.refusals += 1
        if self.refusals <= REPEATS_ALLOWED:
            raise GeneratorExit
        self.summary = JournalSummary(self.summary.head, [])

    def made(self, key: CallKey) -> bool:
        return self._occurrences.get(key.series, 0) >= key.number

    def begin(self, call: Work) -> None:
        """Start a step or child: at once, or if it is clean-up, when the work before it has ended."""
        self.unobserved[call] = None
        if (task := self.current) is not None and task.signals:
            task.act_on_signals(by_step=isinstance(call, StepCall))
        if (handling := sys.exception()) is None:
            call.start()
        else:
            failed = [*self.handling.clean_up_after(handling), *self._strays]
            self.clean_ups.hold(call, failed, self.shielded or isinstance(handling, Cancelled))

    def uses(self, feature: Feature) -> bool:
        """Whether to do here what a release without this feature would not. A replay does as the first time did."""
        key = self._count(f"@{feature}")
        if key not in self.summary.facts and (self.closed or self.recorded_further or feature not in self.features):
            return False
        return bool(self.fact(key, 1))

    def is_patched(self, name: str) -> bool:
        """The first answer stands for the generation, so that a run never has some of each code."""
        patches = self._patches = self._patches or {}
        if name not in patches:
            key = self.next_key(CallKind.PATCH.named(name), acts=False)
            patches[name] = (key in self.summary.facts or not self.replaying) and bool(self.fact(key, 1))
        return patches[name]

    def check_origin(self, key: CallKey, notes: Notes | None) -> None:
        """Raise if the journal has this call for another of the app's steps that has the same name."""
        if notes and notes.origin and isinstance(call := self.open.get(key), StepCall):
            origin = call.step.origin
            if notes.origin != origin and notes.origin in call.step.namesakes:
                raise Mismatch(
                    f"the replay does not fit: the journal has {notes.origin} as {key}, but the code calls {origin}"
                )

    def add_hook(self, signal: str, hook: RunHook) -> None:
        if self.hooks is EMPTY:
            self.hooks, self.hooks_to_close = {}, []
        self.hooks[signal] = hook

    def return_signals(self, signals: list[Arrived]) -> None:
        self.signals.give_back(signals)

    @property
    def chance(self) -> Random:
        """Until it is past the calls that it reuses, a fork draws what its origin drew."""
        if self._chance is None:
            self._chance = Random(self.unique("@random", *self.origins[:1]))
        return self._chance

    def leave_origin(self) -> None:
        self.origins, self._chance = self.origins[1:], None
        leave_to_origin(self)

    def unique(self, name: str, identity: str = "") -> str:
        """An id that is the same on every replay, and different in any other run or generation."""
        summary = self.summary
        seed = f"{identity or identity_of(summary.head)}/{summary.generation_number}/{name}"
        return hashlib.blake2b(seed.encode(), digest_size=16).hexdigest()

    def fact(self, key: CallKey, value: int) -> int:
        if key not in self.summary.facts:
            self.summary.add(Fact(key, value, self.now))
        return self.summary.facts[key]

    def wake(self, at: int, call: Recorded) -> None:
        self.clock += 1
        heapq.heappush(self.wakes, (at, self.clock, call))

    def next_wake(self) -> tuple[int, int, Recorded] | None:
        """The next timer or retry: its time, the clock when it was set, and its call."""
        while self.wakes and self.wakes[0][2].done:
            heapq.heappop(self.wakes)
        return self.wakes[0] if self.wakes else None

    def pop_wake(self) -> Recorded:
        return heapq.heappop(self.wakes)[2]

    def deliver(self, call: Recorded, entry: Done | Failed, new: Sequence[Entry]) -> None:
        """End an open call with its outcome. The `new` entries go first, ahead of any that its end causes."""
        value = error = None
        if (notes := entry.notes) is not None:
            self.check_origin(entry.call, notes)
        if type(entry) is Done:
            try:
                value = call.codec.decode(entry.result, notes.types if notes else "")
            except BadInput as invalid:
                raise Undecodable(invalid) from None
        elif type(entry) is Failed:
            error = call.exception(entry)
            self.handling.note_origin(error, entry)
        for each in new:
            self.summary.add(each)
        del self.open[entry.call]
        if not self._others_were_open:
            self.last_ended = entry.call
        self._others_were_open = bool(self.open)
        if self.children and isinstance(call, ChildCall | CancelledChildEnd):
            self.children.pop(call.run_id, None)
        call.end(value, error)

    def mismatch(self, key: CallKey) -> Mismatch:
        """The error for an outcome of a call that is not open."""
        made = ", ".join(islice(self.open, 3)) or "no call"
        return Mismatch(f"the replay does not fit: the journal has {key} next, but the code waits for {made}")

    def interrupt(self, reason: Cancelled) -> None:
        """Cancel every open call, so that each task meets `reason` where it waits."""
        for call in [*(wait for waits in self.signals.waits.values() for wait in waits), *self.open.values()]:
            if not call.done:
                call.cancel(reason)
        self.unobserved.clear()

    def wind_down_strays(self) -> None:
        """Make compensation wait for the work that is still open. The calls stay open, so that any journal replays."""
        self._strays = [call for call in self.open.values() if isinstance(call, Work)]
        for call in self._strays:
            self.summary.cancel_child(call.key)

    def has_work_within(self, scope: object) -> bool:
        """Whether a step, child or branch that was started within it has yet to end."""
        work = (call for call in self.open.values() if isinstance(call, Work))
        kinds = (self.tasks, work, self.clean_ups.cancelled_children())
        return any(scope in call.scopes for calls in kinds for call in calls)

    def waiting_for(self) -> str:
        if self.clean_ups.held and (work := self.clean_ups.waiting_for(self.open.values())):
            return work
        things = list(map(describe_signal, islice(self.signals.waits, 3)))
        things += [call.describe() for call in islice(self.open.values(), 3)]
        more = len(self.open) - 3
        return ", ".join(dict.fromkeys(things)) + (f" and {more} more" if more > 0 else "")
