"""Joining and leaving locks, and passing them on."""

import asyncio
from collections.abc import Collection, Sequence
from typing import NamedTuple

from headrace.engine.locks import settle
from headrace.fleet.base import Base
from headrace.fleet.postman import Postman
from headrace.fleet.tasks import Batched
from headrace.model.journal import JoinLock, LeaveLock
from headrace.model.letters import Delivery
from headrace.model.locks import LockState, Ticket
from headrace.model.runs import FINISHED, STORED_FORMAT, Head, order_at, scoped, unscoped
from headrace.store.schema import grouped

_WAITERS_READ = 64


class _Change(NamedTuple):
    """With neither a join nor a leave, it is a visit to a lock that has come due."""

    lock: str
    join: Ticket | None = None
    leave: str | None = None


class Locksmith:
    def __init__(self, base: Base, postman: Postman) -> None:
        self._base = base
        self._locks = base.store.locks
        self._postman = postman
        self._apply = Batched(base.tasks, self._flush)

    async def change(self, head: Head, effects: Sequence[JoinLock | LeaveLock]) -> None:
        await self._apply([_change(head, effect) for effect in effects])

    async def visit_due(self) -> None:
        if self._base.has_chore("locks") and (due := await self._locks.due()):
            await self._apply([_Change(lock) for lock in due])

    async def _flush(self, changes: list[_Change]) -> None:
        await self._locks.join([each.join for each in changes if each.join])
        await self._locks.leave([each.leave for each in changes if each.leave])
        by_lock = grouped((each.lock, each) for each in changes)
        await asyncio.gather(*(self._settle(lock, each) for lock, each in by_lock.items()))

    async def _settle(self, key: str, changes: list[_Change]) -> None:
        base = self._base
        workspace, name = unscoped(key)
        joined = {each.join.id for each in changes if each.join}
        visiting = any(each.join is None and each.leave is None for each in changes)
        remind = None if visiting else joined
        while True:
            # The document is read before the tickets, and written only if it is still that one.
            old = await self._locks.get(key)
            holders = old.holders if old else ()
            tickets, more = await self._live_tickets(key, [holder.ticket for holder in holders], joined)
            outcome = settle(name, holders, tickets, remind, base.now())
            letters = [Delivery(scoped(workspace, run_id), letter) for run_id, letter in outcome.letters]
            changed = outcome.holders != holders
            due = outcome.due
            if visiting and not changed:
                # Only now that every holder has surely been told may the reminder be dropped.
                await self._deliver(letters)
                letters = []
            elif old and old.due is not None and outcome.holders:
                due = min(old.due, due or old.due)
            new = LockState(key, STORED_FORMAT, base.stamps.next(base.now()), outcome.holders, due)
            if (changed or (old and (due != old.due or not holders))) and not await self._locks.replace(old, new):
                # The write may have been this worker's own, repeated: tell every holder.
                remind = None
                continue
            await self._deliver(letters)
            if not (more and (changed or len(tickets) <= len(holders))):
                return

    async def _deliver(self, letters: list[Delivery]) -> None:
        if letters:
            await self._postman.deliver(letters)

    async def _live_tickets(self, key: str, held: list[str], joined: Collection[str]) -> tuple[list[Ticket], bool]:
        """The tickets that matter now, and whether there are more. Those of ended runs are deleted."""
        limit = len(held) + _WAITERS_READ
        tickets = await self._locks.oldest(key, limit)
        more = len(tickets) == limit
        if more:
            others = await asyncio.gather(self._locks.tickets(held), self._locks.impatient(key))
            tickets = list({ticket.id: ticket for page in (tickets, *others) for ticket in page}.values())
        workspace = unscoped(key)[0]
        runs = {ticket.id: scoped(workspace, ticket.run_id) for ticket in tickets if ticket.id not in joined}
        heads = await self._base.store.heads.peek(list(runs.values()), ("status",))
        dead = [ticket for ticket, run in runs.items() if run not in heads or heads[run]["status"] in FINISHED]
        await self._locks.leave(dead)
        return [ticket for ticket in tickets if ticket.id not in dead], more


def _change(head: Head, effect: JoinLock | LeaveLock) -> _Change:
    lock = scoped(head.workspace, effect.lock)
    if isinstance(effect, LeaveLock):
        return _Change(lock, leave=effect.ticket)
    order = head.order if effect.at is None else order_at(effect.at) + head.order
    rules = (effect.on_conflict, effect.limit, effect.max_hold_ms)
    return _Change(lock, join=Ticket(effect.ticket, STORED_FORMAT, lock, head.run_id, order, *rules))
