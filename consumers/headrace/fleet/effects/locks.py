"""Joining and leaving locks, and passing them on."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.engine.rules.locks import RECHECK_MS, settle
from headrace.fleet.effects.free_locks import is_untouched, take_free
from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.effects.lock_queues import LockQueues
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.features import Feature
from headrace.model.journal import JoinLock, LeaveLock
from headrace.model.letters import Delivery
from headrace.model.locks import Holder, LockState, Ticket
from headrace.model.runs import STORED_FORMAT, Head, Stamps, order_at, scoped, unscoped
from headrace.plumbing.batching import Batched
from headrace.store.locks import Front
from headrace.store.store import Store

_LOCKS_REMEMBERED = 5000


class _Change(NamedTuple):
    """With neither a join nor a leave, it is a visit to a lock that has come due."""

    lock: str
    join: Ticket | None = None
    leave: str | None = None
    # No earlier owner of the run can have made it.
    is_new: bool = False


@dataclass
class _Round:
    """One batch of changes, and what has come of it."""

    joined: set[str]
    left: set[str]
    visited: set[str]
    # The holders of each lock that no run in another worker is about to get.
    uncontested: dict[str, Sequence[Holder]] = field(default_factory=dict)
    # By lock, the letters that are on their way. The next batch does not wait for them, but this one's callers do.
    mailing: defaultdict[str, list[asyncio.Future[None]]] = field(default_factory=lambda: defaultdict(list))


class LockManager:
    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        stamps: Stamps,
        share: ChoreShare,
        mail_delivery: MailDelivery,
        local: LocalRuns,
        features: Container[str],
    ) -> None:
        self._features = features
        self._store = store
        self._stamps = stamps
        self._share = share
        self._locks = store.locks
        self._local = local
        self._queues = LockQueues(store, local)
        self._deliver = Batched(tasks, mail_delivery.deliver)
        self._batch = Batched(tasks, self._flush)
        # Held locks as this worker last wrote or read them, the latest last.
        self._known: dict[str, LockState] = {}

    async def change(self, head: Head, effects: Sequence[JoinLock | LeaveLock], is_new: bool) -> bool | None:
        """If the run joins any locks, returns whether this worker is likely to be the one that grants them."""
        changes = [_change(head, effect, is_new) for effect in effects]
        holders = (await self._apply(changes)).uncontested
        joined = [each.lock for each in changes if each.join]
        return (
            all(key in holders and self._are_here(head.workspace, holders[key]) for key in joined) if joined else None
        )

    def granted_at(self, key: str) -> int:
        """When the lock last changed hands, as far as this worker knows."""
        return max(holder.since for holder in state.holders) if (state := self._known.get(key)) else 0

    async def visit_due(self) -> None:
        if self._share.includes("locks") and (due := await self._locks.due()):
            await self._apply([_Change(lock) for lock in due])

    def _are_here(self, workspace: str, holders: Sequence[Holder]) -> bool:
        return all(each.run_id is not None and self._local.has(scoped(workspace, each.run_id)) for each in holders)

    async def _apply(self, changes: Sequence[_Change]) -> _Round:
        round = await self._batch(changes)
        for change in changes:
            for mailing in round.mailing.get(change.lock, ()):
                await asyncio.shield(mailing)
        return round

    async def _flush(self, changes: list[_Change]) -> _Round:
        visited = {each.lock for each in changes if each.join is None and each.leave is None}
        round = _Round({e.join.id for e in changes if e.join}, {e.leave for e in changes if e.leave}, visited)
        counts = Counter(each.lock for each in changes)
        done = await self._take_and_leave_free([e for e in changes if e.is_new and counts[e.lock] == 1], round)
        changes = [each for each in changes if each.lock not in done]
        joins, leaves = [each.join for each in changes if each.join], [each.leave for each in changes if each.leave]
        # Per lock, the holders to tell again; None for all of them.
        unsettled: dict[str, Collection[str] | None] = {
            each.lock: None if each.lock in visited else round.joined for each in changes
        }
        if joins and leaves and round.joined.isdisjoint(leaves):
            await asyncio.gather(self._locks.join(joins), self._locks.leave(leaves))
        else:
            await self._locks.join(joins)
            await self._locks.leave(leaves)
        while unsettled:
            unsettled = await self._settle(unsettled, round)
        return round

    async def _take_and_leave_free(self, changes: Sequence[_Change], round: _Round) -> set[str]:
        """Make the changes that need no queue, and return their locks."""
        known, may_take = self._known, Feature.FREE_LOCKS in self._features
        joins = [each.join for each in changes if each.join and may_take and not self._is_held_here(each.lock)]
        leaving = [known[e.lock] for e in changes if e.lock in known and known[e.lock].version == e.leave]
        if not joins and not leaving:
            return set()
        taken, all_left = await asyncio.gather(take_free(self._store, joins), self._locks.delete(leaving))
        for state in leaving:
            del known[state.key]
        for state, grants in taken:
            self._remember(state)
            round.uncontested[state.key] = state.holders
            self._tell(state.key, grants, round)
        return {state.key for state, _ in taken} | {state.key for state in leaving if all_left}

    def _is_held_here(self, key: str) -> bool:
        return key in self._known and self._are_here(unscoped(key)[0], self._known[key].holders)

    def _remember(self, state: LockState) -> None:
        self._known.pop(state.key, None)
        if state.holders:
            self._known[state.key] = state
            if len(self._known) > _LOCKS_REMEMBERED:
                del self._known[next(iter(self._known))]

    async def _read(self, keys: Iterable[str], round: _Round) -> dict[str, LockState | None]:
        """The locks' documents. What is remembered will do if the holders have tickets, since those are read anyway."""
        found: dict[str, LockState | None] = {}
        unread = []
        for key in keys:
            state = self._known[key] if key not in round.visited and self._is_held_here(key) else None
            if state is None or any(holder.on_conflict for holder in state.holders):
                unread.append(key)
            else:
                found[key] = state
        return found | await self._locks.read(unread) if unread else found

    def _tell(self, key: str, letters: Sequence[Delivery], round: _Round) -> None:
        # A grant that is handed over, and then lost with its run, is mailed again when the lock comes due.
        if rest := [each for each in letters if self._local.hand(each.key, each.letter) is None]:
            round.mailing[key].append(self._deliver(rest))

    async def _settle(
        self, reminders: Mapping[str, Collection[str] | None], round: _Round
    ) -> dict[str, Collection[str] | None]:
        """One attempt for all of these locks at once. Returns those that need another."""
        # A document is read before its tickets, and written only if it is still that one.
        found = await self._read(reminders, round)
        stored = {key: state for key, state in found.items() if state is not None}
        damaged = [key for key in found if key not in stored]
        readable = [key for key in reminders if key not in damaged]
        fronts, contested = await self._queues.read(readable, stored, round.joined, round.left)
        now = self._store.now()
        # What cannot be read may be a holder, so such a lock is granted to nobody until it has been repaired.
        if damaged := damaged + [key for key, front in fronts.items() if front.damaged]:
            await self._locks.postpone(damaged, self._stamps.next(now), now + RECHECK_MS)
            reminders = {key: remind for key, remind in reminders.items() if key not in damaged}
        again: dict[str, Collection[str] | None] = {}
        writes: list[tuple[LockState | None, LockState]] = []
        before: list[Delivery] = []
        after: dict[str, list[Delivery]] = {}
        for key, remind in reminders.items():
            (workspace, name), old, front = unscoped(key), stored.get(key), fronts.get(key, Front([]))
            holders = old.holders if old else ()
            outcome = settle(name, holders, front.tickets, remind, now)
            self._queues.note_holders(key, outcome.holders)
            if key not in contested:
                round.uncontested[key] = outcome.holders
            letters = [Delivery(scoped(workspace, run_id), letter) for run_id, letter in outcome.letters]
            changed, due = outcome.holders != holders, outcome.due
            if key in round.visited and not changed:
                # The reminder may be dropped only once every holder has surely been told.
                before += letters
            else:
                after[key] = letters
                if old and old.due is not None and outcome.holders:
                    due = min(old.due, due or old.due)
            if old and any(each.on_conflict and each not in outcome.holders for each in holders):
                # This write is the first sign that the holder has left, so the tickets are read again after it.
                again[key], due = remind, due or now + RECHECK_MS
            # A holder that found the lock free would leave without a look at the queue.
            awaited = old is not None and is_untouched(old) and (len(front.tickets) > 1 or key not in round.visited)
            if changed or (old and (due != old.due or not holders or awaited)):
                writes.append((old, LockState(key, STORED_FORMAT, self._stamps.next(now), outcome.holders, due)))
            elif old:
                self._remember(old)
            # Everyone that was read holds it now, so there may be room for some who were not read.
            if front.more and len(front.tickets) <= sum(each.run_id is not None for each in outcome.holders):
                again[key] = remind
                self._queues.forget(key)
        if before:
            await self._deliver(before)
        unsure = await self._locks.replace_all(writes)
        for _, state in writes:
            self._remember(state)
        for key in unsure:
            self._known.pop(key, None)
        for key, letters in after.items():
            if key not in unsure:
                self._tell(key, letters, round)
        # A write that seems lost may have been this worker's own, repeated: tell every holder.
        return again | {key: None for key in reminders if key in unsure}


def _change(head: Head, effect: JoinLock | LeaveLock, is_new: bool) -> _Change:
    lock = scoped(head.workspace, effect.lock)
    if isinstance(effect, LeaveLock):
        return _Change(lock, leave=effect.ticket, is_new=is_new)
    order = head.order if effect.at is None else order_at(effect.at) + head.order
    rules = (effect.on_conflict, effect.limit, effect.max_hold_ms)
    return _Change(lock, join=Ticket(effect.ticket, STORED_FORMAT, lock, head.run_id, order, *rules), is_new=is_new)
