"""Load that is sent from a process of its own, so that it does not delay the client that is timed."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.processes import BenchmarkError


@contextmanager
def sending(what: str, send: Callable[..., None], *arguments: object) -> Iterator[None]:
    """`send` is given the arguments, and then an event that is set when it must stop."""
    spawn = multiprocessing.get_context("spawn")
    stop = spawn.Event()
    sender = spawn.Process(target=send, args=(*arguments, stop))
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()
    if sender.exitcode:
        raise BenchmarkError(f"the sender of {what} failed")
