"""Limits on steps, as they are stored. Times are milliseconds on MongoDB's clock."""

import hashlib
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from headrace.model.durations import Rate, parse_rate
from headrace.model.runs import escape

# The reason under which waiting steps are counted.
STEP_LIMIT = "step-limit"
MAX_CONCURRENCY = 1_000_000
# A worker reads operators' changes this often.
TERMS_KEPT_MS = 500
Per = Literal["fleet", "workspace"]


class Terms(NamedTuple):
    """What each division of a limit allows."""

    rate: Rate | None
    concurrency: int | None


class Declared(Struct, frozen=True):
    """A limit as the code has it."""

    rate: str | None
    concurrency: int | None
    per: Per
    keyed: bool
    steps: tuple[str, ...] = ()


class StoredLimit(Struct, frozen=True):
    name: str = msgspec.field(name="_id")
    declared: Declared
    # An operator's values. "unlimited" and 0 lift the code's.
    rate: str | None = None
    concurrency: int | None = None

    @property
    def terms(self) -> Terms:
        rate = self.rate or self.declared.rate
        concurrency = self.declared.concurrency if self.concurrency is None else self.concurrency
        return Terms(parse_rate(rate) if rate else None, concurrency or None)


class Share(Struct, frozen=True, array_like=True):
    """The permits that one worker has of a division. It writes them whole, so a repeated write adds nothing."""

    worker: str
    at: int
    # Those whose steps have not ended, and those whose starts are not yet in the window.
    places: int
    unreported: int
    # The tickets that this write has served. They are deleted next.
    served: tuple[str, ...] = ()
    # The version that it wrote, by which it knows a write whose answer was lost.
    version: str = ""


class Division(Struct, kw_only=True):
    """One workspace's or key's part of a limit, or all of one that is not divided."""

    id: str = msgspec.field(name="_id")
    v: int
    version: str = ""
    # Only if the limit is divided by workspace.
    workspace: str | None = None
    # The sliding window: times and how many starts count from each, oldest first.
    starts: list[tuple[int, int]] = []
    shares: list[Share] = []
    paused_until: int = 0
    # While there is a queue, starts are spread out, and the next comes no sooner than this.
    paced_until: float = 0
    # Whether there may be tickets. It is set after they are stored, and cleared only by a write that has found none.
    queued: bool = False
    # The turn that is being served, and by a hash of the workspace the latest turn that it was given, and when.
    turn: int = 0
    turns: dict[str, tuple[int, int]] = {}
    due: int | None = None
    expires: int | None = None


class StepTicket(Struct, kw_only=True, omit_defaults=True):
    """A step's place in the queue of a division."""

    id: str = msgspec.field(name="_id")
    v: int
    run: str
    workspace: str
    # Of the latest owner that waited with it. An earlier one may not change it.
    epoch: int
    # None while it is set aside, because its run did not come when it was called.
    division: str | None = None
    turn: int
    order: str
    # When its run was told that its turn is near, or was last seen in a worker's memory.
    called: int | None = None


def period_ms(terms: Terms) -> int:
    """With no rate, a second of starts is kept, to tell how fast places come free."""
    return 1000 * (terms.rate.period_seconds if terms.rate else 1)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def division_id(limit: str, workspace: str | None, key_digest: str) -> str:
    return f"{escape(limit)}/{escape(workspace or '')}/{key_digest}"


def check_concurrency(concurrency: object) -> None:
    if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
        raise ValueError(f"concurrency must be a whole number from 1 to {MAX_CONCURRENCY:,}")
