"""An application with logging, Sentry and types of its own."""

import json
import logging
import os
import threading
from dataclasses import dataclass

from bson import ObjectId
from pydantic import BaseModel, SecretStr

import headrace
from tests.support import record

if os.environ.get("OWN_LOGGING"):
    import sentry_sdk
    from sentry_sdk.transport import Transport

    class ToLedger(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                record("sentry", type=event["exception"]["values"][-1]["type"], run=event["extra"]["run"])

    logging.basicConfig(level=logging.INFO, format="OWN %(name)s %(message)s")
    sentry_sdk.init("http://key@127.0.0.1/1", transport=ToLedger, auto_enabling_integrations=False)

TOPIC = os.environ.get("PLACED_TOPIC", "placed")
log = logging.getLogger("shop")
app = headrace.App(on_failure="alert")


class Login(BaseModel):
    token: SecretStr


@dataclass
class Placed:
    id: str


@app.around_step
def on_which_thread(step):
    yield
    record("hook", step=step.name, thread=threading.get_ident())


@app.step
def find(login: Login) -> dict:
    record("find", thread=threading.get_ident())
    return {"_id": ObjectId("a" * 24), "length": len(login.token.get_secret_value())}


@app.workflow
async def log_in(ctx, login: Login) -> tuple[dict, Login]:
    log.info("logging in", extra={"region": "north"})
    document = await ctx.step(find, login)
    if os.environ.get("CHANGED"):
        await ctx.step(abs, 1)
    await ctx.sleep(0.01)
    return document, await ctx.wait_for_signal("again", type=Login)


@app.step(retry=headrace.Retry(max_attempts=2, delay=0))
def refuse(text: str) -> None:
    raise ValueError(text)


@app.workflow
async def failing(ctx, text: str) -> None:
    await ctx.step(refuse, text)


@app.workflow
async def alert(ctx, failed: headrace.FailedRun) -> None:
    await ctx.step(record, "alert", run=failed.run_id, size=len(failed.input or ""))


@app.workflow
async def crashing(ctx) -> int:
    return await ctx.step(os.getpid)


@app.entity
class Vault(headrace.Entity):
    login: Login

    @headrace.query
    def peek(self) -> Login:
        return self.login


def unframe(value: bytes) -> Placed:
    return Placed(**json.loads(value[5:]))


@app.workflow(
    trigger=headrace.OnTopic(TOPIC, run_id=lambda r: r.value.id if r.value else r.key, start="earliest", decode=unframe)
)
async def framed(ctx, placed: Placed | None) -> str | None:
    return placed and type(placed).__name__


@app.workflow(trigger=headrace.OnTopic(TOPIC, start="earliest"))
async def unframed(ctx, placed: dict) -> None:
    pass
