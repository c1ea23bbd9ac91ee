"""Single starts a second through the HTTP API, with a key, each acknowledged by Kafka. No worker runs."""

import asyncio
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from itertools import count

import uvloop

from benchmarks.processes import HOST, BenchmarkError, Meter
from benchmarks.results import Results
from benchmarks.scenarios._http_server import Server, server
from benchmarks.services import Namespace, namespace, services
from headrace.broker.kafka import KafkaBroker
from headrace.model.messages import Start, decode_message
from headrace.model.settings import Settings
from headrace.model.topics import MAIN

TARGET = 2000
_BODY = b'{"workflow": "three_steps", "run_id": "%010d", "input": {"total": 12}}'


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=5, help="of a sample")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--connections", type=int, default=64, help="each has one request in flight")


async def _caller(target: Server, numbers: Iterator[int], until: float, latencies: list[float]) -> None:
    """HTTP by hand: a client library would take more of the shared cores than the server does."""
    request = (
        f"POST /api/v1/workspaces/acme/runs HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {target.key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(_BODY % 0)}\r\n\r\n"
    ).encode() + _BODY
    reader, writer = await asyncio.open_connection(HOST, target.port)
    try:
        while (sent := time.perf_counter()) < until:
            writer.write(request % next(numbers))
            # The first closing brace ends the answer.
            response = await reader.readuntil(b"}")
            if not response.startswith(b"HTTP/1.1 202"):
                raise BenchmarkError(f"a start was answered with {response.decode()}")
            latencies.append(time.perf_counter() - sent)
    finally:
        writer.close()


async def _load(target: Server, numbers: Iterator[int], seconds: float, connections: int) -> list[float]:
    latencies: list[float] = []
    until = time.perf_counter() + seconds
    await asyncio.gather(*(_caller(target, numbers, until, latencies) for _ in range(connections)))
    return sorted(latencies)


async def _create_topics(space: Namespace) -> None:
    broker = KafkaBroker(Settings(**space.settings))
    await broker.ensure_topics()
    await broker.close()


async def _started(space: Namespace) -> list[int]:
    broker = KafkaBroker(Settings(**space.settings))
    messages = [decode_message(record.value) async for record in broker.records(MAIN)]
    await broker.close()
    return sorted(int(str(message.run_id)) for message in messages if isinstance(message, Start))


def run(results: Results, seconds: float, repeats: int, connections: int) -> None:
    numbers, samples = count(), []
    with services() as on, namespace(on) as space:
        uvloop.run(_create_topics(space))
        with server(space, "--workspace", "acme") as target:
            uvloop.run(_load(target, numbers, seconds, connections))  # Warms Kafka's JVM.
            for _ in range(repeats):
                with Meter({"server": [target.pid], **on.components}) as meter:
                    latencies = uvloop.run(_load(target, numbers, seconds, connections))
                cpu = {name: round(used / len(latencies) * 1e6) for name, used in meter.cpu_seconds.items()}
                p50, p99 = (latencies[int(len(latencies) * share)] * 1000 for share in (0.5, 0.99))
                rate = len(latencies) / meter.seconds
                samples.append({"per_second": rate, "p50_ms": p50, "p99_ms": p99, "cpu_microseconds": cpu})
                print(f"{rate:,.0f} starts/s; p50 {p50:.1f} ms, p99 {p99:.1f} ms; CPU microseconds a start: {cpu}")
        # The server has been killed, so whatever it had not handed over would be missing.
        if uvloop.run(_started(space)) != list(range(accepted := next(numbers))):
            raise BenchmarkError(f"Kafka does not hold each of the {accepted:,} accepted starts exactly once")
    median = statistics.median(sample["per_second"] for sample in samples)
    print(f"median {median:,.0f} starts/s over {connections} connections; target: {TARGET:,}")
    print(f"Kafka holds each of the {accepted:,} accepted starts once")
    results.save(per_second=median, target=TARGET, connections=connections, samples=samples)
