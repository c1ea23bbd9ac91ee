"""Streams beside DBOS's: the first chunk, 10,000 small chunks, a pipeline, ten at once, and fan-out with fan-in.

Each engine has one worker process, and the readers are in this one. On both, a chunk is on disk before a reader has
it and before its step's result is. DBOS commits each chunk before `write_stream` returns, and Headrace batches them.
A sample lasts from the call that starts the run until the readers are at the end and the run's result is known.
"""

import statistics
import time
import uuid
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._stream_work import WIDTH, Case, Stage, cases

NEEDS_PEERS = True
TARGET_TIMES = 20
_FIRST_CHUNKS_PER_REPEAT = 15
_WARM_UP_SCALE = 0.03
# An engine that has spent this long on a case is not sampled again.
_ENOUGH_SECONDS = 15
# A start should not always meet the same moment of a poll.
_PAUSES_SECONDS = (0.05, 0.057, 0.064, 0.071, 0.078, 0.085, 0.092)


class Engine(Protocol):
    def start(self, run_id: str, stages: list[Stage]) -> Callable[[], object]:
        """Returns what waits for the run's result."""

    def read(self, run_id: str, name: str) -> Iterator[str]: ...


class Sample(NamedTuple):
    first_seconds: float
    seconds: float


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=list(cases()), default=list(cases()))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a multiple of the number of chunks")


def sample(engine: Engine, case: Case, readers: ThreadPoolExecutor) -> Sample:
    """Raises BenchmarkError unless each reader got exactly its chunks, in order."""
    run_id = uuid.uuid4().hex

    def read(name: str) -> tuple[float, list[str]]:
        chunks = engine.read(run_id, name)
        first = next(chunks, None)
        return time.perf_counter(), [] if first is None else [first, *chunks]

    began = time.perf_counter()
    result = engine.start(run_id, case.stages)
    firsts, streams = zip(*readers.map(read, case.outputs), strict=True)
    counts = result()
    seconds = time.perf_counter() - began
    expected = {stage.name: case.expected(stage.name) for stage in case.stages}
    if counts != list(map(len, expected.values())):
        raise BenchmarkError(f"{case.about}: the steps of {type(engine).__name__} wrote {counts} chunks")
    for name, chunks in zip(case.outputs, streams, strict=True):
        if chunks != expected[name]:
            raise BenchmarkError(
                f"{case.about}: the {len(chunks)} chunks of {name} on {type(engine).__name__} are wrong"
            )
    return Sample(min(firsts) - began, seconds)


def _in_turn(engines: dict[str, Engine], case: Case, repeats: int) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {name: [] for name in engines}
    with ThreadPoolExecutor(WIDTH) as readers:
        for repeat in range(repeats):
            for name, engine in engines.items():
                if sum(each.seconds for each in samples[name]) < _ENOUGH_SECONDS:
                    time.sleep(_PAUSES_SECONDS[repeat % len(_PAUSES_SECONDS)])
                    samples[name].append(sample(engine, case, readers))
    return samples


def run(results: Results, only: list[str], repeats: int, scale: float) -> None:
    from benchmarks.scenarios._stream_app import HeadraceStreams
    from benchmarks.scenarios._stream_dbos import DbosStreams

    if repeats < 1 or not scale > 0:
        raise BenchmarkError("--repeats and --scale must be above zero")
    figures = {}
    with ExitStack() as cleanup:
        own, dbos = HeadraceStreams(cleanup), DbosStreams(cleanup)
        for name in only:
            case, is_latency = cases(scale)[name], name == "first-chunk"
            engines: dict[str, Engine] = {"Headrace": own, "DBOS direct": dbos}
            engines |= {"DBOS queued": dbos.queued()} if is_latency else {}
            _in_turn(engines, cases(scale * _WARM_UP_SCALE)[name], 3)
            samples = _in_turn(engines, case, repeats * (_FIRST_CHUNKS_PER_REPEAT if is_latency else 1))
            times_ms = {
                engine: [1000 * (each.first_seconds if is_latency else each.seconds) for each in taken]
                for engine, taken in samples.items()
            }
            medians = {engine: statistics.median(times) for engine, times in times_ms.items()}
            ratios = {
                engine: median / medians["Headrace"] for engine, median in medians.items() if engine != "Headrace"
            }
            print(f"{case.about}: the median (least to most, samples)")
            for engine, times in times_ms.items():
                line = (
                    f"  {engine:<12}{medians[engine]:>8,.0f} ms ({min(times):,.0f} to {max(times):,.0f}, {len(times)})"
                )
                if engine in ratios:
                    line += f"; Headrace has {ratios[engine]:.2f} times its speed"
                    line += f" (target: {TARGET_TIMES})" if name == "small-chunks" else ""
                print(line, flush=True)
            figures[name] = {"about": case.about, "samples_ms": times_ms, "median_ms": medians, "speed_ratio": ratios}
            results.save(versions=own.versions | dbos.versions, cases=figures)
