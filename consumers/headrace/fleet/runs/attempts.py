"""One attempt of one step, on a thread or as a task. It is also what `current_step()` returns."""

import asyncio
import copy
import inspect
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from math import inf
from typing import Any, Protocol

from msgspec.structs import replace

from headrace.engine.failures import Stall, describe, leaves, with_traceback
from headrace.engine.replay.interface import StepError
from headrace.engine.replay.recorded import StepCall
from headrace.engine.tracebacks import stack_of
from headrace.fleet.runs.containment import frames_of_task, frames_of_thread, raised_at
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.limits.local import Permit
from headrace.fleet.runs.output.run_output import RunOutput
from headrace.fleet.runs.output.step_output import HAS_RETURNED, StepOutput, Writer, identity_of
from headrace.model import payloads
from headrace.model.durations import to_ms, to_seconds
from headrace.model.errors import BadInput, Cancelled, Code, Fatal, Refused, RetryAfter, Suspend
from headrace.model.logs import log, report_failure
from headrace.model.runs import Head, failure
from headrace.model.tracing import traced
from headrace.sdk.hooks import hooked
from headrace.sdk.steps import running_step
from headrace.sdk.streams import decode_checkpoint, encode_progress
from headrace.sdk.values.shapes import is_plain

# A timer may fire this much early by the worker's clock.
_TIMER_SLACK_SECONDS = 0.002
_PLAIN = frozenset((type(None), bool, int, float, str, list, dict))


class Owner(Protocol):
    """The run that an attempt reports to."""

    env: Environment
    lane: Lane
    head: Head
    output: RunOutput | None

    def open_output(self, generation: int) -> RunOutput:
        """Its `output`, made if need be. It is called on the step's thread, with the lock held."""

    def advance(self) -> None: ...

    def may_start_steps(self) -> bool:
        """Whether a step may start now. It is asked again on the step's own thread, at the last moment."""

    def attempt_timed_out(self, attempt: "StepAttempt", error: StepError) -> None:
        """The attempt has failed. Its code may still be running."""

    def attempt_gone(self, attempt: "StepAttempt", outcome: bytes | StepError | None) -> None:
        """Its code has returned, or was never started. With no outcome, it was not wanted or not started."""


