"""`ctx.map` over 100,000 steps and over many children, each beside a map of a tenth the size."""

import time
from argparse import ArgumentParser

import headrace
from benchmarks.processes import BenchmarkError, PeakMemory
from benchmarks.results import Results
from benchmarks.scenarios._long_app import APP
from benchmarks.services import namespace, services, worker


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=100_000, help="items in the larger map over steps")
    parser.add_argument("--children", type=int, default=20_000, help="items in the larger map over children")


def run(results: Results, steps: int, children: int) -> None:
    maps = []
    with (
        services() as on,
        namespace(on) as space,
        worker(APP, space) as child,
        headrace.Client(**space.settings) as client,
    ):
        client.start("fan_out", (10, True)).result(60)
        for kind, most in (("steps", steps), ("children", children)):
            for count in (most // 10, most):
                with PeakMemory(child.pid) as memory:
                    began = time.perf_counter()
                    total = client.start("fan_out", (count, kind == "children")).result(1800)
                    seconds = time.perf_counter() - began
                if total != count * (count + 1) // 2:
                    raise BenchmarkError(f"the map over {count:,} {kind} has a wrong result")
                print(f"{count:,} {kind}: {seconds:.1f} s, {count / seconds:,.0f} a second, {memory.peak_mb:.0f} MB")
                maps.append({"kind": kind, "items": count, "seconds": seconds, "peak_mb": memory.peak_mb})
    print("target: good for 100,000 items, so about the same rate at both sizes")
    results.save(maps=maps)
