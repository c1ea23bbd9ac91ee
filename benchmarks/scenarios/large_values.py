"""A worker's peak memory under large signals that nothing awaits, large starts, and long journals waking together."""

import time
from argparse import ArgumentParser
from collections.abc import Callable

import headrace
from benchmarks.processes import BenchmarkError, Child, PeakMemory, frozen
from benchmarks.results import Results
from benchmarks.scenarios._large_app import APP, LARGEST_BYTES, RESULT_BYTES, RESULTS
from benchmarks.services import Namespace, namespace, services, worker

TARGET_MB = 512
_TEXT = "x" * 880_000
_PATIENCE_SECONDS = 3600


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--times", type=float, nargs="+", default=[1, 10], help="multiples of the counts")
    parser.add_argument("--cases", nargs="+", choices=list(_CASES), default=list(_CASES))


def _signals(space: Namespace, client: headrace.Client, child: Child, count: int) -> bool:
    run = client.start("deaf")
    for _ in range(count):
        run.signal("noise", _TEXT)
    run.signal("go", "heard")
    return bool(run.result(_PATIENCE_SECONDS) == "heard")


def _starts(space: Namespace, client: headrace.Client, child: Child, count: int) -> bool:
    runs = [
        run for first in range(0, count, 50) for run in client.start_many("laden", [_TEXT] * min(50, count - first))
    ]
    return all(run.result(_PATIENCE_SECONDS) == len(_TEXT) for run in runs)


def _journals(space: Namespace, client: headrace.Client, child: Child, count: int) -> bool:
    runs = client.start_many("long_journal", [None] * count)
    child.wait_until(lambda: space.database.runs.count_documents({"status": "WAITING"}) == count, _PATIENCE_SECONDS)
    with frozen([child.pid]):
        for run in runs:
            run.signal("go")
    return all(run.result(_PATIENCE_SECONDS) == RESULTS * RESULT_BYTES for run in runs)


def _documents(space: Namespace, client: headrace.Client, child: Child, count: int) -> bool:
    text = "x" * LARGEST_BYTES
    runs = client.start_many("laden", [text] * count)
    return all(run.result(_PATIENCE_SECONDS) == len(text) for run in runs)


def _long_replays(space: Namespace, client: headrace.Client, child: Child, count: int) -> bool:
    run = client.start("forgetful", count)
    child.wait_until(lambda: space.database.runs.count_documents({"status": "WAITING"}) == 1, _PATIENCE_SECONDS)
    run.signal("go")
    return bool(run.result(_PATIENCE_SECONDS) == count * LARGEST_BYTES)


_CASES: dict[str, tuple[str, int, Callable[[Namespace, headrace.Client, Child, int], bool]]] = {
    "signals": ("signals of 880 KB that nothing awaits", 900, _signals),
    "starts": ("starts of 880 KB", 700, _starts),
    "journals": ("runs with journals of 10 MB, waking together", 250, _journals),
    "documents": ("starts of 32 MB", 30, _documents),
    "replay": ("results of 32 MB in one run, which is then replayed", 30, _long_replays),
}


def run(results: Results, times: list[float], cases: list[str]) -> None:
    figures = {}
    with services() as on:
        for factor in times:
            for what, usual, load in (_CASES[name] for name in cases):
                count, began = round(usual * factor), time.monotonic()
                with (
                    namespace(on) as space,
                    worker(APP, space) as child,
                    headrace.Client(**space.settings) as client,
                    PeakMemory(child.pid, 0.02) as memory,
                ):
                    if not load(space, client, child, count):
                        raise BenchmarkError(f"a wrong result with {what}")
                seconds = time.monotonic() - began
                print(f"{count:,} {what}: peak {memory.peak_mb:.0f} MB (target: under {TARGET_MB}), in {seconds:.0f} s")
                figures[f"{count} {what}"] = {"peak_mb": memory.peak_mb, "seconds": seconds}
                results.save(cases=figures)
