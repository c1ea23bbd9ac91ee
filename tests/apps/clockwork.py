"""Scheduled workflows: `app` ticks every second, and `quiet` once a year."""

import headrace
from tests.support import record

app, quiet = headrace.App(), headrace.App()


@app.step
async def note(event: str) -> str:
    step = headrace.current_step()
    record(event, run_id=step.run_id, key=step.idempotency_key)
    return event


@app.workflow(
    schedule=[
        headrace.Cron("* * * * * *", name=rule, input=rule, overlap="allow", catch_up=rule)
        for rule in ("all", "latest")
    ]
)
async def every_second(ctx: headrace.Context, event: str) -> None:
    await ctx.step(note, event)


@quiet.workflow(schedule=headrace.Cron("@yearly", tz="Europe/Berlin", workspace="acme", input="new year"))
async def yearly(ctx: headrace.Context, event: str) -> str:
    return await ctx.step(note, event)
