"""How long a quiet workspace's runs take, one at a time."""

import time
from collections.abc import Callable

import headrace
from benchmarks.measure import percentile
from benchmarks.processes import BenchmarkError


def latency(client: headrace.Client, seconds: float, is_over: Callable[[], bool] = lambda: False) -> dict[str, float]:
    times_ms: list[float] = []
    deadline = time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline and not is_over():
        if client.start("on_threads", len(times_ms), workspace="quiet").result(300) != len(times_ms) + 3:
            raise BenchmarkError("a quiet run has a wrong result")
        times_ms.append((time.perf_counter() - began) * 1000)
    return {
        "runs": len(times_ms),
        "p50_ms": percentile(times_ms, 0.5),
        "p99_ms": percentile(times_ms, 0.99),
        "max_ms": max(times_ms),
    }
