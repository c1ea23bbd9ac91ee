"""What a worker costs with nothing to do, and how long `headrace --help` takes."""

import subprocess
import sys
import time
from argparse import ArgumentParser
from statistics import median

import headrace
from benchmarks.processes import Meter, PeakMemory
from benchmarks.results import Results
from benchmarks.scenarios._fleet_app import APP
from benchmarks.scenarios._fleet_load import WORKFLOW
from benchmarks.services import namespace, services, worker

_SETTLE_SECONDS = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=30, help="how long to watch")


def _help_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "headrace", "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def run(results: Results, seconds: float) -> None:
    help_ms = median(_help_seconds() for _ in range(7)) * 1000
    with services() as on, namespace(on) as space, worker(APP, space) as child:
        with headrace.Client(**space.settings) as client:
            client.start(WORKFLOW, 0).result(timeout=60)
        time.sleep(_SETTLE_SECONDS)
        with PeakMemory(child.pid, 1) as memory, Meter({"worker": [child.pid], **on.components}) as meter:
            time.sleep(seconds)
        child.check()
    percent = {name: 100 * used / meter.seconds for name, used in meter.cpu_seconds.items() if name != "client"}
    print(f"idle worker: {percent['worker']:.1f}% of a core (target: under 2%), {memory.peak_mb:.0f} MB (under 200)")
    for name in on.components:
        print(f"idle {name}: {percent[name]:.1f}% of a core")
    print(f"headrace --help: {help_ms:.0f} ms (target: under 300)")
    results.save(seconds=seconds, percent_of_a_core=percent, peak_mb=memory.peak_mb, help_ms=help_ms)
