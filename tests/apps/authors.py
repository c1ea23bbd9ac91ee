"""Workflows that use everything an author has. The contract suite runs them on the kit and on a real fleet."""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

import pydantic

import headrace
from headrace import Context, current_step
from tests.support import Ledger, record

LONG = 3600


@contextmanager
def lifespan():
    yield {"pool": "open"}


app = headrace.App(lifespan=lifespan)


class Line(pydantic.BaseModel):
    sku: str
    count: int
    due: date


@dataclass
class Quote:
    line: Line
    cents: int


def note(event, **fields):
    step = current_step()
    record(event, run_id=step.run_id, attempt=step.attempt, key=step.idempotency_key, **fields)


@app.step
def mark(label: Any) -> Any:
    note("mark", label=label)
    return label


@app.step
async def same(value):
    return value


@app.step
def price(line: Line) -> Quote:
    return Quote(line, line.count * line.due.day)


@app.step
def unstorable(kind: str) -> int:
    note("unstorable")
    deep = []
    for _ in range(150):
        deep = [deep]
    return {"object": object(), "nan": float("nan"), "type": "seven", "deep": deep}.get(kind) or "x" * 40_000_000


@app.step(retry=headrace.Retry(max_attempts=4, delay=0.01))
def flaky(failures: int) -> int:
    note("flaky")
    if current_step().attempt <= failures:
        raise ConnectionError("the gateway is away")
    return current_step().attempt


@app.step
def always_fails() -> None:
    note("always_fails")
    raise KeyError("sku")


@app.step
def fatal(message: str) -> None:
    note("fatal")
    raise headrace.Fatal(message)


@app.step(retry=headrace.Retry(delay=LONG))
async def asks_for_delay() -> int:
    if current_step().attempt == 1:
        raise headrace.RetryAfter(0.3)
    return current_step().attempt


@app.step(timeout=0.1, retry=headrace.Retry(max_attempts=2, delay=0.01))
async def hangs() -> None:
    note("hangs")
    await asyncio.sleep(LONG)


@app.step
def about() -> dict:
    step = current_step()
    return {"run": step.run_id, "workspace": step.workspace, "resources": step.resources, "cancelled": step.cancelled}


@app.step
async def square(number: int) -> int:
    note("square_began")
    await asyncio.sleep(0.02 * (number % 3))
    note("square_ended")
    if number < 0:
        raise headrace.Fatal(f"{number} is negative")
    return number * number


@app.step
def needs_gate() -> str:
    if not Ledger().is_open(current_step().run_id):
        raise headrace.Fatal("the gate is shut")
    return "through"


STEPS = {step.__name__: step for step in (unstorable, flaky, always_fails, fatal, asks_for_delay, hangs, about)}


@app.workflow
async def calls(ctx: Context, call: list):
    return await ctx.step(STEPS[call[0]], *call[1:])


@app.workflow
async def catches(ctx: Context, call: list):
    try:
        await ctx.step(STEPS[call[0]], *call[1:])
    except headrace.StepFailed as failed:
        await ctx.step(mark, [failed.code, failed.type, failed.message])
        await ctx.sleep(0.1)
        return [failed.code, failed.type, failed.message]


@app.workflow
async def quote(ctx: Context, line: Line) -> Quote:
    return await ctx.step(price, line)


@app.workflow
async def quotes_by_child(ctx: Context, line: Line) -> int:
    return (await ctx.child(quote, line)).line.due.year


@app.workflow
async def echo(ctx: Context, value):
    value = await ctx.step(same, value)
    await ctx.sleep(0.06)
    return value


@app.workflow
async def wrong_result(ctx: Context) -> int:
    return "seven"


@app.workflow
async def raises(ctx: Context):
    raise ZeroDivisionError("no share")


@app.workflow
async def twice(ctx: Context):
    return [await ctx.step(flaky, 1), await ctx.step(flaky, 0)]


@app.workflow
async def gated(ctx: Context):
    await ctx.step(mark, "before")
    return await ctx.step(needs_gate)


@app.workflow
async def together(ctx: Context):
    async def branch():
        return await ctx.step(same, await ctx.step(same, "branch"))

    return await ctx.all(ctx.step(square, 2), ctx.child(echo, "child"), ctx.sleep(0.01), branch(), ctx.all())


@app.workflow
async def together_fails(ctx: Context):
    await ctx.all(ctx.sleep(LONG), ctx.step(fatal, "no stock"))


@app.workflow
async def races(ctx: Context):
    child = ctx.child(cleans_up, run_id=f"{ctx.run_id}-loser")
    winner = await ctx.race(ctx.sleep(LONG), child, ctx.wait_for_signal("go"))
    await ctx.sleep(0.1)
    return winner


@app.workflow
async def squared(ctx: Context, number: int) -> int:
    return await ctx.step(square, number)


@app.workflow
async def maps(ctx: Context, job: dict):
    target = squared if job["children"] else square
    results = await ctx.map(target, job["items"], concurrency=3, on_error=job.get("on_error", "fail"))
    return [each if isinstance(each, int) else [type(each).__name__, each.message] for each in results]


