"""The stream benchmarks on DBOS: the worker, which also starts what it reads on stdin, and its callers."""

import asyncio
import copy
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from subprocess import PIPE
from typing import Self

from dbos import DBOS, DBOSClient, EnqueueOptions, SetWorkflowID

from benchmarks import tools
from benchmarks.engines.postgresql import start_postgresql
from benchmarks.processes import Child
from benchmarks.scenarios._stream_work import Stage, chunks_of

_NAME = "bench"
_READY = "serving the benchmark"
_PATIENCE_SECONDS = 120
_QUEUE_POLL_SECONDS = 0.02
_RESULT_POLL_SECONDS = 0.005


def _perform(stage: Stage) -> int:
    count = 0
    for chunk in chunks_of(stage, partial(DBOS.read_stream, DBOS.workflow_id, timeout_seconds=_PATIENCE_SECONDS)):
        DBOS.write_stream(stage.name, chunk)
        count += 1
    DBOS.close_stream(stage.name)
    return count


@DBOS.step()
async def perform(stage: Stage) -> int:
    """One thread for the whole step is faster than `write_stream_async`, which takes one for each chunk."""
    return await asyncio.to_thread(_perform, stage)


@DBOS.workflow(name="concurrent")
async def concurrent(stages: list[Stage]) -> list[int]:
    return await asyncio.gather(*map(perform, stages))


_perform_blocking = DBOS.step()(_perform)


@DBOS.workflow(name="alone")
def alone(stages: list[Stage]) -> list[int]:
    """DBOS's `def` workflows are its faster kind, but their steps cannot overlap."""
    return [_perform_blocking(*stages)]


def _workflow_for(stages: list[Stage]) -> Callable[..., object]:
    return alone if len(stages) == 1 else concurrent


class DbosStreams:
    """The worker starts a workflow itself, with no queue between. Readers are woken by LISTEN/NOTIFY."""

    _is_queued = False

    def __init__(self, cleanup: ExitStack) -> None:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="headrace-bench-")))
        url, _ = asyncio.run(start_postgresql(cleanup, directory))
        command = [sys.executable, "-m", __name__, url]
        self._worker = cleanup.enter_context(Child(command, directory / "dbos.log", stdin=PIPE, stdout=PIPE))
        self._worker.wait_for_log(_READY)
        self._client = DBOSClient(system_database_url=url, use_listen_notify=True, system_database_pool_size=20)
        cleanup.callback(self._client.destroy)
        self.versions = {"dbos": version("dbos"), "postgresql": tools.POSTGRESQL_VERSION}

    def queued(self) -> Self:
        """The same worker through a queue, which like Kafka accepts work for later."""
        other = copy.copy(self)
        other._is_queued = True
        return other

    def start(self, run_id: str, stages: list[Stage]) -> Callable[[], object]:
        if self._is_queued:
            name = _workflow_for(stages).__name__
            options = EnqueueOptions(workflow_name=name, queue_name=_NAME, workflow_id=run_id, app_version=_NAME)
            self._client.enqueue(options, stages)
        else:
            process = self._worker.process
            assert process.stdin and process.stdout
            pickle.dump((run_id, stages), process.stdin)
            process.stdin.flush()
            if not process.stdout.readline():
                raise self._worker.failure("stopped")
        return lambda: self._client.retrieve_workflow(run_id).get_result(polling_interval_sec=_RESULT_POLL_SECONDS)

    def read(self, run_id: str, name: str) -> Iterator[str]:
        return self._client.read_stream(run_id, name, timeout_seconds=_PATIENCE_SECONDS)


def _serve(url: str) -> None:
    config = {"name": _NAME, "system_database_url": url, "application_version": _NAME}
    DBOS(config=config | {"enable_otlp": False, "log_level": "WARNING"})
    DBOS.launch()
    DBOS.register_queue(_NAME, polling_interval_sec=_QUEUE_POLL_SECONDS)
    print(_READY, file=sys.stderr, flush=True)
    while True:
        run_id, stages = pickle.load(sys.stdin.buffer)
        with SetWorkflowID(run_id):
            DBOS.start_workflow(_workflow_for(stages), stages)
        print(run_id, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
