"""A steady stream of runs, and when they ended."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.services import Namespace

WORKFLOW = "blocking"
_TICK_SECONDS = 0.1


@contextmanager
def steady_load(space: Namespace, per_second: int, step_seconds: float) -> Iterator[list[str]]:
    """Start runs inside the `with`. Gives the growing list of their ids."""
    started: list[str] = []
    stop = threading.Event()

    def send() -> None:
        with headrace.Client(**space.settings) as client:
            began = time.monotonic()
            while not stop.wait(_TICK_SECONDS):
                owed = round((time.monotonic() - began) * per_second) - len(started)
                started.extend(run.run_id for run in client.start_many(WORKFLOW, [step_seconds] * owed))

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            yield started
        finally:
            stop.set()
        sending.result()


def wait_for_all(space: Namespace, total: int, patience_seconds: float = 60) -> None:
    done, progressed_at = 0, time.monotonic()
    while (now_done := space.count(WORKFLOW)) < total:
        if now_done > done:
            done, progressed_at = now_done, time.monotonic()
        elif time.monotonic() - progressed_at > patience_seconds:
            raise BenchmarkError(f"only {done:,} of {total:,} runs completed")
        time.sleep(0.5)


def endings(space: Namespace) -> list[float]:
    """When each run completed, in seconds and in order."""
    heads = space.database.runs.find({"workflow": WORKFLOW, "status": "COMPLETED"}, {"ended": 1})
    return sorted(head["ended"] / 1000 for head in heads)


def longest_gap(times: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))
