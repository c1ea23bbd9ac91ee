"""Which workspaces are closed, so that a request which workers would drop is refused."""

import asyncio
from contextlib import suppress
from time import monotonic

from headrace.model.errors import Code, ConfigError, Unavailable
from headrace.store.erasures import Erasures, closed_error
from headrace.web.problems import ProblemError

_FRESH_SECONDS = 2.0
_PATIENCE_SECONDS = 0.25


class ClosedWorkspaces:
    """An open workspace costs its requests one shared read in two seconds, and in an outage the last answer stands."""

    def __init__(self, erasures: Erasures) -> None:
        self._erasures = erasures
        self._closed: set[str] = set()
        self._fresh_until = 0.0
        self._reading: asyncio.Task[None] | None = None

    def note(self, workspace: str) -> None:
        self._closed.add(workspace)

    async def refuse(self, workspace: str) -> None:
        if monotonic() >= self._fresh_until:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read())
            await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS)
            self._fresh_until = monotonic() + _FRESH_SECONDS
        # It may have been reopened since.
        if workspace in self._closed and await self._erasures.closed_among([workspace]):
            raise ProblemError(409, Code.WORKSPACE_CLOSED, str(closed_error(workspace)))

    async def _read(self) -> None:
        with suppress(Unavailable, ConfigError):
            self._closed = set(await self._erasures.closed())
