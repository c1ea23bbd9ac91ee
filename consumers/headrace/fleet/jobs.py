"""One attempt of one step, on a thread or as a task. It is also what `current_step()` returns."""

import asyncio
import inspect
import secrets
import traceback
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

import structlog

from headrace.engine.execution import StepError
from headrace.engine.programs import describe
from headrace.engine.turn import StepCall
from headrace.fleet.base import Base
from headrace.fleet.lane import Lane
from headrace.model.errors import Code, Fatal, RetryAfter
from headrace.model.runs import Head, failure
from headrace.model.tracing import traced
from headrace.sdk.steps import running_step

log = structlog.get_logger()


class Owner(Protocol):
    """The run that a job reports to."""

    base: Base
    lane: Lane
    head: Head

    def job_ended(self, job: "Job", value: object, error: StepError | None) -> None:
        """The attempt has its outcome. After a timeout, its code may still be running."""

    def job_gone(self, job: "Job") -> None:
        """Its code has returned, or was never started."""


class Job:
    __slots__ = (
        "_error",
        "_run",
        "_seconds",
        "_task",
        "_timer",
        "_value",
        "_weight",
        "attempt",
        "call",
        "cancelled",
        "started",
        "workspace",
    )

    def __init__(self, run: Owner, call: StepCall) -> None:
        self._run = run
        self.call = call
        self.attempt = call.attempt
        self.workspace = run.head.workspace
        self.cancelled = False
        self.started = 0
        self._seconds = 0.0
        self._weight = 0
        self._value: object = None
        self._error: BaseException | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def idempotency_key(self) -> str:
        return self.call.idempotency_key

    @property
    def run_id(self) -> str:
        return self._run.head.run_id

    @property
    def resources(self) -> Any:
        return self._run.base.resources

    @property
    def cause(self) -> list[str]:
        head = self._run.head
        return [*head.cause, head.workflow, f"#{secrets.token_hex(8)}"]

    @property
    def head(self) -> Head:
        return self._run.head

    def log_fields(self) -> dict[str, object]:
        return {"workspace": self.workspace, "run": self.run_id, "step": self.call.step.name, "attempt": self.attempt}

    def start(self) -> None:
        run = self._run
        if self.call.step.is_async:
            self._task = run.base.tasks.loop.create_task(self._await_step(), context=Context())
            return
        self._weight = run.lane.weights.of_step(self.call.step.name)
        run.lane.capacity.change(self.workspace, weight=self._weight)
        run.lane.threads.submit(self)

    def withdraw(self) -> bool:
        """Take it back if it is still waiting for a thread."""
        if self._task is not None or not self._run.lane.threads.withdraw(self):
            return False
        self._shed_weight()
        return True

    def cancel(self) -> None:
        """Its outcome is no longer wanted. A thread cannot be killed, so the lane gets another."""
        if self.cancelled:
            return
        self.cancelled = True
        if self._timer is not None:
            self._timer.cancel()
        run = self._run
        if self._task is not None:
            if self.started:
                self._task.cancel()
        elif run.lane.threads.replace(self):
            self._shed_weight()
            run.base.metrics.abandoned.labels(run.lane.name).inc()

    def _begin(self) -> bool:
        base = self._run.base
        if self.cancelled or not base.lease.allows(self._run.head.owner):
            return False
        self.started = base.now()
        self._seconds = base.monotonic()
        running_step.set(self)
        return True

    def _function(self) -> Callable[..., Any]:
        function, trace = self.call.step.function, self._run.head.trace
        return function if trace is None else traced(function, trace, self.log_fields())

    async def _await_step(self) -> None:
        base = self._run.base
        if self._begin():
            if self.call.step.timeout_seconds is not None:
                self._start_timer()
            try:
                self._value = await self._function()(*self.call.arguments)
            except GeneratorExit:
                raise
            except BaseException as error:
                self._error = error
            self._seconds = base.monotonic() - self._seconds
            running_step.set(None)
        base.tasks.guarded(self.returned)

    def execute(self) -> None:
        Context().run(self._call_step)

    def _call_step(self) -> None:
        base = self._run.base
        if not self._begin():
            return
        if self.call.step.timeout_seconds is not None:
            base.tasks.loop.call_soon_threadsafe(self._start_timer, context=Context())
        try:
            self._value = self._function()(*self.call.arguments)
            if inspect.iscoroutine(self._value):
                self._value.close()
                raise Fatal("the step returned a coroutine; declare it, and any wrapper of it, with async def")
        except BaseException as error:
            self._error = error
        self._seconds = base.monotonic() - self._seconds

    def _start_timer(self) -> None:
        seconds = self.call.step.timeout_seconds
        if seconds is not None and not self.cancelled:
            self._timer = self._run.base.tasks.later(seconds, self._time_out)

    def _time_out(self) -> None:
        step = self.call.step
        self.cancel()
        self._run.base.metrics.steps.count(step.name, "timeout", step.timeout_seconds or 0.0)
        log.warning("step.timed_out", **self.log_fields(), seconds=step.timeout_seconds)
        why = failure(
            Code.STEP_TIMEOUT, f"Step {step.name} did not end within {step.timeout_seconds:g} s", "TimeoutError"
        )
        self._run.job_ended(self, None, StepError(why))

    def returned(self) -> None:
        run, error = self._run, self._error
        if self._timer is not None:
            self._timer.cancel()
        if self._task is None:
            self._shed_weight()
            if self.started:
                run.lane.weights.learn(self.call.step.name, self._seconds)
        if isinstance(error, MemoryError) and run.base.quarantined:
            raise error
        if self.started and not self.cancelled:
            run.base.metrics.steps.count(self.call.step.name, "ok" if error is None else "error", self._seconds)
            run.job_ended(self, self._value, None if error is None else self._failed(error))
        self._value = self._error = self._task = None
        # A timer that a thread asked for may start after this, and must do nothing.
        self.cancelled = self.cancelled or self.call.step.timeout_seconds is not None
        run.job_gone(self)

    def _failed(self, error: BaseException) -> StepError:
        name = type(error).__name__
        log.warning("step.failed", **self.log_fields(), error=name, at=raised_at(error))
        why = failure(Code.STEP_FAILED, describe(error).message.removeprefix(f"{name}: "), name)
        return StepError(why, isinstance(error, Fatal), error.seconds if isinstance(error, RetryAfter) else None)

    def _shed_weight(self) -> None:
        if self._weight:
            lane = self._run.lane
            lane.capacity.change(self.workspace, weight=-self._weight)
            self._weight = 0
            lane.eased.set()


def raised_at(error: BaseException) -> list[str]:
    """Where it was raised, innermost last. Its text stays out of logs, because it may quote a payload."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if not _is_ours(frame.f_globals)]
    return places[-5:]


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith(("headrace.engine", "headrace.fleet", "headrace.sdk"))
