"""The page's back end. It starts a run and hands out an address; the stream itself does not pass through it."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import uvicorn
from agent import refund
from fastapi import FastAPI, HTTPException
from fastapi.responses import FileResponse

import headrace


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with headrace.AsyncClient() as api.state.client:
        yield


api = FastAPI(lifespan=lifespan)


@api.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@api.post("/refunds")
async def ask_for_refund(kill: bool = False) -> dict[str, str]:
    # A real one checks who is asking first: whoever has the address can read the stream.
    client, run_id = api.state.client, f"refund-{uuid4()}"
    try:
        # The address comes first, so that no run starts which nobody can read.
        url = await client.run(run_id).stream_url("answer", ttl=timedelta(days=2))
    except headrace.ConfigError as error:
        raise HTTPException(503, f"Start headrace dev first, and then this back end again. {error}") from None
    await client.start(refund, kill, run_id=run_id)
    return {"run_id": run_id, "url": url}


if __name__ == "__main__":
    uvicorn.run(api, port=int(sys.argv[1]) if sys.argv[1:] else 8000)
