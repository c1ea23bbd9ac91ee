"""Running workflow code with the event loop hidden, and telling users' code from Headrace's."""

import asyncio
import sys
import traceback
from itertools import dropwhile
from types import CoroutineType, FrameType

from headrace.engine.replay.execution import Execution
from headrace.engine.replay.interface import Decision, Event
from headrace.fleet.runtime.hidden_loop import HiddenLoop


def contained(execution: Execution, event: Event, now: int) -> Decision:
    """Have `execution` handle an event, with asyncio out of its code's reach."""
    with HiddenLoop(asyncio.get_running_loop()):
        return execution.handle(event, now)


def raised_at(error: BaseException) -> list[str]:
    """The lines of users' code that an error passed, innermost last. Its text may quote a payload, so is not logged."""
    frames = traceback.walk_tb(error.__traceback__)
    return [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if not is_ours(frame)][-5:]


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("headrace.")


def frames_of_task(task: asyncio.Task[None]) -> list[FrameType]:
    """Where a task is waiting, from its outermost frame."""
    frames: list[FrameType] = []
    waiting: object = task.get_coro()
    while isinstance(waiting, CoroutineType) and waiting.cr_frame is not None:
        frames.append(waiting.cr_frame)
        waiting = waiting.cr_await
    return frames


def frames_of_thread(thread_id: int) -> list[FrameType]:
    """Where a step's thread is now, from the first frame that Headrace has called."""
    innermost = sys._current_frames().get(thread_id)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    return list(dropwhile(lambda frame: not is_ours(frame), reversed(frames)))
