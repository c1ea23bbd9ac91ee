"""The sandbox's process. It has no event loop, and connects to nothing."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from headrace.engine.functions import Call, evaluate, outline
from headrace.fleet.loading import load_catalog
from headrace.fleet.pipes import BlockingPipe, limit_memory, parent_socket
from headrace.model.errors import ConfigError
from headrace.sdk.app import Catalog

_SLICE_SECONDS = 0.1
_CPU_SECONDS = 60
# Pickling the calls would cost more than making them.
_decode_calls = msgspec.msgpack.Decoder(list[Call]).decode


def _slice(catalog: Catalog, calls: Sequence[Call]) -> list[Any]:
    """Only the first few if they are slow, so that the parent's deadline is in effect one call's."""
    # Code that never lets go of the GIL would outlive a killed parent. The kernel ends it instead.
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    results, until = [], time.monotonic() + _SLICE_SECONDS
    for call in calls:
        results.append(evaluate(catalog, call))
        if time.monotonic() > until:
            break
    return results


def _main() -> None:
    # A signal to the whole process group is the parent's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = BlockingPipe(parent_socket())
    app_spec, expected, memory_mb = pipe.read()
    try:
        catalog = load_catalog(app_spec)
    except ConfigError as error:
        return pipe.write(str(error))
    if not expected <= outline(catalog):
        return pipe.write("the app's triggers or entities have changed since the worker started; restart the worker")
    limit_memory(memory_mb)
    pipe.write(None)
    while True:
        results = _slice(catalog, _decode_calls(pipe.read()))
        sys.stdout.flush()
        pipe.write(results)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main()
    os._exit(0)
