"""Seeing locks, and holding one from outside a workflow."""

import asyncio
import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec

from headrace.client.connection import Connection, new_id
from headrace.client.description import as_datetime
from headrace.client.results import Page, check_limit, from_cursor, to_cursor
from headrace.engine.rules.locks import live_holders, next_fence
from headrace.model.durations import Duration, to_ms
from headrace.model.encrypted import shown_text
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.locks import Holder, LockState
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.payloads import check_name
from headrace.model.runs import STORED_FORMAT, scoped, unscoped
from headrace.store.lock_listing import LockListing
from headrace.store.store import Store

DEFAULT_TTL_SECONDS = 300
_WAITERS_SHOWN = 20


@dataclass(frozen=True)
class LockHolder:
    # Higher with every grant of the key, so a resource can turn away a holder that has been replaced.
    token: int
    since: datetime | None
    until: datetime | None
    # A run has an id, a workflow and perhaps a phase; a holder outside workflows has a value.
    run_id: str | None = None
    workflow: str | None = None
    phase: str | None = None
    value: str | None = None


@dataclass(frozen=True)
class LockInfo:
    workspace: str
    key: str
    holders: list[LockHolder]
    # The run ids of the first twenty waiters, in the order that they will get the lock.
    waiters: list[str]
    # Counted up to ten thousand.
    waiting: int

    @property
    def value(self) -> str | None:
        """The first holder's value or phase."""
        return next((holder.value or holder.phase for holder in self.holders), None)

    @property
    def token(self) -> int | None:
        return next((holder.token for holder in self.holders), None)


