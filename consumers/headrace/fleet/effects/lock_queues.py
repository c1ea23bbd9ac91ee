"""Reading as much of each lock's queue as it takes to pass the lock on."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.effects.lock_shortcuts import implied_tickets
from headrace.model.locks import Holder, LockState
from headrace.model.runs import FINISHED, scoped, unscoped
from headrace.store.locks import Front
from headrace.store.store import Store

_WAITERS_READ, _WAITERS_READ_AGAIN = 16, 8
_LOCKS_REMEMBERED = 2000


class LockQueues:
    def __init__(self, store: Store, local: LocalRuns) -> None:
        self._store = store
        self._locks = store.locks
        self._local = local
        # Per busy lock, the orders of the waiters that were last seen. They only say how far to read.
        self._seen: dict[str, list[str]] = {}

    async def read(
        self, keys: Collection[str], stored: Mapping[str, LockState], joined: Collection[str], left: Collection[str]
    ) -> tuple[dict[str, Front], set[str]]:
        """The tickets that matter now, and the locks for which one of them is of a run in another worker.

        The tickets of ended runs are deleted. Those that have just `joined` or `left` need no looking into.
        """
        fronts = await self._oldest(keys, max((len(lock.holders) for lock in stored.values()), default=0))
        for key, state in stored.items():
            if implied := implied_tickets(state, left):
                # A join that is repeated stores a ticket after all.
                front, ids = fronts.get(key, Front([])), {ticket.id for ticket in implied}
                fronts[key] = front._replace(tickets=[*implied, *(t for t in front.tickets if t.id not in ids)])
        await self._add_the_rest(fronts, stored, left)
        runs = {
            ticket.id: run
            for key, front in fronts.items()
            for ticket in front.tickets
            if ticket.id not in joined and not self._local.has(run := scoped(unscoped(key)[0], ticket.run_id))
        }
        heads = await self._store.heads.peek(list(runs.values()), ("status", "owner"))
        dead = {ticket for ticket, run in runs.items() if run not in heads or heads[run].get("status") in FINISHED}
        await self._locks.leave(sorted(dead))
        away = {ticket for ticket, run in runs.items() if "owner" in heads.get(run, ())}
        contested = {key for key, front in fronts.items() if any(ticket.id in away for ticket in front.tickets)}
        live = {
            key: each._replace(tickets=[t for t in each.tickets if t.id not in dead]) for key, each in fronts.items()
        }
        return live, contested

    def note_holders(self, key: str, holders: Sequence[Holder]) -> None:
        if key in self._seen:
            latest = max((holder.order for holder in holders), default=None)
            self._seen[key] = [order for order in self._seen[key] if latest is not None and order > latest]

    def forget(self, key: str) -> None:
        self._seen.pop(key, None)

    async def _oldest(self, keys: Collection[str], most_holders: int) -> dict[str, Front]:
        """A long queue takes a query of its own, so after that it is read only as far as its first few waiters."""
        bounds = {key: self._seen[key][:_WAITERS_READ_AGAIN][-1] for key in keys if len(self._seen.get(key, ())) > 1}
        fronts = await self._locks.fronts_up_to(bounds) if bounds else {}
        others = [key for key in keys if key not in fronts]
        whole = await self._locks.fronts(others, 2 * most_holders + _WAITERS_READ)
        if len(self._seen) > _LOCKS_REMEMBERED:
            self._seen.clear()
        for key in others:
            self.forget(key)
            if key in whole and len(tickets := whole[key].tickets) > 3:
                self._seen[key] = [ticket.order for ticket in tickets[: 4 * _WAITERS_READ]]
        return fronts | whole

    async def _add_the_rest(
        self, fronts: dict[str, Front], stored: Mapping[str, LockState], left: Collection[str]
    ) -> None:
        """Add, from further back in the queues, the tickets of holders and of waiters that do not simply queue."""
        if not (longer := [key for key, front in fronts.items() if front.more]):
            return
        known = {ticket.id for key in longer for ticket in fronts[key].tickets}
        unread = {
            holder.ticket: key
            for key in longer
            for holder in (stored[key].holders if key in stored else ())
            if holder.run_id and holder.ticket not in known and holder.ticket not in left
        }
        (holding, damaged), impatient = await asyncio.gather(self._locks.tickets(unread), self._locks.impatient(longer))
        for key in (unread[ticket] for ticket in damaged):
            fronts[key] = fronts[key]._replace(damaged=True)
        for ticket in {each.id: each for each in (*holding, *impatient) if each.id not in known}.values():
            if ticket.lock in fronts:
                fronts[ticket.lock].tickets.append(ticket)
