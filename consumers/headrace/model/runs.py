"""A run's head: the one document that says where the run is and who may continue it."""

import hashlib
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct

from headrace.model.topics import PROCESS

STORED_FORMAT = 1
MAX_CALLS = 250_000
MAX_CHILD_DEPTH = 50
_MAX_ERROR_CHARACTERS = 2000
_PARKERS_KEPT = 200


class Status(StrEnum):
    UNKNOWN = "UNKNOWN"
    NOT_STARTED = "NOT_STARTED"
    ENQUEUED = "ENQUEUED"
    RUNNING = "RUNNING"
    WAITING = "WAITING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    # A start that a debounce or a batch has passed on to another run.
    MERGED = "MERGED"

    @property
    def finished(self) -> bool:
        return self in FINISHED


ENDINGS = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)
FINISHED = (*ENDINGS, Status.MERGED)
OPEN = (Status.NOT_STARTED, Status.ENQUEUED, Status.RUNNING, Status.WAITING)


class Failure(Struct, frozen=True, omit_defaults=True):
    code: str
    message: str
    # The name of the exception's class, where there was one.
    type: str = ""
    # Where it was raised, with its causes. Only journals store it, so heads stay small and lists never have it.
    traceback: str = ""

    def __repr__(self) -> str:
        return f"Failure(code={self.code!r}, message={self.message!r}, type={self.type!r})"


CANCELLED = Failure("CANCELLED", "The run was cancelled")


