"""A process of the sandbox. It has no event loop, and connects to nothing."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import msgspec

from headrace.engine.rules.functions import FunctionCall, evaluate, outline
from headrace.fleet.runtime.loading import load_catalog
from headrace.fleet.runtime.pipes import BlockingPipe, limit_memory, parent_socket
from headrace.flows import expressions, no_app
from headrace.model.errors import ConfigError
from headrace.sdk.catalog import Catalog

_SLICE_SECONDS = 0.1
_CPU_SECONDS = 60
# An interruption is ignored by a call younger than this: it was meant for the call before.
_YOUNG_SECONDS = 0.02
# Pickling the calls would cost more than making them.
_decode_calls = msgspec.msgpack.Decoder(list[FunctionCall]).decode


class _Interrupted(BaseException):
    pass


class _Caller:
    def __init__(self, catalog: Catalog, progress: int) -> None:
        self._catalog = catalog
        self._progress = progress
        # When the current call began. It is None once that has ended or been interrupted.
        self._began: float | None = None
        self._interrupted = False

    def slice(self, calls: Sequence[FunctionCall]) -> tuple[list[Any], float, bool]:
        """Make calls until a time slice is used up or one is interrupted.

        Returns the results so far, how long the last call took, and whether it was interrupted.
        """
        # Code that never lets go of the GIL would outlive a killed parent. The kernel ends it instead.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        results: list[Any] = []
        began = ended = time.monotonic()
        until, self._interrupted = began + _SLICE_SECONDS, False
        for call in calls:
            began = ended
            os.write(self._progress, b".")
            try:
                self._began = began
                result = evaluate(self._catalog, call)
                self._began = None
            except _Interrupted:
                result = None
            ended = time.monotonic()
            # A function that caught the interruption has not given its true answer.
            if self._interrupted:
                break
            results.append(result)
            if ended > until:
                break
        return results, ended - began, self._interrupted

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._began is None or time.monotonic() - self._began < _YOUNG_SECONDS:
            return
        # A module that is left half imported may never import again.
        if not any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
            self._began, self._interrupted = None, True
            raise _Interrupted


def _main() -> None:
    # A signal to the whole process group is the parent's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = BlockingPipe(parent_socket())
    app_spec, expected, memory_mb, progress, interrupt = pipe.read()
    os.set_inheritable(progress, False)
    try:
        catalog = load_catalog(app_spec)
    except ConfigError as error:
        return pipe.write(str(error))
    if not expected <= outline(catalog):
        return pipe.write("the app's triggers or entities have changed since the worker started; restart the worker")
    if app_spec == no_app.SPEC:
        # Loading is no part of any call's time, and tenants' expressions get only the CPU that workers leave.
        expressions.evaluate(["0"], {})
        os.nice(10)
    caller = _Caller(catalog, progress)
    signal.signal(interrupt, caller.interrupt)
    limit_memory(memory_mb)
    pipe.write(None)
    while True:
        outcome = caller.slice(_decode_calls(pipe.read()))
        sys.stdout.flush()
        pipe.write(outcome)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main()
    os._exit(0)
