"""Open readers of server-sent events on one server: time from write to reader, MongoDB's reads, and stalled readers."""

import asyncio
import gc
import re
import resource
import time
from argparse import ArgumentParser
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import uvloop

import headrace
from benchmarks.processes import HOST, BenchmarkError, Meter, PeakMemory, rss_mb
from benchmarks.results import Results
from benchmarks.scenarios._http_server import Server, server
from benchmarks.scenarios._readers_app import APP
from benchmarks.services import Namespace, namespace, services, worker

TARGET_MS = 100
_VALUE = re.compile(rb'"value":([\d.]+)}')
_STALL_SECONDS = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--readers", type=int, default=1000)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 100, 1000], help="to spread the readers over")
    parser.add_argument("--rate", type=float, default=20, help="chunks a second in each stream")
    parser.add_argument("--total-rate", type=float, default=1000, help="the most chunks a second in all streams")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--stalled-mb", type=int, default=50, help="the stream that stalled readers ask for")


class _Reader(asyncio.Protocol):
    """It only notes what came when, and parses afterwards, so that it takes little of the shared cores."""

    def __init__(self, path: str, stalls: bool) -> None:
        loop = asyncio.get_running_loop()
        self.arrivals: list[tuple[float, bytes]] = []
        self.answered, self.closed = loop.create_future(), loop.create_future()
        self._path, self._stalls = path, stalls

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        transport.write(f"GET {self._path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n".encode())

    def data_received(self, data: bytes) -> None:
        self.arrivals.append((time.monotonic(), data))
        if not self.answered.done():
            self.answered.set_result(data)
            if self._stalls:
                self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    def delays(self, expected: int) -> list[float]:
        written, delays, rest = [], [], b""
        for arrived, data in self.arrivals:
            whole, _, rest = (rest + data).rpartition(b"\n")
            written += (times := [float(each) for each in _VALUE.findall(whole)])
            delays += (arrived - each for each in times)
        if len(written) != expected or written != sorted(set(written)):
            raise BenchmarkError(f"a reader got {len(written)} chunks, and not each of {expected} once and in order")
        return delays


@asynccontextmanager
async def _reading(
    target: Server, runs: Sequence[headrace.AsyncRun[None]], count: int, *, stall: bool = False
) -> AsyncIterator[list[_Reader]]:
    """Each reader has an address of its own."""

    async def connect(run: headrace.AsyncRun[None]) -> None:
        reader = _Reader(urlsplit(await run.stream_url("tokens")).path, stall)
        await asyncio.get_running_loop().create_connection(lambda: reader, HOST, target.port)
        readers.append(reader)
        if not (answer := await reader.answered).startswith(b"HTTP/1.1 200"):
            raise BenchmarkError(f"a reader was answered with {answer.decode()}")

    readers: list[_Reader] = []
    # A collection in this process would count as the server's delay.
    gc.disable()
    try:
        for first in range(0, count, 50):
            await asyncio.gather(*(connect(runs[each % len(runs)]) for each in range(first, min(first + 50, count))))
        yield readers
    finally:
        gc.enable()
        for reader in readers:
            reader.transport.abort()


def _client(space: Namespace, target: Server) -> headrace.AsyncClient:
    return headrace.AsyncClient(**space.settings, public_url=f"http://{HOST}:{target.port}")


def _reads(space: Namespace) -> int:
    """Of all of MongoDB's clients, the worker too."""
    counters = space.database.client.admin.command("serverStatus")["opcounters"]
    return int(counters["query"] + counters["getmore"])


async def _live(
    space: Namespace, target: Server, meter: Meter, readers: int, streams: int, rate: float, seconds: float
) -> dict[str, float]:
    count = max(1, round(rate * seconds))
    async with _client(space, target) as client:
        runs = [client.run(f"{time.time_ns()}-{number}") for number in range(streams)]
        async with _reading(target, runs, readers) as opened, asyncio.timeout(seconds + 300):
            before = _reads(space)
            with meter:
                await asyncio.gather(*(client.start("timed", (count, rate), run_id=run.id) for run in runs))
                await asyncio.gather(*(reader.closed for reader in opened))
            reads = _reads(space) - before
    delays = sorted(delay for reader in opened for delay in reader.delays(count))
    p50, p99 = (delays[int(len(delays) * share)] * 1000 for share in (0.5, 0.99))
    cores = {f"{name}_cores": used / meter.seconds for name, used in meter.cpu_seconds.items()}
    return {"rate": rate, "p50_ms": p50, "p99_ms": p99, "reads_per_second": reads / meter.seconds, **cores}


async def _stalled(space: Namespace, target: Server, readers: int, megabytes: int) -> dict[str, float]:
    async with _client(space, target) as client:
        run = await client.start("bulky", megabytes)
        await run.result(600)
        before = rss_mb(target.pid)
        with PeakMemory(target.pid) as memory:
            async with _reading(target, [run], readers, stall=True):
                await asyncio.sleep(_STALL_SECONDS)
    return {"before_mb": before, "peak_mb": memory.peak_mb}


def run(
    results: Results, readers: int, streams: list[int], rate: float, total_rate: float, seconds: float, stalled_mb: int
) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < readers + 256:
        resource.setrlimit(resource.RLIMIT_NOFILE, (readers + 256, hard))
    live = {}
    roomy = {"HEADRACE_MAX_IN_FLIGHT": str(max(1000, 4 * readers))}
    with (
        services() as on,
        namespace(on) as space,
        worker(APP, space, environment=roomy) as child,
        server(space, "--operator") as target,
    ):
        meter = Meter({"server": [target.pid], "worker": [child.pid], **on.components})
        uvloop.run(_live(space, target, meter, 10, 10, rate, 1))  # Warms every process.
        for spread in (min(each, readers) for each in streams):
            each_rate = min(rate, total_rate / spread)
            live[spread] = got = uvloop.run(_live(space, target, meter, readers, spread, each_rate, seconds))
            print(
                f"{readers:,} readers of {spread:,} streams, {each_rate:g} chunks/s in each: "
                f"p50 {got['p50_ms']:.0f} ms, p99 {got['p99_ms']:.0f} ms (target: under {TARGET_MS}); "
                f"{got['reads_per_second']:,.0f} MongoDB reads/s; the server took {got['server_cores']:.2f} cores"
            )
        stalled = uvloop.run(_stalled(space, target, readers, stalled_mb))
        print(
            f"{readers:,} stalled readers of a stream of {stalled_mb} MB: "
            f"the server went from {stalled['before_mb']:.0f} MB to at most {stalled['peak_mb']:.0f} MB, "
            f"{(stalled['peak_mb'] - stalled['before_mb']) * 1000 / readers:,.0f} KB for each"
        )
    results.save(readers=readers, target_ms=TARGET_MS, live=live, stalled=stalled)