@app.workflow
async def facts(ctx: Context):
    drawn = [ctx.now().isoformat(), ctx.random(), ctx.random(), str(ctx.uuid())]
    await ctx.step(mark, drawn)
    await ctx.sleep(0.3)
    return {"drawn": drawn, "later": ctx.now().isoformat()}


@app.workflow
async def clock(ctx: Context):
    return ctx.now()


@app.workflow
async def family(ctx: Context):
    return [ctx.run_id, ctx.workspace, ctx.parent_id]


@app.workflow
async def parent(ctx: Context, name: str):
    try:
        return await ctx.child(name, run_id=f"{ctx.run_id}-child")
    except headrace.RunFailed as failed:
        return [failed.code, failed.message]


@app.workflow
async def detaches(ctx: Context) -> str:
    return await ctx.child(waits, {"count": 1}, detached=True)


@app.workflow
async def nests(ctx: Context, levels: int) -> int:
    return 1 + await ctx.child(nests, levels - 1) if levels else 0


@app.workflow
async def awaits_asyncio(ctx: Context, how: str):
    await (asyncio.sleep(1) if how == "sleep" else asyncio.gather(ctx.step(same, 1), ctx.step(same, 2)))


@app.workflow
async def waits(ctx: Context, job: dict):
    await ctx.sleep(job.get("first", 0))
    try:
        return [await ctx.wait_for_signal("go", timeout=job.get("timeout")) for _ in range(job["count"])]
    except TimeoutError:
        return "lapsed"


@app.workflow(slow=True)
async def slow_waiter(ctx: Context):
    first = await ctx.wait_for_signal("go")
    return [first, await ctx.wait_for_signal("go")]


@app.workflow
async def waits_for_two_names(ctx: Context):
    return [await ctx.wait_for_signal("a"), await ctx.wait_for_signal("b")]


@app.workflow
async def waits_for_line(ctx: Context) -> int:
    return (await ctx.wait_for_signal("line", type=Line)).due.year


@app.workflow
async def mails(ctx: Context, run_id: str):
    began = ctx.now()
    await ctx.signal(run_id, "go", "late", delay=0.5)
    await ctx.signal(run_id, "go", "prompt")
    await ctx.signal(ctx.run_id, "reminder", delay=0.5)
    await ctx.wait_for_signal("reminder")
    return (ctx.now() - began).total_seconds()


@app.workflow
async def collects(ctx: Context, seen: list):
    await ctx.step(mark, len(seen))
    seen = [*seen, await ctx.wait_for_signal("go")]
    if len(seen) < 3:
        ctx.continue_as_new(seen)
    return seen


@app.workflow
async def saga(ctx: Context, ending: str):
    for label in ("flight", "hotel"):
        await ctx.step(mark, label)
        ctx.compensate(mark, f"undo {label}")
    if ending == "fail":
        await ctx.step(fatal, "no car")
    if ending == "wait":
        await ctx.wait_for_signal("never")


@app.workflow(deadline=0.3)
async def hurried(ctx: Context):
    await ctx.sleep(LONG)


@app.workflow
async def cleans_up(ctx: Context):
    try:
        await ctx.wait_for_signal("never")
    except Exception:
        await ctx.step(mark, "caught as an Exception")
    finally:
        await ctx.step(mark, "cleaned")


@app.entity
class Cart(headrace.Entity):
    owner: str = "nobody"
    items: list[str] = []  # noqa: RUF012

    @headrace.update
    async def add(self, ctx: Context, item: str) -> int:
        self.items.append(item)
        if self.items.count(item) > 1:
            raise headrace.Rejected("already in the cart")
        await ctx.step(mark, item)
        return len(self.items)

    @headrace.update
    async def spoil(self, ctx: Context) -> None:
        self.items.clear()
        ctx.compensate(mark, "undo")
        await ctx.step(fatal, "spoilt")

    @headrace.update
    async def check_out(self, ctx: Context) -> str:
        ctx.finish(self.items)
        return "paid"

    @headrace.signal
    async def put(self, ctx: Context, item: str) -> None:
        before = list(self.items)
        self.items.append(item)
        await ctx.sleep(0.01)
        self.items = [*before, item]
        if item == "poison":
            raise ValueError("not for sale")

    @headrace.signal
    async def linger(self, ctx: Context) -> None:
        self.items.append("unsaved")
        await ctx.sleep(LONG)

    @headrace.signal
    async def remind(self, ctx: Context) -> None:
        await ctx.signal(ctx.run_id, "put", "reminder", delay=0.2)

    @headrace.query
    def count(self, prefix: str = "") -> int:
        return sum(item.startswith(prefix) for item in self.items)

    @headrace.query
    def meddle(self) -> int:
        self.items.clear()
        return 0

    @headrace.query
    def broken(self) -> int:
        raise LookupError("no total")


@app.entity
class Account(headrace.Entity):
    log: list[str] = []  # noqa: RUF012

    async def run(self, ctx: Context, name: str) -> None:
        await ctx.sleep(0.2)
        self.log.append(await ctx.step(same, name))

    @headrace.update
    async def write(self, ctx: Context, text: str) -> list[str]:
        self.log.append(text)
        return self.log
