"""The workloads as Headrace workflows: `NAME` has `async def` steps and `NAME-def` has `def` steps."""

from typing import Any

import headrace
from benchmarks.workloads import SIGNAL, WORKLOADS, Value, Workload, advance, async_step, blocking_step, combine

app = headrace.App()


def _register(name: str, workload: Workload, step: Any) -> None:
    indexes, wait_seconds = range(workload.steps), workload.wait_seconds

    @app.workflow(name=name)
    async def flow(ctx: headrace.Context, value: Value) -> Value:
        if workload.shape == "all":
            return combine(await ctx.all(*(ctx.step(step, value, index, wait_seconds) for index in indexes)))
        if workload.shape == "race":
            _, value = await ctx.race(*(ctx.step(step, value, index, wait_seconds) for index in indexes))
            return value
        for index in indexes:
            value = await ctx.step(step, value, index, wait_seconds)
        return advance(value, await ctx.wait_for_signal(SIGNAL)) if workload.shape == "order" else value


for _suffix, _step in (("", app.step(async_step)), ("-def", app.step(blocking_step))):
    for _workload in WORKLOADS.values():
        _register(_workload.name + _suffix, _workload, _step)
