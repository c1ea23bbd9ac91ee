"""The workflows of the fixture of hooks. They must stay as they are, and the first release must load them."""

import headrace

app = headrace.App()


@app.step
def before() -> None:
    pass


@app.workflow
async def hooked(ctx):
    await ctx.step(before)
    ctx.hook(name="closed").close()
    hook = ctx.hook(type=dict[str, int])
    callbacks = [await hook.receive() for _ in range(3)]
    return [[each.payload["n"], each.body.decode(), each.headers.get("x-signature")] for each in callbacks]


@app.workflow
async def unhooked(ctx):
    return await ctx.wait_for_signal("go")
