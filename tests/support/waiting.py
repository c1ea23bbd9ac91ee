"""Tests wait on conditions. The timeouts are generous because they only matter when a test fails."""

import asyncio
import inspect
import time


def wait_for(condition, timeout=60, *, what=None, interval=0.05):
    """Call `condition` until it gives something true, and return that. `what` may be text or a function."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        _check(deadline, timeout, condition, what, value)
        time.sleep(interval)
    return value


async def wait_for_async(condition, timeout=60, *, what=None, interval=0.05):
    """The same on an event loop, where `condition` may also be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        _check(deadline, timeout, condition, what, value)
        await asyncio.sleep(interval)


def _check(deadline, timeout, condition, what, value):
    if time.monotonic() > deadline:
        subject = what() if callable(what) else what or getattr(condition, "__qualname__", "a condition")
        raise AssertionError(f"Waited {timeout} s for {subject}; it last gave {value!r}")
