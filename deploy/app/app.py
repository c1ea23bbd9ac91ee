"""The app that Compose and the example image run until you put yours in its place."""

import headrace

app = headrace.App()


@app.step
def greet(name: str) -> str:
    return f"Hello, {name}"


@app.workflow
async def hello(ctx: headrace.Context, name: str) -> str:
    return await ctx.step(greet, name)
