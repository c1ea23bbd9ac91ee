"""A schedule as it is stored: what it says, and how far it has got."""

from typing import Literal

import msgspec
from msgspec import Struct

from headrace.model.runs import STORED_FORMAT

Overlap = Literal["skip", "allow", "queue", "replace"]
CatchUp = Literal["latest", "skip", "all"]


class Plan(Struct, frozen=True, kw_only=True):
    """What a schedule starts, and when. Either `cron` or `every_ms` is set."""

    workflow: str
    cron: str | None
    tz: str
    every_ms: int | None
    overlap: Overlap
    catch_up: CatchUp
    input: bytes
    types: str = ""


class ScheduleState(Struct, frozen=True, kw_only=True):
    """A stored schedule. Times are milliseconds on MongoDB's clock. A field that is None is not stored."""

    key: str = msgspec.field(name="_id")
    v: int = STORED_FORMAT
    workspace: str
    name: str
    plan: Plan
    # Unique to the latest write, which was conditional on the one before.
    revision: str
    # When a worker whose code has this plan last said so. None for a schedule that an operator made.
    seen: int | None = None
    paused: bool = False
    # The first tick that has not been dealt with, and when a worker must next look.
    next_tick: int | None = None
    due: int | None = None
    # Decided, and perhaps not yet in Kafka: the ticks to start, and a run that they replace.
    starting: tuple[int, ...] = ()
    cancelling: str | None = None
    last_run: str | None = None
    last_started: int = 0
    # Ticks that met an open run under overlap="skip".
    skipped: int = 0
