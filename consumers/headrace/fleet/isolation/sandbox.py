"""Where trigger functions, key functions, queries and flows' costly expressions run.

They belong to no run whose deliveries could be capped, so one that hangs or dies must fail by itself.
"""

import asyncio
from typing import Any, Literal, Protocol

from msgspec import Struct

from headrace.engine.rules.functions import FunctionCall, evaluate
from headrace.sdk.catalog import Catalog

Kind = Literal["triggers", "queries", "expressions"]


class Request(Struct, gc=False):
    """A call for the sandbox. `call` is None once the sandbox has no more to do for it, and `changed` is then set."""

    call: FunctionCall | None
    size_bytes: int
    # Who is taken to be slow if this call is.
    owner: str
    # The queue that it waits in; queues are served in turn. It is the owner's, unless the owner is only a guess.
    turn: str
    changed: asyncio.Event
    # What the call gave, or a Failure.
    result: Any = None
    # 0 among quick calls, 1 among slow ones and 2 among the slowest.
    tier: int = 0
    # If false, a call that belongs in a later tier comes back with no result, for its sender to submit again.
    may_move: bool = True
    interrupted: bool = False
    deaths: int = 0

    def finish(self, result: Any) -> None:
        self.call, self.result = None, result
        self.changed.set()

    def withdraw(self) -> None:
        self.call = None


class Sandbox(Protocol):
    async def open(self) -> None:
        """Get ready ahead of the first call. A sandbox that cannot start is an outage: requests wait."""

    def submit(self, kind: Kind, request: Request) -> None:
        """Queue a request. The sandbox has no bound of its own, so the sender must limit what it submits."""

    def tier_of(self, kind: Kind, owner: str) -> int:
        """The tier that the owner's calls go to: above 0 if one of them has lately been slow."""

    async def close(self) -> None: ...


class LocalSandbox:
    """Makes calls in this process, with no deadline and no memory limit: for tests and simulation."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def open(self) -> None:
        pass

    def submit(self, kind: Kind, request: Request) -> None:
        if request.call is not None:
            request.finish(evaluate(self._catalog, request.call))

    def tier_of(self, kind: Kind, owner: str) -> int:
        return 0

    async def close(self) -> None:
        pass
