"""What an entity's 20,000th message costs beside its 100th, and a 10,000-step run beside a 1,000-step one."""

import asyncio
import statistics
import time
from argparse import ArgumentParser
from typing import Any

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._long_app import APP
from benchmarks.services import Namespace, namespace, services, worker

_YOUNG = 100
_SIGNALS_AT_ONCE = 1000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--messages", type=int, default=20_000, help="the old entity's age")
    parser.add_argument("--steps", type=int, default=10_000, help="in the long run; the short one has a tenth")
    parser.add_argument("--samples", type=int, default=50, help="timed updates to each entity")


async def _aged(client: headrace.AsyncClient, messages: int) -> headrace.AsyncRun[Any]:
    """Signals age it in bulk. An update after each batch waits for them."""
    entity, count = await client.start("Tally"), 0
    while count < messages:
        await asyncio.gather(*(entity.signal("bump") for _ in range(min(_SIGNALS_AT_ONCE, messages - count - 1))))
        count = await entity.update("add", timeout=300)
    return entity


async def _update_ms(entity: headrace.AsyncRun[Any], expected: int) -> float:
    began = time.perf_counter()
    if (count := await entity.update("add")) != expected:
        raise BenchmarkError(f"the entity counted {count} messages instead of {expected}")
    return (time.perf_counter() - began) * 1000


async def _chain_seconds(client: headrace.AsyncClient, steps: int) -> float:
    began = time.perf_counter()
    if await (await client.start("chain", steps)).result(600) != steps:
        raise BenchmarkError("a run of many steps has a wrong result")
    return time.perf_counter() - began


async def _measure(space: Namespace, messages: int, steps: int, samples: int) -> dict[str, float]:
    async with headrace.AsyncClient(**space.settings) as client:
        old, young = await _aged(client, messages - 1), await _aged(client, _YOUNG - 1)
        pairs = [(await _update_ms(young, _YOUNG + n), await _update_ms(old, messages + n)) for n in range(samples)]
        before = await _chain_seconds(client, steps // 10)
        long = await _chain_seconds(client, steps)
        after = await _chain_seconds(client, steps // 10)
    young_ms, old_ms = map(statistics.median, zip(*pairs, strict=True))
    return {"young_ms": young_ms, "old_ms": old_ms, "short_seconds": (before + after) / 2, "long_seconds": long}


def run(results: Results, messages: int, steps: int, samples: int) -> None:
    with services() as on, namespace(on) as space, worker(APP, space):
        figures = asyncio.run(_measure(space, messages, steps, samples))
    young, old, short, long = figures.values()
    print(f"an update takes {young:.1f} ms from message {_YOUNG} on, and {old:.1f} ms from message {messages:,} on")
    print(f"ratio {old / young:.2f}; target: the same")
    print(f"{steps // 10:,} steps take {short:.2f} s, and {steps:,} take {long:.2f} s")
    print(f"ratio {long / short:.1f}; target: at most 12")
    results.save(messages=messages, steps=steps, **figures)
