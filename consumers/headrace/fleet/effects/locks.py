"""Joining and leaving locks, and passing them on."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.engine.rules.locks import RECHECK_MS, settle
from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.effects.lock_queues import LockQueues
from headrace.fleet.effects.lock_shortcuts import Grant, KnownLocks, must_be_told, take_free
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
    # Locks whose shortcut may have made a grant that nobody has been told of.
    unsure: set[str] = field(default_factory=set)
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
        self.known = KnownLocks(local)

    async def change(self, head: Head, effects: Sequence[JoinLock | LeaveLock], is_new: bool) -> bool | None:
        """If the run joins any locks, returns whether this worker is likely to be the one that grants them."""
        changes = [_change(head, effect, is_new) for effect in effects]
        holders = (await self._apply(changes)).uncontested
        joined = [each.lock for each in changes if each.join]
        return all(key in holders and self.known.are_here(key, holders[key]) for key in joined) if joined else None

    async def visit_due(self) -> None:
        if self._share.includes("locks") and (due := await self._locks.due()):
            await self._apply([_Change(lock) for lock in due])

    async def _apply(self, changes: Sequence[_Change]) -> _Round:
        round = await self._batch(changes)
        for change in changes:
            for mailing in round.mailing.get(change.lock, ()):
                await asyncio.shield(mailing)
        return round

    async def _flush(self, changes: list[_Change]) -> _Round:
        visited = {each.lock for each in changes if each.join is None and each.leave is None}
        round = _Round({e.join.id for e in changes if e.join}, {e.leave for e in changes if e.leave}, visited)
        if Feature.FREE_LOCKS in self._features:
            counts = Counter(each.lock for each in changes)
            done = await self._take_shortcuts([e for e in changes if e.is_new and counts[e.lock] == 1], round)
            changes = [each for each in changes if each.lock not in done]
        joins, leaves = [each.join for each in changes if each.join], [each.leave for each in changes if each.leave]
        # Per lock, the holders to tell again; None for all of them.
        unsettled: dict[str, Collection[str] | None] = {
            each.lock: None if each.lock in visited or each.lock in round.unsure else round.joined for each in changes
        }
        if joins and leaves and round.joined.isdisjoint(leaves):
            await asyncio.gather(self._locks.join(joins), self._locks.leave(leaves))
        else:
            await self._locks.join(joins)
            await self._locks.leave(leaves)
        while unsettled:
            unsettled = await self._settle(unsettled, round)
        return round

    async def _take_shortcuts(self, changes: Sequence[_Change], round: _Round) -> set[str]:
        """Make the changes that need no look at a queue, and return their locks."""
        known, now = self.known, self._store.now()
        grants: list[Grant] = []
        freed: list[LockState] = []
        for key, join, leave, _ in changes:
            if join and not known.held_here(key):
                grants.append(take_free(join, now))
            elif leave and (state := known.untouched(key, leave)):
                freed.append(state)
            elif leave and (grant := known.pass_on(key, leave, self._stamps.next(now), now)):
                grants.append(grant)
        if not grants and not freed:
            return set()
        lost, all_freed, _ = await asyncio.gather(
            self._locks.replace_all((grant.old, grant.new) for grant in grants),
            self._locks.delete(freed),
            self._locks.leave([grant.old.holders[0].ticket for grant in grants if grant.old]),
        )
        for key in (*lost, *(state.key for state in freed)):
            known.forget(key)
        done = {state.key for state in freed if all_freed}
        for grant in grants:
            if (key := grant.new.key) not in lost:
                known.granted(grant)
                self._queues.note_holders(key, grant.new.holders)
                round.uncontested[key] = grant.new.holders
                self._tell(key, grant.letters, round)
                done.add(key)
            elif grant.old:
                round.unsure.add(key)
        return done

    async def _read(self, keys: Iterable[str], round: _Round) -> dict[str, LockState | None]:
        """The locks' documents. What is remembered will do if the holders have tickets, since those are read anyway."""
        found: dict[str, LockState | None] = {}
        unread = []
        for key in keys:
            state = None if key in round.visited else self.known.held_here(key)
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
        seen: list[tuple[LockState, list[Ticket]]] = []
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
            new = old
            if changed or (old and (due != old.due or not holders or must_be_told(old, front.tickets, round.joined))):
                writes.append((old, new := LockState(key, STORED_FORMAT, self._stamps.next(now), outcome.holders, due)))
            if new:
                seen.append((new, front.tickets))
            # Everyone that was read holds it now, so there may be room for some who were not read.
            if front.more and len(front.tickets) <= sum(each.run_id is not None for each in outcome.holders):
                again[key] = remind
                self._queues.forget(key)
        if before:
            await self._deliver(before)
        unsure = await self._locks.replace_all(writes)
        for state, tickets in seen:
            self.known.remember(state, tickets, now)
        for key in (*unsure, *damaged):
            self.known.forget(key)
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
