"""One run's steps that have a limit, from when they are ready until they have a permit."""

import asyncio
from functools import partial
from typing import Protocol

from headrace.engine.replay.recorded import StepCall
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.limits.local import Permit
from headrace.model.runs import Failure, Head, Unclaim
from headrace.model.step_limits import digest

# A head's `waiting_for` has this if its run was let go with tickets.
_ITS_TURN = "its turn in the limit "


class Run(Protocol):
    env: Environment
    head: Head
    unclaiming: bool

    def advance(self) -> None: ...

    def step_permitted(self, call: StepCall) -> None: ...

    def step_refused(self, call: StepCall, why: Failure) -> None: ...


def ticket_id(head: Head, call: StepCall) -> str:
    return f"{head.key}/{digest(f'{call.idempotency_key}/{call.attempt}')}"


def had_tickets(head: Head) -> bool:
    """For a head that has just been claimed."""
    return _ITS_TURN in (head.waiting_for or "")


class StepWait:
    """The `Waiter` of one attempt."""

    def __init__(self, waits: "LimitWaits", run: Run, call: StepCall, division: str) -> None:
        self._waits = waits
        self._run = run
        self.call = call
        self.division = division
        self.head = run.head
        self.ticket_id = ticket_id(run.head, call)
        self.order = run.env.limiter.order()
        self.may_have_ticket = run.head.epoch > 1
        self.is_rung = self.is_queued = self.is_asleep = False
        # When a sleeping one must ask again unbidden, and why it has to.
        self.until: int | None = None
        self.why = ""
        self.permit: Permit | None = None
        self.timer: asyncio.TimerHandle | None = None

    def grant(self, permit: Permit, at: int) -> None:
        self.permit, self.may_have_ticket = permit, False
        self._start_at(at)

    def _start_at(self, at: int) -> None:
        env = self._run.env
        if at > (now := env.now()):
            self.timer = env.tasks.later((at - now) / 1000, partial(self._start_at, at))
        else:
            self._waits.permitted(self)

    def note_queued(self) -> None:
        if not self.is_queued:
            self.is_queued = True
            self._run.advance()

    def sleep(self, until: int | None = None, why: str = "") -> None:
        self.is_asleep, self.until, self.why = True, until, why
        env = self._run.env
        env.limiter.sleepers[self.ticket_id] = self
        if until is not None:
            self.timer = env.tasks.later((until - env.now()) / 1000, self.ask_again)
        self._run.advance()

    def wake(self) -> bool:
        if not self._run.unclaiming:
            self.ask_again()
        return not self._run.unclaiming

    def refuse(self, why: Failure) -> None:
        self._waits.refused(self, why)

    def ask_again(self) -> None:
        self.is_rung = True
        if self.is_asleep:
            if self.timer is not None:
                self.timer.cancel()
            self.is_asleep, self.until, self.why = False, None, ""
            self._waits.ask(self)


class LimitWaits:
    __slots__ = ("_run", "permits", "waits")

    def __init__(self, run: Run) -> None:
        self._run = run
        self.waits: dict[StepCall, StepWait] = {}
        # Those of steps that are ready to start.
        self.permits: dict[StepCall, Permit] = {}

    def admit(self, call: StepCall) -> bool:
        """Whether the step has a permit. If not, the run is told when it has one or is refused."""
        if call in self.permits:
            return True
        run, limit, key = self._run, call.step.limit, call.limit_key
        env = run.env
        assert limit is not None
        if isinstance(key, Failure):
            wait = self.waits[call] = StepWait(self, run, call, "")
            wait.timer = env.tasks.later(0, partial(wait.refuse, key))
            return False
        division = env.limiter.division(limit, run.head.workspace, key)
        # A run that was woken may have a ticket to give up, and in quarantine a start is journaled first.
        may_skip = not (env.quarantined or had_tickets(run.head))
        if may_skip and (permit := division.take_spare(env.now(), run.head.owner)) is not None:
            self.permits[call] = permit
            return True
        wait = self.waits[call] = StepWait(self, run, call, division.id)
        env.limiter.ask(division, wait)
        return False

    def ask(self, wait: StepWait) -> None:
        limiter, call = self._run.env.limiter, wait.call
        assert call.step.limit is not None and isinstance(call.limit_key, str)
        limiter.ask(limiter.division(call.step.limit, wait.head.workspace, call.limit_key), wait)

    def permitted(self, wait: StepWait) -> None:
        assert wait.permit is not None
        del self.waits[wait.call]
        self.permits[wait.call] = wait.permit
        self._run.step_permitted(wait.call)

    def refused(self, wait: StepWait, why: Failure) -> None:
        del self.waits[wait.call]
        self._run.step_refused(wait.call, why)

    def ask_again(self) -> None:
        """The run has had mail, which is how it is told that a turn is near."""
        for wait in self.waits.values():
            wait.ask_again()

    def withdraw(self, call: StepCall, *, for_good: bool) -> None:
        env = self._run.env
        permit = self.permits.pop(call, None)
        if (wait := self.waits.pop(call, None)) is not None:
            permit = wait.permit
            if wait.timer is not None:
                wait.timer.cancel()
            if wait.division:
                env.limiter.withdraw(wait.division, wait, for_good=for_good)
        if permit is not None:
            permit.end(env.now())

    def withdraw_awake(self) -> list[StepCall]:
        """For a run that is being let go with work to do. Returns the steps that were waiting."""
        awake = [call for call, wait in self.waits.items() if not wait.is_asleep]
        for call in (*awake, *self.permits):
            self.withdraw(call, for_good=False)
        return awake

    def withdraw_all(self) -> None:
        for call in (*self.waits, *self.permits):
            self.withdraw(call, for_good=False)

    @property
    def has_awake(self) -> bool:
        return not all(wait.is_asleep for wait in self.waits.values())

    @property
    def are_all_queued(self) -> bool:
        return all(wait.is_queued or wait.is_asleep for wait in self.waits.values())

    def noted_in(self, unclaim: Unclaim, *, has_progressed: bool) -> Unclaim:
        """The unclaim of a run that waits, with what its sleeping steps need."""
        if not self.waits:
            return unclaim
        times = (at for at in (unclaim.due, *(wait.until for wait in self.waits.values())) if at is not None)
        unclaim = unclaim._replace(due=min(times, default=None), waiting_for=self.waiting_for())
        # A step that kills its worker must not have its run's deliveries forgiven by queueing again.
        is_on_trial = self._run.head.attempt > 1 and not has_progressed
        return unclaim._replace(attempt=None, lane=None) if is_on_trial else unclaim

    def waiting_for(self) -> str | None:
        if (wait := next(iter(self.waits.values()), None)) is None or wait.call.step.limit is None:
            return None
        more = f" and {len(self.waits) - 1} more" if len(self.waits) > 1 else ""
        return wait.why or f"{_ITS_TURN}{wait.call.step.limit.name}, for step {wait.call.step.name}{more}"
