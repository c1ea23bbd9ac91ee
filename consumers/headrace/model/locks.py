"""Locks and their waiters, as stored."""

import msgspec
from msgspec import Struct

from headrace.model.journal import OnConflict


class Holder(Struct, frozen=True, omit_defaults=True):
    ticket: str
    since: int
    # Higher with every grant of this key.
    fence: int
    limit: int
    order: str = ""
    # None when it is held from outside a workflow.
    run_id: str | None = None
    value: str | None = None
    # When a run is overdue, or an outside holder's time is up.
    until: int | None = None
    # Only for a run that found the lock free, and so has no ticket to say it.
    on_conflict: OnConflict | None = None


class Ticket(Struct, frozen=True, omit_defaults=True):
    """One acquisition by one run. It exists from joining until leaving, unless the run found the lock free."""

    id: str = msgspec.field(name="_id")
    v: int
    lock: str
    run_id: str
    order: str
    on_conflict: OnConflict
    limit: int
    max_hold_ms: int | None = None


class LockState(Struct, omit_defaults=True):
    key: str = msgspec.field(name="_id")
    v: int
    # Replaced by every write, which is conditional on it.
    version: str
    holders: tuple[Holder, ...] = ()
    # When a worker must look at it again.
    due: int | None = None
