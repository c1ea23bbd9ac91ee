"""Sending orders, reading the backlog, and copying waiting runs in bulk."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.services import Namespace
from headrace.broker.kafka import KafkaBroker
from headrace.model.settings import load_settings

_CLONES_AT_ONCE = 50_000


async def send_orders(client: headrace.AsyncClient, numbers: range) -> list[headrace.AsyncRun[Any]]:
    """Each is a start, a step and a signal."""
    runs: list[headrace.AsyncRun[Any]] = await client.start_many("order", numbers)
    await asyncio.gather(*(run.signal("paid", 10) for run in runs))
    return runs


async def check_orders(runs: Sequence[headrace.AsyncRun[Any]]) -> None:
    """`runs` were sent for the numbers from 0 up."""
    for first in range(0, len(runs), 200):
        results = await asyncio.gather(*(run.result(60) for run in runs[first : first + 200]))
        if results != [number + 11 for number in range(first, first + len(results))]:
            raise BenchmarkError("an order has a wrong result")


async def until(count: Callable[[], int], total: int, patience_seconds: float = 60) -> None:
    done, progressed_at = 0, time.monotonic()
    while (now_done := await asyncio.to_thread(count)) < total:
        if now_done > done:
            done, progressed_at = now_done, time.monotonic()
        elif time.monotonic() - progressed_at > patience_seconds:
            raise BenchmarkError(f"stuck at {done:,} of {total:,} runs")
        await asyncio.sleep(0.25)


class Backlog:
    """LAG from Kafka's offsets and DUE from stored runs."""

    def __init__(self, space: Namespace) -> None:
        self._space = space
        self._broker = KafkaBroker(load_settings(**space.settings))

    async def lag(self) -> int:
        return sum(each.lag for each in await self._broker.lag(ages=False))

    async def due(self) -> int:
        where = {"due": {"$lte": time.time_ns() // 1_000_000}}
        return await asyncio.to_thread(self._space.database.runs.count_documents, where, hint="due")

    async def close(self) -> None:
        await self._broker.close()


def clone(space: Namespace, run_id: str, count: int) -> None:
    """The server copies a waiting run's head and journal. The copies' ids are its own and ten digits."""
    key, database = f"default/{run_id}", space.database
    suffix = {"$toString": {"$add": ["$number", 10**9]}}
    head = {name: {"$concat": [f"${name}", suffix]} for name in ("_id", "run_id", "order")}
    page = {"_id": {"$concat": [key, suffix, {"$substrBytes": ["$_id", len(key), -1]}]}}
    for first in range(0, count, _CLONES_AT_ONCE):
        for collection, where, fields in (("journal", {"$gt": f"{key}/", "$lt": f"{key}0"}, page), ("runs", key, head)):
            database[collection].aggregate(
                [
                    {"$match": {"_id": where}},
                    {"$set": {"number": {"$range": [first, min(count, first + _CLONES_AT_ONCE)]}}},
                    {"$unwind": "$number"},
                    {"$set": fields},
                    {"$unset": "number"},
                    {"$merge": {"into": collection, "whenMatched": "fail"}},
                ]
            )
