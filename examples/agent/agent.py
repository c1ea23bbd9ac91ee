"""An agent that streams its answer to a page, and asks a person before it acts."""

import asyncio
import os
import signal
from dataclasses import dataclass
from datetime import timedelta

import stand_in

import headrace

app = headrace.App()


@dataclass
class Approval:
    approved: bool


@dataclass
class Speech:
    script: list[tuple[str, ...]]
    # For the demonstration: the word after which the worker is killed.
    kill_after: str | None = None


@app.step(heartbeat_timeout=30)
async def speak(speech: Speech) -> str:
    step = headrace.current_step()
    out = step.stream("answer")
    # After a crash, the text up to the checkpoint stands. Readers are told to drop what came after it.
    text = step.last_checkpoint or ""
    async for word in stand_in.generate(speech.script, after=text, seed=step.execution - 1):
        await out.awrite(word)
        text += word
        step.heartbeat(progress={"words": len(text.split())})
        if word.endswith(". "):
            await step.acheckpoint(text)
        if word.strip() == speech.kill_after and step.execution == 1:
            await asyncio.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    return text


@app.step
async def ask(url: str) -> None:
    """Give the page the hook's address. It could as well go into an email."""
    await headrace.current_step().stream("answer").awrite({"approve_at": url})


@app.workflow
async def refund(ctx: headrace.Context, kill: bool) -> str:
    plan = await ctx.step(speak, Speech(stand_in.PLAN, "broken" if kill else None))
    hook = ctx.hook(type=Approval)
    await ctx.step(ask, hook.url)
    try:
        approved = (await hook.wait(timeout=timedelta(days=1))).approved
    except TimeoutError:
        approved = False
    hook.close()
    return plan + await ctx.step(speak, Speech(stand_in.APPROVED if approved else stand_in.DECLINED))
