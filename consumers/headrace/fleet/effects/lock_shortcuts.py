"""Changes to a lock that take one round trip and no read. Each is a conditional write, and falls back on the queue.

A free lock is taken by an insert and left by a delete. Its holder has no ticket. The document's version is the ticket's
id until a second run finds it and writes a new one, so the delete misses exactly when somebody may be waiting.

A busy lock is passed to the next of the waiters that this worker has just seen.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from headrace.engine.rules.locks import settle
from headrace.fleet.effects.local import LocalRuns
from headrace.model.letters import Delivery
from headrace.model.locks import Holder, LockState, Ticket
from headrace.model.runs import STORED_FORMAT, scoped, unscoped

_LOCKS_REMEMBERED = 5000
# An older run that joins through another worker may be passed over for this long.
_WAITERS_TRUSTED_MS = 500


class Grant(NamedTuple):
    old: LockState | None
    new: LockState
    letters: list[Delivery]


class _Known(NamedTuple):
    state: LockState
    # The oldest waiters, if they all simply queue, and when they were read.
    waiters: Sequence[Ticket]
    read_at: int


class KnownLocks:
    """Held locks as this worker last wrote or read them."""

    def __init__(self, local: LocalRuns) -> None:
        self._local = local
        self._known: dict[str, _Known] = {}

    def remember(self, state: LockState, tickets: Sequence[Ticket] = (), read_at: int = 0) -> None:
        self.forget(state.key)
        if state.holders:
            plain = all(each.on_conflict == "queue" and each.limit == 1 for each in tickets)
            waiters = [each for each in tickets if plain and each.id != state.holders[0].ticket]
            self._known[state.key] = _Known(state, sorted(waiters, key=lambda each: each.order), read_at)
            if len(self._known) > _LOCKS_REMEMBERED:
                self.forget(next(iter(self._known)))

    def forget(self, key: str) -> None:
        self._known.pop(key, None)

    def granted_at(self, key: str) -> int:
        return max(holder.since for holder in known.state.holders) if (known := self._known.get(key)) else 0

    def are_here(self, key: str, holders: Sequence[Holder | Ticket]) -> bool:
        workspace = unscoped(key)[0]
        return all(each.run_id is not None and self._local.has(scoped(workspace, each.run_id)) for each in holders)

    def held_here(self, key: str) -> LockState | None:
        known = self._known.get(key)
        return known.state if known and self.are_here(key, known.state.holders) else None

    def untouched(self, key: str, ticket: str) -> LockState | None:
        """The lock, if that ticket found it free and nobody is known to have come since."""
        known = self._known.get(key)
        return known.state if known and known.state.version == ticket else None

    def pass_on(self, key: str, ticket: str, version: str, now: int) -> Grant | None:
        """The grant to the next waiter, if that ticket is the only holder and the waiter is in this worker."""
        if (known := self._known.get(key)) is None or now - known.read_at > _WAITERS_TRUSTED_MS:
            return None
        old, first = known.state, known.waiters[:1]
        if [(each.ticket, each.on_conflict) for each in old.holders] != [(ticket, None)]:
            return None
        return _grant(old, first[0], version, now) if first and self.are_here(key, first) else None

    def granted(self, grant: Grant) -> None:
        known = self._known.get(grant.new.key) if grant.old else None
        self.remember(grant.new, known.waiters if known else (), known.read_at if known else 0)


def take_free(ticket: Ticket, now: int) -> Grant:
    grant = _grant(None, ticket, ticket.id, now)
    grant.new.holders = tuple(replace(holder, on_conflict=ticket.on_conflict) for holder in grant.new.holders)
    return grant


def must_be_told(state: LockState, tickets: Sequence[Ticket], joined: Collection[str]) -> bool:
    """Whether the document needs a new version, so that no shortcut is taken past these tickets."""
    if len(state.holders) == 1 and state.holders[0].ticket == state.version:
        return len(tickets) > 1 or any(each.id in joined for each in tickets)
    supersedes = any(each.id in joined and each.on_conflict in ("latest", "replace") for each in tickets)
    return supersedes and any(each.on_conflict == "queue" for each in tickets)


def implied_tickets(state: LockState, left: Collection[str]) -> list[Ticket]:
    """The tickets that its holders would have had, less those that have `left`."""
    return [
        Ticket(each.ticket, STORED_FORMAT, state.key, each.run_id, each.order, each.on_conflict, each.limit)
        for each in state.holders
        if each.on_conflict and each.run_id and each.ticket not in left
    ]


def _grant(old: LockState | None, ticket: Ticket, version: str, now: int) -> Grant:
    workspace, name = unscoped(ticket.lock)
    outcome = settle(name, old.holders if old else (), [ticket], None, now)
    letters = [Delivery(scoped(workspace, run_id), letter) for run_id, letter in outcome.letters]
    return Grant(old, LockState(ticket.lock, STORED_FORMAT, version, outcome.holders, outcome.due), letters)
