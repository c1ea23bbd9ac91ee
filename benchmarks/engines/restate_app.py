"""The workloads as a Restate workflow."""

from typing import Any

import restate

from benchmarks.workloads import SIGNAL, WORKLOADS, Value, advance, async_step, combine

bench = restate.Workflow("Bench")


@bench.main()
async def run(ctx: restate.WorkflowContext, request: dict[str, Any]) -> Value:
    workload = WORKLOADS[request["workload"]]
    value: Value = request["value"]

    def step(index: int) -> Any:
        return ctx.run_typed(f"step-{index}", async_step, value=value, index=index, wait_seconds=workload.wait_seconds)

    if workload.shape == "all":
        return combine([await done for done in await restate.gather(*map(step, range(workload.steps)))])
    if workload.shape == "race":
        first = await restate.select(**{str(index): step(index) for index in range(workload.steps)})
        winner: Value = first[1]
        return winner
    for index in range(workload.steps):
        value = await step(index)
    return advance(value, await ctx.promise(SIGNAL, type_hint=int).value()) if workload.shape == "order" else value


@bench.handler()
async def approve(ctx: restate.WorkflowSharedContext, payload: int) -> None:
    await ctx.promise(SIGNAL, type_hint=int).resolve(payload)


app = restate.app([bench])
