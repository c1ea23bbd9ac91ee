"""What takes the network's place for flows' `http` steps. The kit never makes a real request for a flow."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from headrace.fleet.flows.http.errors import HttpRefused

if TYPE_CHECKING:
    import httpcore
    import httpx

    from headrace.fleet.flows.http.pools import Send


class StandInNetwork:
    """`report` raises an error in the test, as a failed assertion in the handler must be."""

    def __init__(self, report: Callable[[BaseException], None]) -> None:
        self.handler: Callable[[Any], Any] | None = None
        self._report = report

    @asynccontextmanager
    async def turn(self, workspace: str) -> AsyncIterator["Send"]:
        yield self._send

    async def close(self) -> None:
        pass

    async def _send(self, request: "httpx.Request") -> "httpcore.Response":
        import httpcore
        import httpx

        if self.handler is None:
            raise HttpRefused("the kit makes no real requests; answer this one with kit.http(handler)")
        try:
            response = self.handler(request)
            response = await response if inspect.isawaitable(response) else response
            if not isinstance(response, httpx.Response):
                raise TypeError(f"the handler of kit.http must return an httpx.Response, not {type(response).__name__}")
        except (httpx.TransportError, OSError):
            raise
        except Exception as error:
            self._report(error)
            raise HttpRefused("the handler of kit.http has failed") from None
        return httpcore.Response(response.status_code, headers=response.headers.raw, content=response.stream)
