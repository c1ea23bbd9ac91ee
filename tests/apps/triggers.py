"""Row triggers, triggers on users' own topics, and queries; some of each misbehave."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict

import headrace
from headrace import Context, OnRow, OnTopic, RowChange
from tests.support import Ledger, record

PREFIX = os.environ.get("HEADRACE_KAFKA__TOPIC_PREFIX", "")

if os.environ.get("SANDBOX_GATE") and os.path.basename(sys.argv[0]) == "sandbox_child.py":
    assert Ledger().is_open(os.environ["SANDBOX_GATE"]), "the sandbox's gate is shut"


@contextmanager
def lifespan():
    with headrace.Client() as client:
        yield client


app = headrace.App(lifespan=lifespan)


@app.step
def note(workflow: str, fields: dict) -> None:
    step = headrace.current_step()
    record("fired", workflow=workflow, run_id=step.run_id, space=step.workspace, chain=step.cause[:-1], fields=fields)


@app.step
def write(worksheet: str, row_id: str) -> None:
    step = headrace.current_step()
    step.resources.rows.changed(worksheet, row_id, "updated", {}, id=step.idempotency_key)


def listener(name, trigger, writes=None):
    async def workflow(ctx: Context, change: RowChange) -> None:
        await ctx.step(note, f"{name}/{change.row_id}", asdict(change))
        if writes:
            await ctx.step(write, writes, change.row_id)

    app.workflow(name=name, trigger=trigger)(workflow)


def misbehave(how):
    if how == "raise" and not Ledger().is_open("mended"):
        raise ValueError("not mended")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        time.sleep(600)
    if how == "hog":
        return bytearray(700 * 2**20)
    return True


listener("any_order", OnRow("orders"))
listener("paid", OnRow("orders", events=["updated"], fields=["status"], when=lambda c: c.row["status"] == "paid"))
listener("touchy", OnRow("risky", when=lambda c: misbehave(c.row.get("do"))))
listener("steady", OnRow("risky"))
listener("imported", OnRow("imports", fields=["wanted"]))
listener("echo", OnRow("echoes"), writes="echoes")
listener("ping", OnRow("left"), writes="right")
listener("pong", OnRow("right"), writes="left")
listener("spiral", OnRow("spirals", allow_self=True), writes="spirals")


def order_id(given):
    return given.value["id"]


def whole_record(given):
    seen = asdict(given) | {"timestamp": given.timestamp.timestamp()}
    record("record", **seen)
    return given.headers["tenant"]


def subscriber(name, trigger):
    async def workflow(ctx: Context, value: dict) -> None:
        await ctx.step(note, f"{name}/{value.get('id')}", value)

    app.workflow(name=name, trigger=trigger)(workflow)


subscriber("history", OnTopic(f"{PREFIX}placed", run_id=order_id, start="earliest"))
subscriber("news", OnTopic(f"{PREFIX}placed", run_id=order_id))
subscriber("picky", OnTopic(f"{PREFIX}placed", workspace=lambda r: misbehave(r.value.get("do")) and "picky"))
subscriber("late", OnTopic(f"{PREFIX}late", workspace=whole_record))


@app.entity
class Tally(headrace.Entity):
    count: int = 0

    @headrace.update
    async def add(self, ctx: Context, amount: int) -> int:
        self.count += amount
        return self.count

    @headrace.update
    async def close(self, ctx: Context) -> None:
        ctx.finish(self.count)

    @headrace.query
    def times(self, factor: int = 1) -> int:
        if factor < 0:
            raise headrace.Rejected("not below zero")
        self.count *= factor
        return self.count

    @headrace.query
    def unruly(self, how: str) -> bool:
        record("asked", how=how)
        return bool(1 / 0 if how == "divide" else misbehave(how))
