"""Erasing a workspace, and opening it again."""

from dataclasses import dataclass

from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection
from headrace.client.filters import warn_of_padding
from headrace.client.results import Progress, no_progress
from headrace.model.errors import Refused
from headrace.model.features import Feature
from headrace.model.payloads import check_name
from headrace.store.listing import Listing
from headrace.store.selection import Selection

_RUNS_COUNTED = 100_000


@dataclass(frozen=True)
class Erasure:
    workspace: str
    # Its messages are dropped until it is reopened.
    closed: bool
    # It is closed, and nothing of it is left.
    erased: bool
    # Counted up to 100,000.
    runs_left: int


class AsyncWorkspaces:
    """Erases workspaces. An erased one stays closed until it is reopened."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def describe(self, workspace: str) -> Erasure:
        """Whether a workspace is closed, and how far its erasure has got."""
        store = self._connection.store
        erasure = await store.erasures.get(check_name(workspace, "`workspace`"))
        closed = erasure is not None and erasure.is_closed
        runs = await Listing(store.database).count(Selection(workspace), _RUNS_COUNTED)
        return Erasure(workspace, closed, bool(erasure and closed and erasure.erased_at), runs)

    async def closed(self) -> list[Erasure]:
        """The workspaces that have been erased, or are being, and have not been reopened."""
        return [await self.describe(workspace) for workspace in await self._connection.store.erasures.closed()]

    async def erase(self, workspace: str, *, wait: bool = True, progress: Progress = no_progress) -> Erasure:
        """Stop a workspace's runs, with no clean-up, and remove all that it has, for good. It is safe to repeat.

        `progress` is told how many more runs have gone. Without `wait`, or if this call is cut off, a worker goes on.
        """
        connection = self._connection
        check_name(workspace, "`workspace`")
        warn_of_padding([("`workspace`", workspace)])
        await connection.require(Feature.ERASURE)
        await connection.prepare()
        erasure = await connection.store.erasures.close(workspace)
        if wait:
            await connection.store.erasures.erase(erasure, progress)
        return await self.describe(workspace)

    async def reopen(self, workspace: str) -> Erasure:
        """Let an erased workspace be used again, empty. Raises Refused until its erasure is finished."""
        erasures = self._connection.store.erasures
        await self._connection.prepare()
        erasure = await erasures.get(check_name(workspace, "`workspace`"))
        if erasure is None:
            raise Refused(f"The workspace {workspace} was never erased; `headrace workspaces list` shows the closed")
        if not erasure.erased_at:
            raise Refused(f"The workspace {workspace} is still being erased; `headrace workspaces erase` finishes that")
        if erasure.is_closed:
            await erasures.reopen(erasure)
        return await self.describe(workspace)


class Workspaces(Blocking):
    """Erases workspaces. An erased one stays closed until it is reopened."""

    __slots__ = ()

    describe = blocking(AsyncWorkspaces.describe)
    closed = blocking(AsyncWorkspaces.closed)
    erase = blocking(AsyncWorkspaces.erase)
    reopen = blocking(AsyncWorkspaces.reopen)
