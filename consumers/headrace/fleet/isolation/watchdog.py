"""Finding the code that holds the event loop, naming it, and getting the loop back.

Workflow code has no effects of its own, so it is stopped soon and its run goes to quarantine. There, alone, it gets the
whole stall limit before it fails. An `async def` step may be halfway through an effect, so it is stopped only after
that limit; but once one has blocked for a few seconds, its workspace's further calls of it go to quarantine.
"""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from headrace.engine.failures import Stall
from headrace.engine.replay.execution import Execution
from headrace.engine.rules.delivery import group_size
from headrace.fleet.runs.attempts import StepAttempt
from headrace.fleet.runs.blockers import Blockers
from headrace.fleet.runs.containment import is_ours
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.errors import Code
from headrace.model.logs import log
from headrace.model.runs import failure

_BLOCKED_SECONDS = 1.0
_SAMPLE_SECONDS = 0.05
_WORKFLOW_SECONDS = 1.0
_KNOWN_WORKFLOW_SECONDS = 0.1
_STEP_SECONDS = 4.0
# A long replay or a wide fan-out makes this many calls in no time, and is left alone.
_CALLS_OF_PROGRESS = 100
# It is ignored by default, and next to nothing uses it.
_SIGNAL = signal.SIGURG
_DEBUGGERS = ("bdb", "pydevd", "_pydevd")


@dataclass(slots=True)
class _Holder:
    """The call of users' code that the loop is in."""

    frame: FrameType
    code: Execution | StepAttempt
    progress: int
    seconds: float = 0.0
    stall: Stall | None = None


