"""The web service. Its lifespan runs a worker in the same process."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import sentry_sdk
from fastapi import Depends, FastAPI, HTTPException

import headrace
from shop import orders
from shop.models import Approved, Declined, Order, Receipt

client = headrace.AsyncClient()


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    logging.basicConfig(level=logging.INFO)
    # It reads SENTRY_DSN, and needs nothing from Headrace.
    sentry_sdk.init()
    async with client, headrace.Worker(orders.app):
        yield


def get_client() -> headrace.AsyncClient:
    return client


api = FastAPI(lifespan=lifespan)
Client = Annotated[headrace.AsyncClient, Depends(get_client)]


@api.put("/orders/{order_id}", status_code=202)
async def place(order_id: str, order: Order, client: Client) -> None:
    await client.start(orders.fulfil, order, run_id=order_id)


@api.post("/orders/{order_id}/{verdict}", status_code=202)
async def decide(order_id: str, verdict: Literal["approve", "decline"], by: str, client: Client) -> None:
    await client.run(order_id).signal("decision", Approved(by) if verdict == "approve" else Declined(by))


@api.get("/orders/{order_id}")
async def outcome(order_id: str, client: Client, wait: float = 5) -> Receipt | Declined:
    try:
        return await client.run(order_id, workflow=orders.fulfil).result(timeout=wait)
    except TimeoutError:
        raise HTTPException(409, "The order has no outcome yet") from None
    except headrace.RunFailed as failed:
        raise HTTPException(402, failed.message) from None