class AsyncLocks:
    """Reads and holds the locks that workflows use. A holder here keeps workflows out, and they keep it out."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def _store(self) -> Store:
        return self._connection.store

    @property
    def _listing(self) -> LockListing:
        return LockListing(self._store.database)

    async def get(self, key: str, *, workspace: str = DEFAULT_WORKSPACE) -> LockInfo | None:
        """Describe a lock's holders and waiters. It gives None if the lock is free."""
        lock = _lock_id(workspace, key)
        _, state = await asyncio.gather(self._store.database.sync_clock(), self._store.locks.get(lock))
        return await self._describe(lock, state.holders if state else ())

    async def set(
        self,
        key: str,
        value: str = "started",
        *,
        ttl: Duration | None = DEFAULT_TTL_SECONDS,
        token: int | None = None,
        workspace: str = DEFAULT_WORKSPACE,
    ) -> LockHolder:
        """Take a free lock or, with the `token` that taking it gave, renew it and change its value.

        Raises Refused if it is held or waited for, or if the token's hold has ended. With no `ttl` it never lapses.
        """
        lock, ticket = _lock_id(workspace, key), f"outside:{new_id()}"
        check_name(value, "`value`")
        if ttl is not None and not to_ms(ttl):
            raise BadInput(Code.INVALID_INPUT, "`ttl` must be above zero")
        await self._connection.prepare(workspace)
        while True:
            old, now = await self._store.locks.get(lock), self._store.now()
            before = old.holders if old else ()
            live, until = live_holders(before, now), None if ttl is None else now + to_ms(ttl)
            # Matching on the ticket recognises this call's own write, if MongoDB applied it but its answer was lost.
            mine = next((h for h in live if h.ticket == ticket or (h.fence == token and h.run_id is None)), None)
            if mine is not None:
                mine = msgspec.structs.replace(mine, value=value, until=until)
            elif token is not None:
                raise Refused(f"The token {token} no longer holds the lock {key}: it lapsed or was unset")
            elif live:
                raise Refused(f"Already Executing: the lock {key} is held {_by(live[0])}")
            elif waiters := await self._store.locks.oldest(lock, 1):
                # Its ticket may be a stray, which runs that find the lock free never see.
                await self._store.locks.postpone([lock], self._connection.stamps.next(now), now)
                raise Refused(f"Already Executing: the run {waiters[0].run_id} is waiting for the lock {key}")
            else:
                mine = Holder(ticket, now, next_fence(before, now), 1, value=value, until=until)
            if await self._write(lock, old, mine, until):
                return LockHolder(mine.fence, as_datetime(mine.since), as_datetime(until), value=value)

    async def unset(self, key: str, *, token: int | None = None, workspace: str = DEFAULT_WORKSPACE) -> bool:
        """Free a lock that was `set`, and say whether there was such a hold. A `token` frees only its own hold.

        Raises Refused, without a token, for a lock that a run holds: cancel the run.
        """
        lock, tried = _lock_id(workspace, key), None
        await self._connection.prepare()
        while True:
            old, now = await self._store.locks.get(lock), self._store.now()
            live = live_holders(old.holders if old else (), now)
            mine = next((each for each in live if each.run_id is None and (tried or token) in (None, each.fence)), None)
            if mine is None:
                if live and token is None and tried is None:
                    raise Refused(f"The lock {key} is held {_by(live[0])}; `headrace runs cancel` frees it")
                return tried is not None
            # The holder is marked as lapsed and not removed, so that the next holder's token is sure to be higher.
            if await self._write(lock, old, msgspec.structs.replace(mine, until=0), now):
                return True
            tried = mine.fence

    async def _write(self, lock: str, old: LockState | None, holder: Holder, due: int | None) -> bool:
        version = self._connection.stamps.next(self._store.now())
        return await self._store.locks.replace(old, LockState(lock, STORED_FORMAT, version, (holder,), due))

    async def _describe(self, lock: str, stored: Sequence[Holder]) -> LockInfo | None:
        workspace, key = unscoped(lock)
        live = live_holders(stored, self._store.now())
        runs = {each.ticket: scoped(workspace, each.run_id) for each in live if each.run_id is not None}
        heads, tickets = await asyncio.gather(
            self._store.heads.peek(runs.values(), ("workflow", "phase")),
            self._store.locks.oldest(lock, len(runs) + _WAITERS_SHOWN),
        )
        waiters = [ticket.run_id for ticket in tickets if ticket.id not in runs]
        waiting = len(waiters)
        if len(tickets) == len(runs) + _WAITERS_SHOWN:
            ticketed = sum(each.run_id is not None and each.on_conflict is None for each in live)
            waiting = max(waiting, await self._listing.count_tickets(lock) - ticketed)
        holders = []
        for each in live:
            head = heads.get(runs.get(each.ticket, ""), {})
            about = (each.run_id, head.get("workflow"), head.get("phase"), shown_text(each.value))
            holders.append(LockHolder(each.fence, as_datetime(each.since), as_datetime(each.until), *about))
        return LockInfo(workspace, key, holders, waiters[:_WAITERS_SHOWN], waiting) if holders or waiters else None

    async def page(self, *, workspace: str | None = None, limit: int = 50, cursor: str | None = None) -> Page[LockInfo]:
        """Read a page of the locks that are held or waited for, ordered by workspace and key."""
        if workspace is not None:
            check_name(workspace, "`workspace`")
        after, limit = from_cursor(cursor or ""), check_limit(limit)
        await self._store.database.sync_clock()
        states, last = await self._listing.page(workspace, after, limit)
        described = await asyncio.gather(*(self._describe(state.key, state.holders) for state in states))
        return Page([each for each in described if each], last and to_cursor(last))

    async def list(self, *, workspace: str | None = None) -> builtins.list[LockInfo]:
        """List the locks that are held or waited for, in every workspace unless one is named."""
        page = await self.page(workspace=workspace, limit=200)
        locks = page.items
        while page.cursor:
            page = await self.page(workspace=workspace, limit=200, cursor=page.cursor)
            locks += page.items
        return locks


def _lock_id(workspace: str, key: str) -> str:
    return scoped(check_name(workspace, "`workspace`"), check_name(key, "`key`"))


def _by(holder: Holder) -> str:
    return (
        f"by the run {holder.run_id}" if holder.run_id else f"from outside, with the value {shown_text(holder.value)}"
    )
