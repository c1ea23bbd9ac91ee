"""The console's app, with steps that write the streams that their input describes."""

import base64
from typing import Any

import headrace
from tests.apps.back_office import app
from tests.apps.callbacks import Approval
from tests.support import Ledger

__all__ = ["app"]


@app.step(retry=headrace.Retry(max_attempts=2, delay=0.01))
async def tell(script: list[Any]) -> None:
    """Each line is a value to write, or a list that names an action. Gates are named by the workspace."""
    step = headrace.current_step()
    out = step.stream("tokens")
    for line in script:
        match line:
            case ["gate", name]:
                await Ledger().wait_at_gate_async(f"{step.workspace}-{name}")
            case ["stream", name]:
                out = step.stream(name)
            case ["bytes", text]:
                await out.awrite(base64.b64decode(text))
            case ["first time", value] if step.execution == 1:
                await out.awrite(value)
            case ["fail once"] if step.execution == 1:
                raise RuntimeError("once")
            case ["many", count, size]:
                for number in range(count):
                    await out.awrite(f"{number} ".rjust(size, "x"))
            case ["progress", value]:
                step.heartbeat(progress=value)
            case [*_]:
                pass
            case _:
                await out.awrite(line)


@app.workflow
async def narrate(ctx: headrace.Context, scripts: list[list[Any]]) -> None:
    await ctx.all(*(ctx.step(tell, script) for script in scripts))


@app.workflow
async def consult(ctx: headrace.Context, name: str) -> int:
    first, second = ctx.hook(type=Approval, name=name), ctx.hook(type=int, name="later")
    return (await first.wait()).amount + await second.wait()
