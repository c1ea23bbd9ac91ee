"""An owned run's steps: those that may start, and those whose code is executing."""

import asyncio
from collections.abc import Container, Sequence
from itertools import islice
from typing import Protocol

import msgspec
from msgspec import Raw

from headrace.engine.replay.recorded import StepCall
from headrace.engine.rules.pace import Weights
from headrace.fleet.runs.attempts import Owner, StepAttempt
from headrace.fleet.runs.limits.waits import LimitWaits, Run
from headrace.model.runs import SlowStep

_SLOW_NOTED = 20


class _Run(Owner, Run, Protocol): ...


class RunSteps:
    __slots__ = ("_announced", "_one_gone", "attempts", "limits", "ready")

    def __init__(self) -> None:
        # They may start once the page in flight is stored.
        self.ready: list[StepCall] = []
        self.attempts: dict[StepCall, StepAttempt] = {}
        # None until a step that has a limit is ready.
        self.limits: LimitWaits | None = None
        self._announced: StepCall | None = None
        self._one_gone: asyncio.Event | None = None

    def announce_next(self) -> StepCall | None:
        """In quarantine, choose the one step that may execute next. None while the last is still at work.

        One that reads its own run's stream does not count, since it may be waiting for the next.
        """
        is_at_work = any(attempt.cancelled or not attempt.reads_own_run for attempt in self.attempts.values())
        if is_at_work or (self._announced is not None and self._announced.is_wanted):
            return None
        self._announced = next((call for call in self.ready if call.is_wanted and not self._lacks_permit(call)), None)
        return self._announced

    def _lacks_permit(self, call: StepCall) -> bool:
        return call.step.limit is not None and (self.limits is None or call not in self.limits.permits)

    def has_ready(self, workspace: str, steps: Container[tuple[str, str]]) -> bool:
        """Whether any of these steps, each named with its workspace, is ready to start."""
        return any((workspace, call.step.name) in steps for call in self.ready)

    def weight(self, weights: Weights, workspace: str) -> int:
        """The thread time that the ready steps are likely to take."""
        return sum(weights.of_step(call.step.name, workspace) for call in self.ready if not call.step.is_async)

    def slow(self, started_before: int) -> tuple[SlowStep, ...]:
        """The first of the attempts that have been executing since then, and are still wanted."""
        slow = (each for each in self.attempts.values() if 0 < each.started < started_before and not each.cancelled)
        return tuple(
            SlowStep(str(each.call.key), each.call.step.label or "", each.attempt, each.started)
            for each in islice(slow, _SLOW_NOTED)
        )

    def progress(self, slow: Sequence[SlowStep]) -> bytes:
        """What those steps last gave to `heartbeat`, as a JSON object by call; or nothing."""
        calls = {step.call for step in slow}
        said = {str(c.key): Raw(each.progress) for c, each in self.attempts.items() if each.progress and c.key in calls}
        return msgspec.json.encode(said) if said else b""

    def executing(self) -> list[StepCall]:
        return [call for call, attempt in self.attempts.items() if attempt.started and not attempt.cancelled]

    def start(self, run: _Run, allowed: bool) -> None:
        ready, self.ready = self.ready, []
        for call in ready:
            if not call.is_wanted:
                continue
            # A retry waits for the attempt that timed out to return.
            if not allowed or call in self.attempts:
                self.ready.append(call)
                continue
            limits = None
            if call.step.limit is not None:
                limits = self.limits = self.limits or LimitWaits(run)
                if not limits.admit(call):
                    continue
            if run.env.quarantined and call is not self._announced:
                self.ready.append(call)
                continue
            self._announced = None
            attempt = self.attempts[call] = StepAttempt(run, call, None if limits is None else limits.permits.pop(call))
            attempt.start()

    def gone(self, call: StepCall) -> None:
        del self.attempts[call]
        if self._one_gone is not None:
            self._one_gone.set()

    def cancel(self, call: StepCall) -> bool:
        """Stop a step. True if none of its code is executing, and False if that has yet to return."""
        if self.limits is not None:
            self.limits.withdraw(call, for_good=True)
        if (attempt := self.attempts.get(call)) is None:
            return True
        if withdrawn := attempt.withdraw():
            self.gone(call)
        else:
            attempt.cancel()
        return withdrawn

    def cancel_all(self) -> None:
        for call in list(self.attempts):
            self.cancel(call)

    def withdraw_queued(self) -> None:
        """Take back the attempts that are waiting for a thread, a slot or a permit. They are ready again."""
        if self.limits is not None:
            self.ready += self.limits.withdraw_awake()
        for call in [call for call, attempt in self.attempts.items() if attempt.withdraw()]:
            self.gone(call)
            self.ready.append(call)

    async def cancelled_ones_gone(self) -> None:
        while any(attempt.cancelled for attempt in self.attempts.values()):
            self._one_gone = asyncio.Event()
            await self._one_gone.wait()
