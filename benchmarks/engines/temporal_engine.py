"""Temporal's development server on SQLite. It is not Temporal's production set-up."""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from temporalio.client import Client

from benchmarks import tools
from benchmarks.engines.base import Engine, in_flight
from benchmarks.engines.temporal_app import QUEUE, READY
from benchmarks.processes import HOST, free_ports
from benchmarks.workloads import SIGNAL, Job, Workload, approval

_IN_FLIGHT = 64
_DYNAMIC_CONFIG = (
    "frontend.enableServerVersionCheck=false",
    "system.enableActivityEagerExecution=true",
    # The default of 20 reads a second adds up to 50 ms to every task.
    "history.transferProcessorMaxPollRPS=10000",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    *(f"{limit}=1000000" for limit in ("frontend.rps", "frontend.namespaceRPS", "history.rps", "matching.rps")),
)


class Temporal(Engine):
    async def start(self) -> None:
        programs = await tools.conda_package("temporalio-cli", tools.TEMPORAL_CLI_VERSION)
        (port,) = free_ports(1)
        command = [programs / "temporal", "server", "start-dev", "--headless", "--ip", HOST, "--port", port]
        command += ["--db-filename", self.directory / "temporal.db", "--log-level", "error"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"]
        command += [f"--dynamic-config-value={each}" for each in _DYNAMIC_CONFIG]
        server = self.spawn("temporal", command, {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}, cwd=self.directory)
        self.servers = {"temporal": [server.pid]}
        server.wait_for_log(f":{port}")
        worker = [sys.executable, "-m", "benchmarks.engines.temporal_app", f"{HOST}:{port}"]
        self.workers = [self.spawn(f"worker-{number}", worker) for number in range(self.processes or 1)]
        for child in self.workers:
            child.wait_for_log(READY)
        self._client = await Client.connect(f"{HOST}:{port}")
        self._results: Sequence[object] = []
        self.versions = {"temporalio-cli": tools.TEMPORAL_CLI_VERSION, "temporalio": version("temporalio")}

    async def submit(self, workload: Workload, jobs: Sequence[Job]) -> None:
        async def start(job: Job) -> None:
            arguments = [workload.name, job.value]
            run = await self._client.start_workflow("Bench", args=arguments, id=job.id, task_queue=QUEUE)
            if workload.shape == "order":
                await run.signal(SIGNAL, approval(job))

        await in_flight(_IN_FLIGHT, start, jobs)

    async def wait(self, workload: Workload, jobs: Sequence[Job]) -> None:
        self._results = await in_flight(_IN_FLIGHT, lambda job: self._client.get_workflow_handle(job.id).result(), jobs)

    async def results(self, jobs: Sequence[Job]) -> Sequence[object]:
        return self._results
