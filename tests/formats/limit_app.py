"""The workflow of the fixture of limits on steps. It must stay as it is."""

import headrace
from tests.support.ledger import Ledger, record

app = headrace.App()


@app.step(limit=headrace.Limit("gateway", rate="100/min", concurrency=1, per="workspace"))
def call():
    record("called")
    Ledger().wait_at_gate("upgraded")
    return headrace.current_step().attempt


@app.workflow
async def limited(ctx):
    return await ctx.step(call)
