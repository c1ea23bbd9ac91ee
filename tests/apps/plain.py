"""One workflow whose step waits at a gate."""

import headrace
from tests.support import Ledger, record

app = headrace.App()


@app.step
def wait_at(gate: str) -> None:
    record("began", run_id=headrace.current_step().run_id)
    Ledger().wait_at_gate(gate)
    record("ended", run_id=headrace.current_step().run_id)


@app.workflow
async def gated(ctx: headrace.Context, gate: str) -> None:
    await ctx.step(wait_at, gate)
