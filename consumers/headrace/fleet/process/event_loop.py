"""A worker's event loop, set up so that the `async def` steps which share it cannot end the worker."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

from headrace.fleet.runs.containment import raised_at
from headrace.fleet.runs.thread_calls import ThreadCalls
from headrace.model.logs import log
from headrace.sdk.steps import running_step


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """Run `main` to its end, whatever a step does to stop the loop, such as `sys.exit()` in a task that it made."""
    os.register_at_fork(after_in_child=_forget_signal_handlers)
    loop = uvloop.Loop()
    loop.set_task_factory(_make_task)
    loop.set_default_executor(ThreadCalls())
    task = loop.create_task(main)
    task.add_done_callback(lambda _: loop.stop())
    while not task.done():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            if not task.done():
                log.warning("loop.exit_ignored", error=type(error).__name__, at=raised_at(error))
    task.result()


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Only tasks that steps have made show in `asyncio.all_tasks()`, because libraries cancel or await all of those."""
    task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
    if running_step.get() is None:
        asyncio._unregister_task(task)
    return task


def _forget_signal_handlers() -> None:
    """A step's forked child must die of SIGTERM, as `multiprocessing` expects, and must not wake this loop."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
