"""A lock that nobody else wants: one insert takes it, and one delete leaves it.

Its holder has no ticket. The document's version is the ticket's id until a second run finds it and writes a new one,
so the delete misses exactly when somebody may be waiting.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from headrace.engine.rules.locks import settle
from headrace.model.letters import Delivery
from headrace.model.locks import LockState, Ticket
from headrace.model.runs import STORED_FORMAT, scoped, unscoped
from headrace.store.store import Store


async def take_free(store: Store, tickets: Sequence[Ticket]) -> list[tuple[LockState, list[Delivery]]]:
    """Take those of the locks that have no document. Returns each as it is stored now, with its grant."""
    now, taken = store.now(), []
    for ticket in tickets:
        workspace, name = unscoped(ticket.lock)
        outcome = settle(name, (), [ticket], None, now)
        holders = tuple(replace(holder, on_conflict=ticket.on_conflict) for holder in outcome.holders)
        grants = [Delivery(scoped(workspace, run_id), letter) for run_id, letter in outcome.letters]
        taken.append((LockState(ticket.lock, STORED_FORMAT, ticket.id, holders, outcome.due), grants))
    lost = await store.locks.replace_all((None, state) for state, _ in taken)
    return [(state, grants) for state, grants in taken if state.key not in lost]


def is_untouched(state: LockState) -> bool:
    return len(state.holders) == 1 and state.holders[0].ticket == state.version


def implied_tickets(state: LockState, left: Collection[str]) -> list[Ticket]:
    """The tickets that its holders would have had, less those that have `left`."""
    return [
        Ticket(each.ticket, STORED_FORMAT, state.key, each.run_id, each.order, each.on_conflict, each.limit)
        for each in state.holders
        if each.on_conflict and each.run_id and each.ticket not in left
    ]