def failure(code: str, message: str, type: str = "") -> Failure:
    """A failure that can always be stored, whatever the text held."""
    return Failure(*(text[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode() for text in (code, message, type)))


def without_traceback(why: Failure) -> Failure:
    return Failure(why.code, why.message, why.type) if why.traceback else why


class SlowStep(Struct, frozen=True, array_like=True):
    """An attempt that has been executing for long enough to be worth a write."""

    call: str
    label: str
    attempt: int
    started: int


class Ongoing(Struct, frozen=True, omit_defaults=True):
    """What a run is at, which its journal does not say. It holds only while the head has this epoch."""

    epoch: int
    steps: tuple[SlowStep, ...] = ()
    # The names of the signals that its code waits for, and the ids of those that it has and has not read.
    awaits: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    # What those steps last gave to `heartbeat`, as a JSON object by call.
    progress: bytes = b""


class Parked(Struct, frozen=True):
    since: int
    # The latest workers that could not continue the run. Each process tries once.
    by: tuple[str, ...]

    @classmethod
    def again(cls, old: "Parked | None", worker: str, now: int) -> "Parked":
        # Whole seconds, so that runs parked together share an update.
        since, by = (old.since, old.by) if old else (now - now % 1000, ())
        return cls(since, (*(each for each in by if each != worker), worker)[-_PARKERS_KEPT:])


class Sent(Struct, frozen=True):
    """Where a resume lies in Kafka: at or before this offset."""

    partition: int
    offset: int
    at: int


class Head(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The stored state of one run. `store/transitions.py` has every way in which it changes.

    Times are milliseconds on MongoDB's clock. A field at its default is not stored.
    """

    key: str = msgspec.field(name="_id")
    v: int
    workspace: str
    run_id: str
    workflow: str
    input: bytes = b"null"
    # Those of the input; see `Typed`.
    types: str = ""
    # Unique to the write that made this head, and sorted by arrival.
    order: str
    created: int
    status: Status
    # Raised whenever it gains or loses an owner, which fences off the writes of earlier ones.
    epoch: int
    # Counts towards the delivery cap. Raised when its owner dies.
    attempt: int
    # Raised by every delivery to the inbox.
    mail: int
    # Where the next resume goes, and where resumes go once a redirect is over.
    lane: str
    home: str = PROCESS
    # None until some worker has run the workflow's code.
    version: int | None = None
    owner: str | None = None
    due: int | None = None
    sent: Sent | None = None
    # `due`, kept while a resume is out, so that one sent again keeps its place.
    was_due: int | None = None
    # A resume for it was lost or passed over, and it became due again.
    bounced: bool = False
    # The queue of held runs that it is in.
    hold: str | None = None
    # Why it was held or redirected.
    reason: str | None = None
    # For the run of a flow: the version that it stays on, and a checksum of that.
    flow: int | None = None
    flow_mark: int = 0
    # For a flow's sub-process: the identity of the run that began them all.
    tree: str | None = None
    # The control that this start goes through, if any. Its input is then not a run's, and it never has an owner.
    joins: str | None = None
    # While it waits there: its group's name, when it joined that, and when a worker must look at it.
    group: str | None = None
    arrived: int | None = None
    look: int | None = None
    # The id of the run that took its place, and in that run's head how many it took.
    merged_into: str | None = None
    merged: int = 0
    waiting_for: str | None = None
    parked: Parked | None = None
    not_before: int | None = None
    deadline: int | None = None
    parent: str | None = None
    awaited: bool = False
    depth: int = 0
    ancestor_locks: tuple[str, ...] = ()
    cause: tuple[str, ...] = ()
    trace: str | None = None
    phase: str | None = None
    # Each is `name=value`; see `model/tags.py`.
    tags: tuple[str, ...] = ()
    # The id of the run that this one was forked or restarted from.
    origin: str | None = None
    # For a fork: the call that it was forked at, and the first pages of its journal; see `store/fork_copies.py`.
    origin_step: str | None = None
    copy_id: str = ""
    copy_pages: int = 0
    ongoing: Ongoing | None = None
    # A step has written chunks or checkpoints, so each new owner reads and fences their log.
    streams: bool = False
    # The first journal document that still counts, and the first whose effects may not have been carried out.
    base: int = 0
    outbox: int = 0
    # The page that holds a completed run's result.
    last: int | None = None
    # About how many bytes its next owner will have to hold, where that is much.
    size: int = 0
    # The epoch that its last owner left it at. While that stands, there is no earlier owner to fence off.
    left: int = 0
    # How often an operator has retried it.
    retries: int = 0
    error: Failure | None = None
    ended: int | None = None
    expiring: bool = False
    # A tombstone: all that is left of a deleted run, so that its start is not run again.
    deleted: bool = False
    # A tombstone's workflow. Triggers that give several workflows one id must still know whose it is.
    workflow_was: str | None = None


class Unclaim(NamedTuple):
    """What a head becomes when its owner lets go. Runs with equal unclaims share one update."""

    status: Status
    epoch: int
    # The mail count that the owner read before the inbox; None to let go whatever has come since.
    mail: int | None
    # Each of these is stored only if it is set.
    due: int | None = None
    lane: str | None = None
    attempt: int | None = None
    version: int | None = None
    waiting_for: str | None = None
    parked: Parked | None = None
    error: Failure | None = None
    base: int | None = None
    outbox: int | None = None
    last: int | None = None
    size: int | None = None
    left: int | None = None
    ongoing: Ongoing | None = None
    tags: tuple[str, ...] | None = None


def escape(name: str) -> str:
    """Frees a name of slashes, so that a key followed by a slash is a prefix of that run's ids alone."""
    return name.replace("%", "%25").replace("/", "%2F")


def unescape(text: str) -> str:
    return text.replace("%2F", "/").replace("%25", "%")


def scoped(workspace: str, name: str) -> str:
    """The key of a run, lock or queue within its workspace."""
    key = f"{workspace}/{name}"
    return key if key.count("/") == 1 and "%" not in key else f"{escape(workspace)}/{escape(name)}"


def unscoped(key: str) -> tuple[str, str]:
    workspace, name = map(unescape, key.split("/"))
    return workspace, name


class Stamps:
    """Makes `order` values: unique across workers, sorted by time and then by when they were made."""

    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._count = 0

    def next(self, time_ms: int) -> str:
        self._count += 1
        return f"{time_ms:012x}{self._count & 0xFFFFFFFF:08x}{self._salt}"


def order_at(time_ms: int) -> str:
    """A bound that sorts before every `order` of that millisecond."""
    return f"{time_ms:012x}"


def identity_of(head: Head) -> str:
    """What tells a run from any other, even an earlier one of its id."""
    return f"{head.key}/{head.order}"


def child_mark(parent: Head, run_id: str) -> str:
    """The suffix of a child's `order`, which tells it from a stranger that has the same run id."""
    return hashlib.blake2b(f"{identity_of(parent)}/{run_id}".encode(), digest_size=6).hexdigest()
