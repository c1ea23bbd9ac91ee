"""A flow's rate beside Python's, and a quiet tenant's latency while another's flows pass every limit."""

import statistics
from argparse import ArgumentParser
from collections import Counter
from contextlib import suppress
from multiprocessing.synchronize import Event
from typing import Any

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._flows_app import APP
from benchmarks.scenarios._sender import sending
from benchmarks.scenarios._tenant_latency import latency
from benchmarks.scenarios._tenant_load import drain, limits
from benchmarks.services import Services, namespace, services, worker

_WORKSPACES = 20
_THREE_CALLS = {
    "name": "as-flow",
    "steps": [
        {"id": name, "call": {"step": "echo", "input": f"${{{{ {before} + 1 }}}}"}}
        for name, before in (("a", "input"), ("b", "steps.a"), ("c", "steps.b"))
    ],
    "result": "${{ steps.c }}",
}


def _loop(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"while": {"when": "index < 1000", "max": 1000, "steps": list(steps)}}


def _doubled(times: int) -> str:
    return "['aaaaaaaaaa']" + ".map(x, x + x + x + x)" * (times // 2) + "[0]"


_COSTLY: dict[str, list[dict[str, Any]]] = {
    "memory": [{"set": f"${{{{ size({_doubled(30)}) }}}}"}],
    "time": [{"set": f"${{{{ [{_doubled(21)}].map(s, lists.range(9000).filter(i, s.matches('a+b'))) }}}}"}],
    "rounds": [{"while": {"when": True, "max": 1000, "steps": [{"set": 1}]}}],
    "steps": [_loop(_loop({"set": "${{ index + 1 }}"}))],
    "value": [_loop({"set": ["${{ previous }}"] * 20})],
    "values": [{"id": "a", "set": ["x"] * 5000}, _loop({"set": ["${{ steps.a }}"] * 20})],
    "sub-processes": [{"for_each": {"items": [0] * 200, "concurrency": 10, "steps": [{"flow": {"name": "leaf"}}]}}],
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=8000, help="the backlog that each sample drains")
    parser.add_argument("--repeats", type=int, default=3, help="samples of each kind, taken in turns")
    parser.add_argument("--seconds", type=float, default=25, help="how long the costly flows run")


def run(results: Results, runs: int, repeats: int, seconds: float) -> None:
    with services() as on:
        if repeats:
            results.save(runs_per_second=_rates(on, runs, repeats))
        if seconds:
            results.save(latency=_latencies(on, seconds))


def _rates(on: Services, runs: int, repeats: int) -> dict[str, float]:
    with (
        namespace(on) as space,
        worker(APP, space, environment=limits("unlimited")) as child,
        headrace.Client(**space.settings) as client,
    ):
        for number in range(_WORKSPACES):
            client.flows.publish(_THREE_CALLS, workspace=f"w{number}")
        # The first round warms the worker.
        rounds = [
            {
                name: drain(on, space, child, name, 0, runs=size, workspaces=_WORKSPACES)
                for name in ("in_python", "as-flow")
            }
            for size in (min(runs, 1000), *[runs] * repeats)
        ][1:]
        for each in rounds[-1].values():
            if client.run(f"{each['first']:08}", workspace=f"w{each['first'] % _WORKSPACES}").result(10) != 3:
                raise BenchmarkError("a run has a wrong result")
    rates = {name: statistics.median(each[name]["runs_per_second"] for each in rounds) for name in rounds[0]}
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} runs/s; CPU ms a run {rounds[-1][name]['cpu_ms_per_run']}")
    print(f"the flow has {rates['as-flow'] / rates['in_python']:.0%} of Python's rate (target: 50%)")
    return rates


def _latencies(on: Services, seconds: float) -> dict[str, dict[str, float]]:
    with (
        namespace(on) as space,
        worker(APP, space, environment=limits("unlimited")),
        headrace.Client(**space.settings) as client,
    ):
        for name, steps in {"leaf": [{"set": 1}] * 100, **_COSTLY}.items():
            client.flows.publish({"name": name, "steps": steps}, workspace="costly")
        latency(client, 2)
        figures = {"idle": latency(client, seconds / 4)}
        with sending("the costly flows", _start_again_and_again, space.settings):
            figures["costly flows"] = latency(client, seconds)
        heads = space.database.runs.find({"workspace": "costly", "parent": None})
        passed = Counter(each["workflow"] for each in heads if each.get("error", {}).get("code") == "LIMIT_EXCEEDED")
    if missing := _COSTLY.keys() - passed.keys():
        raise BenchmarkError(f"these flows did not pass their limits: {sorted(missing)}")
    for name, each in figures.items():
        ratio = each["p99_ms"] / figures["idle"]["p50_ms"]
        print(f"{name}: p50 {each['p50_ms']:.1f} ms, p99 {each['p99_ms']:.1f} ms, {ratio:.1f} of idle p50 (target 10)")
    print(f"runs that passed a limit: {dict(passed)}")
    return figures


def _start_again_and_again(settings: dict[str, Any], stop: Event) -> None:
    with headrace.Client(**settings) as client:
        runs = {name: client.start(name, workspace="costly") for name in _COSTLY}
        while not stop.wait(0.1):
            runs |= {
                name: client.start(name, workspace="costly")
                for name, its in runs.items()
                if its.describe().status.finished
            }
        for each in runs.values():
            with suppress(headrace.RunFailed):
                each.result(120)
