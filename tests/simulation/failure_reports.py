"""Runs that fail, and the workflow that is started for each failure."""

import headrace
from tests.simulation.app import app, until_fixed, work
from tests.simulation.violations import expect


@app.workflow
async def reporting(ctx, failed: headrace.FailedRun):
    await ctx.step(work, f"report {failed.run_id}")


@app.workflow(on_failure=reporting)
async def reported(ctx):
    if ctx.patched("new"):
        await ctx.step(work, "patched")
    await ctx.step(until_fixed)


async def failure_reports(user):
    run = user.start("reported")
    expect("nothing lost", await run.ends() == "STEP_FAILED", run)
    expect("nothing lost", run.children(), "a failure was not reported", run)
    await run.retry()
    await run.completes()
    expect("recorded once", len(reports := run.children()) == 1, run)
    await reports[0].completes()