class StepAttempt:
    __slots__ = (
        "_beat_at",
        "_deadline",
        "_error",
        "_outcome",
        "_output",
        "_permit",
        "_returned",
        "_run",
        "_seconds",
        "_starts",
        "_task",
        "_thread_calls",
        "_thread_id",
        "_timer",
        "_weight",
        "attempt",
        "call",
        "cancelled",
        "progress",
        "reads_own_run",
        "started",
        "suspended",
        "workspace",
    )

    def __init__(self, run: Owner, call: StepCall, permit: Permit | None = None) -> None:
        self._run = run
        self._permit = permit
        self.call = call
        self.attempt = call.attempt
        self.workspace = run.head.workspace
        self._starts = 0
        self.cancelled = self.suspended = self._returned = self.reads_own_run = False
        self._output: StepOutput | None = None
        self.progress: bytes | None = None
        self._beat_at = self._deadline = 0.0
        self.started = 0
        self._seconds = 0.0
        self._weight = 0
        self._outcome: bytes | StepError = b""
        self._error: BaseException | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._thread_id = 0
        self._thread_calls: list[Future[Any]] | None = None

    @property
    def idempotency_key(self) -> str:
        return self.call.idempotency_key

    @property
    def name(self) -> str:
        return self.call.step.name

    @property
    def workflow(self) -> str:
        return self._run.head.workflow

    @property
    def run_id(self) -> str:
        return self._run.head.run_id

    @property
    def resources(self) -> Any:
        return self.call.step.resources_in(self._run.env.resources())

    @property
    def flow_actions(self) -> object:
        return self._run.env.flow_actions

    @property
    def cause(self) -> list[str]:
        head = self._run.head
        return [*head.cause, head.workflow, f"#{secrets.token_hex(8)}"]

    @property
    def head(self) -> Head:
        return self._run.head

    @property
    def execution(self) -> int:
        return self._starts or self.call.execution

    @property
    def stopping(self) -> bool:
        return self._run.env.lease.draining

    @property
    def last_checkpoint(self) -> Any:
        output = self._run.output
        data = None if output is None else output.checkpoints.get(identity_of(self.call))
        return None if data is None else decode_checkpoint(data, self.name)

    def stream(self, name: str) -> Writer:
        return self._own_output().stream(name)

    def checkpoint(self, value: Any) -> None:
        self._own_output().checkpoint(value)

    async def acheckpoint(self, value: Any) -> None:
        await self._own_output().acheckpoint(value)

    def heartbeat(self, progress: Any = None) -> None:
        if self.cancelled:
            raise Cancelled("The step's result is no longer wanted")
        self._beat_at = self._run.env.monotonic()
        if progress is not None:
            self.progress = encode_progress(progress)

    def note_reading(self, run_key: str) -> None:
        """A step that waits for its own run's stream must not keep the step that writes it from starting."""
        if run_key == self.head.key and not self.reads_own_run:
            self.reads_own_run, tasks = True, self._run.env.tasks
            tasks.loop.call_soon_threadsafe(tasks.guarded, self._make_room, context=Context())

    def _make_room(self) -> None:
        if self._task is not None:
            self._run.lane.slots.end(self)
        self._run.advance()

    def _own_output(self) -> StepOutput:
        if self._output is not None:
            return self._output
        env = self._run.env
        with env.output.lock:
            self.heartbeat()
            if self._returned:
                raise Refused(HAS_RETURNED)
            output = self._run.open_output(identity_of(self.call)[0])
            self._output = self._output or StepOutput(self, output, env.tasks.loop)
        return self._output

    def log_fields(self) -> dict[str, object]:
        return {"workspace": self.workspace, "run": self.run_id, "step": self.call.step.name, "attempt": self.attempt}

    def start(self) -> None:
        lane, step = self._run.lane, self.call.step
        if (output := self._run.output) is not None and output.has_written(identity_of(self.call)):
            with output.lock:
                self._output = StepOutput(self, output, self._run.env.tasks.loop)
                self._output.restart()
        pace = lane.weights.pace(step.name, self.workspace)
        if step.is_async:
            lane.slots.submit(self, pace)
            return
        self._weight = lane.weights.of_step(step.name, self.workspace)
        lane.capacity.change(self.workspace, weight=self._weight)
        lane.threads.submit(self, pace)

    def withdraw(self) -> bool:
        """Take it back if it is still waiting for its turn."""
        lane = self._run.lane
        if not (lane.slots if self.call.step.is_async else lane.threads).withdraw(self):
            return False
        self._shed_weight()
        if self._permit is not None:
            self._end_permit(self._permit)
        return True

    def cancel(self) -> None:
        """Stop it, because its outcome is no longer wanted. A thread cannot be killed, so the lane gets another."""
        if self.cancelled:
            return
        self._starts, self.cancelled = self.execution, True
        if self._timer is not None:
            self._timer.cancel()
        run = self._run
        if self._output is not None:
            # Later, since its end may be reported at once.
            run.env.tasks.loop.call_soon(run.env.tasks.guarded, self._output.release, context=Context())
        if self._returned:
            return
        if self._task is not None:
            if self.started:
                self._task.cancel()
        elif run.lane.threads.replace(self):
            self._shed_weight()
            run.env.metrics.abandoned.labels(run.lane.name).inc()
        run.lane.lingering[self] = run.env.now()

    def note_thread_call(self, call: Future[Any]) -> None:
        """Remember a blocking call that the step has sent to a thread."""
        self._thread_calls = [*(each for each in self._thread_calls or () if not each.done()), call]

    def _begin(self) -> Callable[..., Any] | None:
        """Mark the attempt as started and return what to call, or return None if it may not start."""
        run = self._run
        env = run.env
        if self.cancelled or not run.may_start_steps():
            return None
        if env.blockers.steps and (self.workspace, self.call.step.name) in env.blockers.steps:
            return None
        if self._permit is not None and not self._permit.begin(env.now()):
            return None
        self.started = env.now()
        self._seconds = self._beat_at = env.monotonic()
        running_step.set(self)
        function, trace = self.call.step.function, run.head.trace
        if self.call.keywords:
            function = partial(function, **self.call.keywords)
        if env.hooks:
            function = hooked(function, env.hooks, self, self.call.step.is_async)
        return function if trace is None else traced(function, trace, self.log_fields())

    def execute(self) -> None:
        if self.call.step.is_async:
            self._task = self._run.env.tasks.loop.create_task(self._await_step(), context=Context())
        else:
            Context().run(self._call_step)

    async def _await_step(self) -> None:
        env, call = self._run.env, self.call
        if (function := self._begin()) is not None:
            if call.step.has_timer:
                self._start_timer()
            try:
                self._outcome = self._encoded(await function(*call.arguments))
            except BaseException as error:
                self._error, self._outcome = error, _step_error(error)
            self._seconds = env.monotonic() - self._seconds
            if self._timer is not None:
                self._timer.cancel()
            if self.cancelled and self._thread_calls:
                await self._outlast(self._thread_calls)
        slots = self._run.lane.slots
        slots.note_return(self)
        if isinstance(self._outcome, bytes) and len(self._outcome) > payloads.SMALL_BYTES:
            # A large result must be counted before the next step asks whether it may start.
            running_step.set(None)
            env.tasks.guarded(slots.collect)

    async def _outlast(self, calls: list[Future[Any]]) -> None:
        """Wait, with no slot, for the threads of a cancelled step, so that its retry or clean-up comes after them."""
        if running := [asyncio.wrap_future(call) for call in calls if not (call.cancel() or call.done())]:
            # The steps that take the slot must not count as made by this one.
            running_step.set(None)
            self._run.lane.slots.end(self)
            with suppress(asyncio.CancelledError):
                await asyncio.gather(*running, return_exceptions=True)

    def _call_step(self) -> None:
        env = self._run.env
        if (function := self._begin()) is None:
            return
        if self.call.step.has_timer:
            self._thread_id = threading.get_ident()
            env.tasks.loop.call_soon_threadsafe(self._start_timer, context=Context())
        try:
            self._outcome = self._encoded(function(*self.call.arguments))
        except BaseException as error:
            self._error, self._outcome = error, _step_error(error)
        self._seconds = env.monotonic() - self._seconds

    def _encoded(self, value: object) -> bytes | StepError:
        """The result as JSON. This is part of the attempt, since making JSON of a value can run the step's code."""
        if type(value) not in _PLAIN:
            if inspect.iscoroutine(value):
                value.close()
                raise Fatal("the step returned a coroutine; await it, in a step that is declared with async def")
            if inspect.isasyncgen(value):
                raise Fatal("an async def step cannot yield; gather its values in a list, and return that")
            if isinstance(value, Iterator):
                return self._encoded_items(value)
        try:
            return self.call.codec.encode(value)
        except BadInput as error:
            return StepError(failure(error.code, error.message), fatal=True)

    def _encoded_items(self, items: Iterator[object]) -> bytes | StepError:
        """A generator's values, as a list. It may have no end."""
        values: list[object] = []
        size_bytes, what = 0, f"the result of step {self.call.step.name}"
        for item in items:
            try:
                data = payloads.encode([item], what, large=True)
            except BadInput as error:
                code = Code.INVALID_RESULT if error.code == Code.INVALID_JSON else error.code
                return StepError(failure(code, error.message), fatal=True)
            # A generator may go on to change what it has yielded.
            values.append(payloads.decode(data)[0] if is_plain(item) else copy.copy(item))
            size_bytes += len(data) - 1
            if self.cancelled or size_bytes > payloads.MAX_LARGE_BYTES:
                break
        return self._encoded(values)

    def _start_timer(self) -> None:
        """Set the timer for the nearer limit, or fail the attempt if one has passed."""
        step, env = self.call.step, self._run.env
        if self.cancelled or self._returned:
            return
        now = env.monotonic()
        if self._output is not None and self._output.waiting:
            self._beat_at = now
        self._deadline = self._deadline or now + (step.timeout_seconds if step.timeout_seconds is not None else inf)
        silent_at = self._beat_at + (step.heartbeat_seconds or inf)
        if self._timer is None or min(self._deadline, silent_at) > now + _TIMER_SLACK_SECONDS:
            self._timer = env.tasks.later(min(self._deadline, silent_at) - now, self._start_timer)
        elif self._deadline <= silent_at:
            self._time_out(step.timeout_seconds or 0.0, "did not end within")
        else:
            self._time_out(step.heartbeat_seconds or 0.0, "sent no heartbeat for")

    def _time_out(self, seconds: float, what: str) -> None:
        step = self.call.step
        frames = frames_of_task(self._task) if self._task else frames_of_thread(self._thread_id)
        self.cancel()
        self._run.env.metrics.steps.count(step.name, "timeout", seconds)
        why = failure(Code.STEP_TIMEOUT, f"Step {step.name} {what} {seconds:g} s", "TimeoutError")
        why = replace(why, traceback=stack_of(frames, f"TimeoutError: {why.message}"))
        self._log("step.timed_out", TimeoutError(why.message), StepError(why), seconds=seconds)
        self._run.attempt_timed_out(self, StepError(why))

    def _log(self, event: str, raised: BaseException, outcome: StepError, **fields: object) -> None:
        if outcome.fatal or self.attempt >= self.call.step.retry.max_attempts:
            report_failure(event, raised, **self.log_fields(), workflow=self.workflow, **fields)
        else:
            log.warning(event, **self.log_fields(), **fields)

    def returned(self) -> None:
        run, error, step = self._run, self._error, self.call.step
        lane = run.lane
        if self._timer is not None:
            self._timer.cancel()
        if self.cancelled:
            lane.lingering.pop(self, None)
        if self.started:
            lane.weights.learn(step.name, self._seconds, self.workspace)
        if self._weight:
            self._shed_weight()
        if self._permit is not None:
            self._end_permit(self._permit)
        if run.env.quarantined and isinstance(error, MemoryError):
            raise error
        self._returned, self._task = True, None
        if self._output is None or self._output.finish(
            isinstance(self._outcome, bytes), partial(run.env.tasks.guarded, self._report)
        ):
            self._report()

    def _end_permit(self, permit: Permit) -> None:
        """A step that has timed out keeps its place until here, since its request may still be open."""
        outcome, limit = self._outcome, self.call.step.limit
        asked = outcome.retry_after_seconds if isinstance(outcome, StepError) else None
        pause_ms = min(to_ms(asked), to_ms(limit.max_pause)) if asked and limit else 0
        permit.end(self._run.env.now(), pause_ms)
        if pause_ms and limit:
            self._run.env.metrics.limit_pauses.labels(limit.name).inc()

    def _report(self) -> None:
        """Give the run the outcome. All that the step has written is stored by now."""
        run, error, step = self._run, self._error, self.call.step
        outcome, self._outcome, self._error = self._outcome, b"", None
        wanted = self.started and not self.cancelled
        if self._output is not None and self._output.broken is not None:
            outcome, error = StepError(self._output.broken, fatal=True), Fatal(self._output.broken.message)
        elif wanted and error is not None and self.stopping and any(isinstance(e, Suspend) for e in leaves(error)):
            wanted, self.suspended = False, True
            log.info("step.suspended", **self.log_fields())
        if wanted:
            run.env.metrics.steps.count(step.name, "ok" if error is None else "error", self._seconds)
            if isinstance(outcome, StepError):
                error = BadInput(outcome.failure.code, outcome.failure.message) if error is None else error
                self._log("step.failed", error, outcome, error=type(error).__name__, at=raised_at(error))
        run.attempt_gone(self, outcome if wanted else None)

    def _shed_weight(self) -> None:
        if self._weight:
            lane = self._run.lane
            lane.capacity.change(self.workspace, weight=-self._weight)
            self._weight = 0
            lane.eased.set()


def _step_error(error: BaseException) -> StepError:
    outcome = _meaning(error)
    return outcome._replace(failure=with_traceback(outcome.failure, error))


def _meaning(error: BaseException) -> StepError:
    if isinstance(error, Stall):
        return StepError(error.failure, fatal=True)
    name, seconds = type(error).__name__, None
    if type(error) is SystemExit and not isinstance(error.code, str):
        return StepError(failure(Code.STEP_FAILED, f"the step called sys.exit({describe(error).message[12:]})", name))
    causes = list(leaves(error))
    if asked := [each for each in causes if isinstance(each, RetryAfter)]:
        # A subclass may have left it out, or made it anything.
        with suppress(Exception):
            seconds = to_seconds(asked[0].seconds)
    why = failure(Code.STEP_FAILED, describe(error).message.removeprefix(f"{name}: "), name)
    if isinstance(error, Suspend):
        why = failure(Code.STEP_FAILED, "the step raised Suspend, though current_step().stopping is false", name)
    return StepError(why, any(isinstance(each, Fatal) for each in causes), seconds)
