"""DBOS on PostgreSQL: through a queue, which like Kafka accepts work for later, and by direct calls."""

import asyncio
import pickle
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import sqlalchemy
from dbos import DBOSClient, EnqueueOptions

from benchmarks import tools
from benchmarks.engines.base import Engine
from benchmarks.engines.dbos_app import KEYED_QUEUE, QUEUE, READY, VERSION, WAITING_QUEUE, is_async
from benchmarks.engines.postgresql import start_postgresql
from benchmarks.processes import Child
from benchmarks.workloads import SIGNAL, Job, Workload, approval, entity_id, lock_key

_ENQUEUED_TOGETHER = 20
_FINISHED = sqlalchemy.text(
    "SELECT count(*) FROM dbos.workflow_status WHERE workflow_uuid BETWEEN :first AND :last"
    " AND status IN ('SUCCESS', 'ERROR') AND name != 'middle'"
)
_PAST_FIRST_STEP = sqlalchemy.text(
    "SELECT count(DISTINCT workflow_uuid) FROM dbos.operation_outputs WHERE workflow_uuid BETWEEN :first AND :last"
)
_KEY_OF = {"keyed": lock_key, "entity-updates": entity_id}


class _Dbos(Engine):
    mode: str

    async def start(self) -> None:
        self._url, server = await start_postgresql(self.cleanup, self.directory)
        self.servers = {"postgresql": [server.pid]}
        command = [sys.executable, "-m", "benchmarks.engines.dbos_app", self.mode, self._url]
        for number in range(self.processes or 2):
            self.workers.append(self.spawn(f"dbos-{number}", command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            self.workers[-1].wait_for_log(READY)
        self.versions = {"dbos": version("dbos"), "postgresql": tools.POSTGRESQL_VERSION}


class DbosQueued(_Dbos):
    mode = "queued"

    async def start(self) -> None:
        await super().start()
        self._client = await asyncio.to_thread(DBOSClient, system_database_url=self._url)
        self._sql = sqlalchemy.create_engine(self._url)
        self.cleanup.callback(self._client.destroy)
        self.cleanup.callback(self._sql.dispose)
        with self._sql.begin() as connection:
            connection.execute(sqlalchemy.text("CREATE TABLE counters (id text PRIMARY KEY, count bigint)"))

    def _enqueue(self, connection: sqlalchemy.Connection, workload: Workload, job: Job) -> None:
        options = EnqueueOptions(
            workflow_name="concurrent" if is_async(workload) else "blocking",
            queue_name=WAITING_QUEUE if workload.shape == "late-signal" else QUEUE,
            workflow_id=job.id,
            app_version=VERSION,
        )
        if key_of := _KEY_OF.get(workload.shape):
            options["queue_name"], options["queue_partition_key"] = KEYED_QUEUE, key_of(job.value)
        self._client.enqueue_in_transaction(connection, options, workload.name, job.value)

    def _write(self, workload: Workload, jobs: Sequence[Job], start: bool, signal: bool) -> None:
        for first in range(0, len(jobs), _ENQUEUED_TOGETHER):
            with self._sql.begin() as connection:
                for job in jobs[first : first + _ENQUEUED_TOGETHER]:
                    if start:
                        self._enqueue(connection, workload, job)
                    if signal:
                        self._client.send_in_transaction(connection, job.id, approval(job), SIGNAL)

    async def _reach(self, count: sqlalchemy.TextClause, jobs: Sequence[Job]) -> None:
        ids = {"first": jobs[0].id, "last": jobs[-1].id}
        with self._sql.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            await self.poll(lambda: connection.execute(count, ids).scalar_one(), len(jobs))

    async def start_waiting(self, workload: Workload, jobs: Sequence[Job]) -> None:
        await asyncio.to_thread(self._write, workload, jobs, start=True, signal=False)
        await self._reach(_PAST_FIRST_STEP, jobs)

    async def submit(self, workload: Workload, jobs: Sequence[Job]) -> None:
        start = workload.shape != "late-signal"
        await asyncio.to_thread(self._write, workload, jobs, start=start, signal=workload.signalled)

    async def wait(self, workload: Workload, jobs: Sequence[Job]) -> None:
        await self._reach(_FINISHED, jobs)

    async def results(self, jobs: Sequence[Job]) -> Sequence[object]:
        runs = await self._client.list_workflows_async(workflow_ids=[job.id for job in jobs], load_input=False)
        return [run.error or run.output for run in sorted(runs, key=lambda run: run.workflow_id)]

    async def one(self, workload: Workload, job: Job) -> object:
        await self.submit(workload, [job])
        handle: Any = await self._client.retrieve_workflow_async(job.id)
        return await handle.get_result(polling_interval_sec=0.005)


class DbosDirect(_Dbos):
    mode = "direct"
    holds_backlog = False

    @staticmethod
    def _call(worker: Child, workload: Workload, jobs: Sequence[Job]) -> list[object]:
        assert worker.process.stdin and worker.process.stdout
        pickle.dump((workload, jobs), worker.process.stdin)
        worker.process.stdin.flush()
        try:
            return list(pickle.load(worker.process.stdout))
        except EOFError:
            raise worker.failure("stopped") from None

    async def submit(self, workload: Workload, jobs: Sequence[Job]) -> None:
        size = -(-len(jobs) // len(self.workers))
        shares = zip(self.workers, (jobs[first : first + size] for first in range(0, len(jobs), size)), strict=False)
        self._calls = asyncio.gather(
            *(asyncio.to_thread(self._call, child, workload, share) for child, share in shares)
        )

    async def wait(self, workload: Workload, jobs: Sequence[Job]) -> None:
        await self._calls

    async def results(self, jobs: Sequence[Job]) -> Sequence[object]:
        return [result for share in await self._calls for result in share]
