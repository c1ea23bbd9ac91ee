"""Child processes of a benchmark: starting and ending them, and sampling their CPU and memory."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from headrace.stack.server import free_port

ROOT = Path(__file__).parent.parent
HOST = "127.0.0.1"


class BenchmarkError(Exception):
    """A measurement could not be made, or a result was wrong."""


def tree(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


class Child:
    """A process whose output goes to a log file. Leaving the `with` kills it and its descendants."""

    def __init__(
        self, command: Sequence[object], log: Path, environment: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            defaults: dict[str, Any] = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [str(part) for part in command], env={**os.environ, **(environment or {})}, **defaults | options
            )
        self.pid = self.process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            for process in tree(self.pid):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{self.log.stem} {what}:\n{self.log.read_text(errors='replace')[-3000:]}")

    def check(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"exited with status {self.process.returncode}")

    def wait_until(self, ready: Callable[[], object], timeout_seconds: float = 90) -> None:
        deadline = time.monotonic() + timeout_seconds
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready in {timeout_seconds:g} s")
            time.sleep(0.1)

    def wait_for_log(self, text: str) -> None:
        self.wait_until(lambda: text in self.log.read_text(errors="replace"))


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for _ in range(count):
        ports.append(free_port(ports))
    return ports


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def frozen(pids: Sequence[int]) -> Iterator[None]:
    """Suspend workers so that a backlog builds up. They go on warm, with no start-up in the timing."""
    processes = [process for pid in pids for process in tree(pid)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and its descendants, living or reaped."""
    total = 0.0
    for process in tree(pid):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def rss_mb(pid: int) -> float:
    total = 0
    for process in tree(pid):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


class Meter:
    """Wall time, and CPU time per component, inside a `with`. This process is the component `client`."""

    def __init__(self, components: Mapping[str, Sequence[int]]) -> None:
        self._components = components
        self.seconds = 0.0
        self.cpu_seconds: dict[str, float] = {}

    def _read(self) -> dict[str, float]:
        return {name: sum(map(cpu_seconds, pids)) for name, pids in self._components.items()}

    def __enter__(self) -> Self:
        self._before = self._read() | {"client": time.process_time()}
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start
        after = {"client": time.process_time()} | self._read()
        self.cpu_seconds = {name: after[name] - before for name, before in self._before.items()}


class PeakMemory:
    """The most resident memory, `peak_mb`, that a process and its descendants were seen to hold inside a `with`."""

    def __init__(self, pid: int, every_seconds: float = 0.2) -> None:
        self.peak_mb = rss_mb(pid)
        self._pid, self._every_seconds = pid, every_seconds
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def _sample(self) -> None:
        while not self._stop.wait(self._every_seconds):
            self.peak_mb = max(self.peak_mb, rss_mb(self._pid))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
