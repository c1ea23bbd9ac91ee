"""Headrace with its default settings, through its public client."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import headrace
from benchmarks.engines.base import Engine, in_flight
from benchmarks.services import namespace, worker
from benchmarks.workloads import SIGNAL, Job, Workload, approval

_CHUNK = 1000
_RESULT_SECONDS = 60


class Headrace(Engine):
    suffix = ""

    async def start(self) -> None:
        assert self.services
        self._space = self.cleanup.enter_context(namespace(self.services))
        arguments = ["--processes", str(self.processes)] if self.processes else []
        app = "benchmarks.engines.headrace_app:app"
        self.workers = [self.cleanup.enter_context(worker(app, self._space, arguments=arguments))]
        self._client = await self.cleanup.enter_async_context(headrace.AsyncClient(**self._space.settings))
        self._submitted_at = 0.0
        self._runs: dict[str, Any] = {}
        self.versions = {
            "headrace": version("headrace"),
            "mongodb": self._space.database.client.server_info()["version"],
        }

    async def submit(self, workload: Workload, jobs: Sequence[Job]) -> None:
        name = workload.name + self.suffix
        self._submitted_at = time.time()
        self._runs = {}
        for first in range(0, len(jobs), _CHUNK):
            chunk = jobs[first : first + _CHUNK]
            runs = await self._client.start_many(name, [job.value for job in chunk], lane="main")
            self._runs.update(zip((job.id for job in chunk), runs, strict=True))
            if workload.shape == "order":
                await in_flight(_CHUNK, lambda job: self._runs[job.id].signal(SIGNAL, approval(job)), chunk)

    async def wait(self, workload: Workload, jobs: Sequence[Job]) -> None:
        name = workload.name + self.suffix
        await self.poll(lambda: self._space.count(name, since_seconds=self._submitted_at), len(jobs))

    async def results(self, jobs: Sequence[Job]) -> Sequence[object]:
        return await in_flight(_CHUNK, lambda job: self._runs[job.id].result(timeout=_RESULT_SECONDS), jobs)

    async def one(self, workload: Workload, job: Job) -> object:
        run = await self._client.start(workload.name + self.suffix, job.value)
        if workload.shape == "order":
            await run.signal(SIGNAL, approval(job))
        return await run.result(timeout=_RESULT_SECONDS)


class HeadraceDef(Headrace):
    suffix = "-def"
