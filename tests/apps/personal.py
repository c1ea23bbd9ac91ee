"""Workflows that put their input into every kind of payload, for tests of encrypting and erasing."""

import os
from datetime import timedelta

from pydantic import BaseModel, SecretStr

import headrace

PREFIX = os.environ.get("HEADRACE_KAFKA__TOPIC_PREFIX", "")
app = headrace.App()


class Login(BaseModel):
    password: SecretStr


@app.step
def echo(text: str) -> str:
    return text


@app.step(retry=headrace.Retry(max_attempts=2, delay=0.01))
def fail(text: str) -> str:
    raise ValueError(f"cannot use {text}")


@app.workflow
async def quick(ctx: headrace.Context, text: str) -> str:
    return await ctx.step(echo, text)


@app.workflow
async def failing(ctx: headrace.Context, text: str) -> str:
    await ctx.step(echo, text)
    return await ctx.step(fail, text)


@app.workflow
async def waiting(ctx: headrace.Context, text: str) -> list[str]:
    ctx.set_state({"said": text})
    return [await ctx.step(echo, text), await ctx.wait_for_signal("go")]


@app.workflow
async def logging_in(ctx: headrace.Context, login: Login) -> str:
    await ctx.sleep(2)
    return login.password.get_secret_value()


@app.workflow(lock=headrace.Lock(lambda text: "door", on_conflict="queue"))
async def locked(ctx: headrace.Context, text: str) -> str:
    return await ctx.wait_for_signal("go")


@app.workflow
async def parent(ctx: headrace.Context, text: str) -> str:
    await ctx.child(quick, text, run_id=f"{ctx.run_id}-detached", detached=True)
    return await ctx.child(middle, text, run_id=f"{ctx.run_id}-child")


@app.workflow
async def middle(ctx: headrace.Context, text: str) -> str:
    return await ctx.child(quick, text, run_id=f"{ctx.run_id}-child")


@app.workflow
async def continuing(ctx: headrace.Context, left: list[str]) -> str:
    text = await ctx.child(quick, left[0], run_id=f"{ctx.run_id}-{len(left)}")
    return text if len(left) == 1 else ctx.continue_as_new(left[1:])


@app.workflow
async def ticking(ctx: headrace.Context, text: str) -> None:
    while True:
        await ctx.child(quick, await ctx.step(echo, text))
        await ctx.sleep(timedelta(seconds=0.2))


@app.workflow(trigger=headrace.OnRow("people"))
async def on_person(ctx: headrace.Context, change: headrace.RowChange) -> str:
    return await ctx.step(echo, change.row["name"])


def workspace_of(record: headrace.TopicRecord) -> str:
    return record.value["workspace"]


@app.workflow(trigger=headrace.OnTopic(f"{PREFIX}theirs", workspace=workspace_of, start="earliest"))
async def on_record(ctx: headrace.Context, value: dict) -> str:
    return await ctx.step(echo, value["text"])


@app.entity
class Diary(headrace.Entity):
    lines: tuple[str, ...] = ()

    @headrace.update
    async def write(self, ctx: headrace.Context, line: str) -> str:
        if line.startswith("!"):
            raise headrace.Rejected(f"will not write {line}")
        self.lines = (*self.lines, line)
        return line

    @headrace.query
    def has(self, line: str) -> list[str]:
        return [each for each in self.lines if each == line]


@app.step
async def narrate(text: str) -> str:
    await headrace.current_step().stream("out").awrite(text)
    await headrace.current_step().acheckpoint(text)
    return text.ljust(1_000_000)


@app.workflow
async def narrating(ctx: headrace.Context, text: str) -> int:
    return len(await ctx.step(narrate, text))


@app.step(limit=headrace.Limit("daily", rate="1/d", per="workspace"))
async def once_a_day(text: str) -> str:
    return text


@app.workflow
async def limited(ctx: headrace.Context, text: str) -> list[str]:
    return [await ctx.step(once_a_day, text) for _ in range(2)]