class Watchdog:
    """Make it on the main thread, which must be the event loop's. `look` runs on another.

    One that may not take a signal, and so `interrupts` nothing, can be made on any loop's thread.
    """

    def __init__(
        self,
        tasks: Tasks,
        metrics: Metrics,
        blockers: Blockers,
        stall_seconds: float,
        quarantined: bool,
        interrupts: bool = True,
    ) -> None:
        self._interrupts = interrupts
        self._tasks = tasks
        self._metrics = metrics
        self._blockers = blockers
        self._quarantined = quarantined
        self._thread = threading.get_ident()
        self._seen_at = time.monotonic()
        self._holder: _Holder | None = None
        self._reported = False
        self.limit_seconds = stall_seconds
        self.delay_seconds = 0.0
        if interrupts:
            signal.signal(_SIGNAL, self._interrupt)

    @property
    def stalled(self) -> bool:
        return time.monotonic() - self._seen_at > self.limit_seconds

    async def look(self) -> None:
        """Takes a second, or less while something holds the loop or has lately done so."""
        blockers = self._blockers
        blockers.forget_old()
        asked = time.monotonic()
        self._tasks.loop.call_soon_threadsafe(self._note_alive)
        await asyncio.sleep(_SAMPLE_SECONDS if blockers or self._reported else _BLOCKED_SECONDS)
        if self._seen_at >= asked:
            self.delay_seconds, self._holder, self._reported = self._seen_at - asked, None, False
            return
        # Time in which this thread could not run, as in a freeze, is not held against the code.
        self._sample(min(time.monotonic() - asked, 4 * _SAMPLE_SECONDS))
        self.delay_seconds = min(time.monotonic() - self._seen_at, _BLOCKED_SECONDS)
        if self.delay_seconds >= _BLOCKED_SECONDS and not self._reported:
            self._reported = True
            self._report()

    def _note_alive(self) -> None:
        self._seen_at = time.monotonic()

    def _stack(self) -> list[FrameType]:
        return list(_outwards(sys._current_frames().get(self._thread)))

    def _sample(self, seconds: float) -> None:
        stack, old = self._stack(), self._holder
        new = _holder_in(stack)
        if new is None or any(str(frame.f_globals.get("__name__")).startswith(_DEBUGGERS) for frame in stack):
            self._holder = None
        elif old is None or old.frame is not new.frame or new.progress - old.progress >= _CALLS_OF_PROGRESS:
            self._holder = new
        else:
            old.seconds += seconds
            old.stall = old.stall or self._judge(old, _place(stack))
            if old.stall is not None:
                signal.pthread_kill(self._thread, _SIGNAL)

    def _judge(self, holder: _Holder, place: str | None) -> Stall | None:
        code, head = holder.code, holder.code.head
        if isinstance(code, StepAttempt):
            name = code.call.step.name
            if holder.seconds >= _STEP_SECONDS and not self._quarantined:
                self._blockers.add_step(head.workspace, name)
            if holder.seconds < 1.5 * self.limit_seconds or not self._interrupts:
                return None
            what = f"Step {name} held the event loop for {holder.seconds:.0f} s, at {place}; declare it with def"
            why = failure(Code.STEP_FAILED, f"{what}, not async def", "Stall")
        else:
            if self._quarantined and group_size(head.attempt, code.max_attempts) == 1:
                limit = self.limit_seconds
            else:
                known = (head.workspace, head.workflow) in self._blockers.workflows
                limit = _KNOWN_WORKFLOW_SECONDS if known else _WORKFLOW_SECONDS
            if holder.seconds < limit or not self._interrupts:
                return None
            self._blockers.add_workflow(head.workspace, head.workflow)
            what = f"The workflow ran for {holder.seconds:.0f} s without awaiting a ctx call, at {place}"
            why = failure(Code.WORKFLOW_ERROR, f"{what}. Wait with ctx.sleep, and move long work into a step", "Stall")
        log.error("loop.interrupted", **_ids(code), at=place, seconds=round(holder.seconds, 1))
        return Stall(why)

    def _report(self) -> None:
        self._metrics.loop_blocked.inc()
        stack = self._stack()
        code = holder.code if (holder := _holder_in(stack)) else None
        remedy = "declare a step that blocks with def, not async def"
        if isinstance(code, Execution):
            remedy = "a workflow must await ctx calls; move work that blocks or takes long into a step"
        log.warning("loop.blocked", **(_ids(code) if code else {}), at=_place(stack), remedy=remedy)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """The signal's handler. Headrace's own code is never interrupted: the next signal will land outside it."""
        holder, stack = self._holder, list(_outwards(frame))
        if holder is None or (stall := holder.stall) is None or holder.frame not in stack:
            return
        if isinstance(holder.code, Execution):
            holder.code.abort(stall)
        if is_ours(stack[0]):
            return

        def raise_again(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line":
                raise stall
            return raise_again

        # A loop around a bare `except` would swallow it, so it is raised once more, from inside that handler.
        if stall.__traceback__ is not None and sys.gettrace() is None:
            for each in stack[: stack.index(holder.frame)]:
                each.f_trace = None if is_ours(each) else raise_again
            sys.settrace(_trace_no_calls)
            self._tasks.loop.call_soon_threadsafe(_stop_tracing)
        raise stall


def _trace_no_calls(frame: FrameType, event: str, argument: object) -> None:
    pass


def _stop_tracing() -> None:
    if sys.gettrace() is _trace_no_calls:
        sys.settrace(None)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _holder_in(stack: list[FrameType]) -> _Holder | None:
    for frame in stack:
        # A frame that has returned since the stack was read has lost its variables.
        if frame.f_code is Execution.handle.__code__ and (execution := frame.f_locals.get("self")):
            return _Holder(frame, execution, execution.progress)
        if frame.f_code is StepAttempt._await_step.__code__ and (attempt := frame.f_locals.get("self")):
            return _Holder(frame, attempt, 0)
    return None


def _place(stack: list[FrameType]) -> str | None:
    """The innermost line that is neither Headrace's nor the standard library's."""
    theirs = (
        frame
        for frame in stack
        if not is_ours(frame) and str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
    )
    frame = next(theirs, stack[0] if stack else None)
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _ids(code: Execution | StepAttempt) -> dict[str, object]:
    head = code.head
    return (
        code.log_fields()
        if isinstance(code, StepAttempt)
        else {"workspace": head.workspace, "run": head.run_id, "workflow": head.workflow}
    )
