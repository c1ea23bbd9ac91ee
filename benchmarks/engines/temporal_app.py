"""The workloads as a Temporal workflow, and its worker."""

import asyncio
import sys
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.workloads import SIGNAL, WORKLOADS, Value, advance, async_step, combine

QUEUE = "bench"
READY = "serving the benchmark"


@activity.defn
async def step(value: Value, index: int, wait_seconds: float) -> Value:
    return await async_step(value, index, wait_seconds)


@workflow.defn
class Bench:
    def __init__(self) -> None:
        self._approval: int | None = None

    @workflow.signal(name=SIGNAL)
    def approve(self, payload: int) -> None:
        self._approval = payload

    @workflow.run
    async def run(self, name: str, value: Value) -> Value:
        workload = WORKLOADS[name]

        # Not a local activity: its result is recorded only when the workflow task ends, after later steps have run.
        def start(index: int) -> workflow.ActivityHandle[Value]:
            arguments = [value, index, workload.wait_seconds]
            return workflow.start_activity(step, args=arguments, start_to_close_timeout=timedelta(minutes=1))

        if workload.shape == "all":
            return combine(await asyncio.gather(*map(start, range(workload.steps))))
        if workload.shape == "race":
            # Ending the workflow abandons the losers.
            done, _ = await workflow.wait(list(map(start, range(workload.steps))), return_when=asyncio.FIRST_COMPLETED)
            return done[0].result()
        for index in range(workload.steps):
            value = await start(index)
        if workload.shape == "order":
            await workflow.wait_condition(lambda: self._approval is not None)
            return advance(value, self._approval or 0)
        return value


async def serve(address: str) -> None:
    worker = Worker(
        await Client.connect(address),
        task_queue=QUEUE,
        workflows=[Bench],
        activities=[step],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=1000,
        max_concurrent_workflow_tasks=200,
        max_concurrent_workflow_task_polls=16,
        max_concurrent_activity_task_polls=16,
    )
    print(READY, flush=True)
    await worker.run()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
