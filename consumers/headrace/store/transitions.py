"""Every way in which a head is made, changed or removed. No other code writes a status.

A row says which statuses it leads from (`before`) and to (`after`), what MongoDB checks in the same atomic write
(`guard`), and what it does to the other fields. A head that fails the guard is left as it is: someone else was first.

The epoch rises whenever a run gains or loses an owner. A guard on it therefore turns away a former owner's late write,
and a write that is repeated because its outcome was unknown.

The writes are built from these rows, the simulation checks every stored change against them, and `make states` draws
docs/states.md from them.
"""

from collections.abc import Iterable

from msgspec.structs import fields

from headrace.model.groups import UNGROUPED
from headrace.model.runs import ENDINGS, FINISHED, OPEN, STORED_FORMAT, Head, Status
from headrace.model.topics import ROUTER
from headrace.store.transition_kinds import BEFORE, GIVEN, IF_GIVEN, Birth, Given, Removal, Transition

NOT_STARTED, ENQUEUED, RUNNING, WAITING = Status.NOT_STARTED, Status.ENQUEUED, Status.RUNNING, Status.WAITING
FAILED, CANCELLED = Status.FAILED, Status.CANCELLED

NOW = Given("now")
NEXT_EPOCH = Given("next_epoch")
_LISTED = {"$in": Given("keys")}
_KNOWN_FORMAT = {"$lte": STORED_FORMAT}

# New heads. Until one of these is applied, a head in memory has the status UNKNOWN and the epoch 0.

START = Birth(
    "The worker that read the start, or owns the parent, has room for the run, and owns it at once.",
    after=(RUNNING,),
    sets={"epoch": 1, "owner": GIVEN, "version": IF_GIVEN},
)
ENQUEUE = Birth(
    "The run cannot execute where its start was read, or where its parent is.",
    after=(ENQUEUED,),
    sets={"due": GIVEN, "lane": GIVEN, "reason": IF_GIVEN},
)
DELAY = Birth(
    "The start names a later time.",
    after=(WAITING,),
    sets={"due": GIVEN, "lane": GIVEN, "reason": IF_GIVEN, "waiting_for": "its start time"},
)
HOLD = Birth(
    "A soft limit, a workflow's rate or a pause holds the run back.",
    after=(NOT_STARTED,),
    sets={"hold": GIVEN, "reason": GIVEN},
)
REFUSE = Birth(
    "The start is over a hard limit or the delivery cap, its workflow is disabled, or it fits no group.",
    after=(FAILED, CANCELLED),
    sets={"error": GIVEN, "ended": GIVEN, "reason": IF_GIVEN},
)
GROUP = Birth(
    "The start waits in a debounce or a batch.",
    after=(NOT_STARTED,),
    sets={"reason": GIVEN, "look": GIVEN, "group": IF_GIVEN, "arrived": IF_GIVEN, "size": IF_GIVEN},
)
MERGE_AT_ONCE = Birth(
    "The start is in a batch that is full already.",
    after=(Status.MERGED,),
    sets={"merged_into": GIVEN, "error": GIVEN, "ended": GIVEN},
)

# In a debounce or a batch.

_UNGROUPED = {"_id": _LISTED, "status": BEFORE, "reason": UNGROUPED}
_OF_A_GROUP = ("group", "arrived", "look")

JOIN_GROUP = Transition(
    "A start that had no group has reached its time, and its key function has answered.",
    before=(NOT_STARTED,),
    guard=_UNGROUPED,
    sets=dict.fromkeys(("reason", "size", *_OF_A_GROUP), GIVEN),
)
REFUSE_UNGROUPED = Transition(
    "Its key function has failed, or its input has the wrong type.",
    before=(NOT_STARTED,),
    after=(FAILED,),
    guard=_UNGROUPED,
    sets={"error": GIVEN, "ended": NOW},
    unsets=("look", "reason"),
)
PUT_OFF = Transition(
    "The start must wait longer: its burst goes on, or this worker lacks its workflow.",
    before=(NOT_STARTED,),
    guard={"_id": _LISTED, "look": {"$exists": True}},
    sets={"look": GIVEN},
)
PUT_OFF_GROUP = Transition(
    "The burst goes on, and later starts of it will bring the next look.",
    before=(NOT_STARTED,),
    guard={"group": GIVEN, "arrived": {"$lte": Given("by")}, "look": {"$lt": Given("look")}},
    sets={"look": GIVEN},
    index="group",
)
MERGE = Transition(
    "The group closes, and a run takes the place of its starts.",
    before=(NOT_STARTED,),
    after=(Status.MERGED,),
    guard={"_id": _LISTED, "group": GIVEN},
    sets={"merged_into": GIVEN, "error": GIVEN, "ended": NOW},
    unsets=(*_OF_A_GROUP, "reason"),
)

# On the way to an owner.

RELEASE = Transition(
    "The throttle lets a held run go.",
    before=(NOT_STARTED,),
    after=(ENQUEUED,),
    guard={"_id": _LISTED, "status": BEFORE},
    sets={"due": NOW, "lane": ROUTER},
    unsets=("hold",),
)
WAKE = Transition(
    "Mail has come for a waiting run.",
    before=(WAITING,),
    after=(ENQUEUED,),
    guard={"_id": _LISTED, "status": BEFORE},
    sets={"due": NOW},
    increments=("mail",),
)
MARK_SENT = Transition(
    "Kafka has acknowledged a resume for a run that was due.",
    before=(ENQUEUED, WAITING),
    after=(ENQUEUED,),
    guard={"_id": _LISTED, "epoch": GIVEN, "due": {"$exists": True}},
    sets={"sent": GIVEN},
    renames={"due": "was_due"},
)
TAKE_BACK = Transition(
    "The resume is no longer unread and no worker claimed the run, so it is due again.",
    before=(ENQUEUED,),
    guard={"lane": GIVEN, "sent.at": {"$gte": 0, "$lt": Given("seen_at")}, "$or": Given("outside_unread")},
    sets={"bounced": True},
    unsets=("sent",),
    renames={"was_due": "due"},
    index="sent",
)
CLAIM = Transition(
    "A worker takes the run, on reading its resume, on waking or recovering it, or on finding it parked.",
    before=(ENQUEUED, WAITING),
    after=(RUNNING,),
    guard={"_id": _LISTED, "epoch": GIVEN, "status": BEFORE},
    sets={"owner": GIVEN, "v": STORED_FORMAT},
    increments=("epoch",),
    unsets=("due", "sent", "was_due", "bounced", "waiting_for", "parked"),
)


def note_claim(heads: Iterable[Head], owner: str) -> None:
    """Bring a claimant's copies up to date. They keep `parked`, which says who has tried the run before."""
    for head in heads:
        head.owner, head.status, head.epoch = owner, RUNNING, head.epoch + 1


# While it is owned.

REFUND = Transition(
    "The replay shows that the run was only waiting when its owner died, so it gets that delivery back.",
    before=(RUNNING,),
    guard={"_id": _LISTED, "epoch": GIVEN},
    sets={"attempt": 1},
)
SET_PHASE = Transition(
    "The workflow names its phase.",
    before=(RUNNING,),
    guard={"_id": Given("key"), "epoch": GIVEN},
    sets={"phase": GIVEN},
)
SET_WAITING_FOR = Transition(
    "The owner says what holds the run up.",
    before=(RUNNING,),
    guard={"_id": Given("key"), "epoch": GIVEN},
    sets={"waiting_for": GIVEN},
)
CLEAR_WAITING_FOR = Transition(
    "Nothing holds the run up any more.",
    before=(RUNNING,),
    guard={"_id": Given("key"), "epoch": GIVEN},
    unsets=("waiting_for",),
)
SET_ONGOING = Transition(
    "The owner notes the steps that have been executing for a while.",
    before=(RUNNING,),
    guard={"_id": Given("key"), "epoch": GIVEN},
    sets={"ongoing": GIVEN},
)
SET_STREAMS = Transition(
    "The owner is about to write the first chunk or checkpoint of a step.",
    before=(RUNNING,),
    guard={"_id": Given("key"), "epoch": GIVEN},
    sets={"streams": True},
)
SET_TAGS = Transition(
    "The owner stores the tags that the workflow has set, since it has not let go soon after.",
    before=(RUNNING,),
    guard={"_id": Given("key"), "epoch": GIVEN},
    sets={"tags": GIVEN},
)

# The owner unclaims it. The guard on the mail count keeps a run owned if mail came after its inbox was read.

_STILL_OWNED = {"_id": _LISTED, "epoch": GIVEN, "mail": IF_GIVEN}
_PROGRESS = dict.fromkeys(("attempt", "version", "base", "outbox", "ongoing", "tags"), IF_GIVEN)
_FOR_THE_NEXT_OWNER = dict.fromkeys(("lane", "size", "left"), IF_GIVEN)

FINISH = Transition(
    "The workflow has ended, and its outbox is done.",
    before=(RUNNING,),
    after=ENDINGS,
    guard=_STILL_OWNED,
    sets={"epoch": NEXT_EPOCH, "ended": NOW, "error": IF_GIVEN, "last": IF_GIVEN, **_PROGRESS},
    unsets=("owner",),
)
WAIT = Transition(
    "The run has nothing to execute until a time or a letter, or is parked.",
    before=(RUNNING,),
    after=(WAITING,),
    guard=_STILL_OWNED,
    sets={
        "epoch": NEXT_EPOCH,
        "due": IF_GIVEN,
        "waiting_for": IF_GIVEN,
        "parked": IF_GIVEN,
        **_PROGRESS,
        **_FOR_THE_NEXT_OWNER,
    },
    unsets=("owner",),
)
YIELD = Transition(
    "The run has work left, but its owner is stopping, has no room for it or sends it to quarantine.",
    before=(RUNNING,),
    after=(ENQUEUED,),
    guard=_STILL_OWNED,
    sets={"epoch": NEXT_EPOCH, "due": GIVEN, **_PROGRESS, **_FOR_THE_NEXT_OWNER},
    unsets=("owner",),
)

# Its owner is gone.

HAND_BACK = Transition(
    "The owner was shutting down, so the run is not charged a delivery.",
    before=(RUNNING,),
    after=(ENQUEUED,),
    guard={"owner": GIVEN},
    sets={"due": NOW},
    increments=("epoch",),
    unsets=("owner",),
    index="owned",
)
RECOVER = Transition(
    "The owner died, and the run is charged a delivery.",
    before=(RUNNING,),
    after=(ENQUEUED,),
    guard={"owner": GIVEN, "attempt": {"$lt": Given("last_trusted")}},
    sets={"due": GIVEN},
    increments=("epoch", "attempt"),
    unsets=("owner",),
    index="owned",
)
RECOVER_SUSPECT = Transition(
    "So many owners have died that the run goes to quarantine.",
    before=(RUNNING,),
    after=(ENQUEUED,),
    guard={"owner": GIVEN, "attempt": {"$gte": Given("last_trusted")}},
    sets={"due": GIVEN, "lane": ROUTER},
    increments=("epoch", "attempt"),
    unsets=("owner",),
    index="owned",
)

# From outside. Any other cancel is mail, which the run's next owner reads.

_NEVER_OWNED_OR_AWAITED = {
    "_id": _LISTED,
    "epoch": 0,
    "status": {"$in": [status.value for status in OPEN]},
    "awaited": None,
    "v": _KNOWN_FORMAT,
}

COUNT_MAIL = Transition(
    "Mail has come for a run that is not waiting.",
    before=(NOT_STARTED, ENQUEUED, RUNNING, *FINISHED),
    guard={"_id": _LISTED, "status": {"$ne": WAITING.value}},
    increments=("mail",),
)
CANCEL = Transition(
    "A worker finds a cancel for a run that was never owned and that no parent awaits.",
    before=(NOT_STARTED, ENQUEUED, WAITING),
    after=(CANCELLED,),
    guard=_NEVER_OWNED_OR_AWAITED,
    sets={"epoch": 1, "error": GIVEN, "ended": NOW},
    unsets=("hold", "sent", "was_due", "waiting_for", "due", *_OF_A_GROUP),
)
PURGE = Transition(
    "An operator cancels such runs in bulk. They are left due, so that a worker refuses their mail.",
    before=(NOT_STARTED, ENQUEUED, WAITING),
    after=(CANCELLED,),
    guard=_NEVER_OWNED_OR_AWAITED,
    sets={"epoch": 1, "error": GIVEN, "ended": NOW, "due": NOW},
    unsets=("hold", "sent", "was_due", "waiting_for", *_OF_A_GROUP),
)

# After it has finished.

CLEAR_DUE = Transition(
    "A worker has refused the mail of a purged run.",
    before=FINISHED,
    guard={"_id": _LISTED, "epoch": GIVEN},
    unsets=("due",),
)
RETRY = Transition(
    "An operator retries the run, or its parent.",
    before=(FAILED,),
    after=(ENQUEUED,),
    guard={"_id": _LISTED, "status": BEFORE, "retries": GIVEN, "expiring": {"$exists": False}, "v": _KNOWN_FORMAT},
    sets={"due": NOW, "attempt": 1},
    increments=("epoch", "retries"),
    unsets=("error", "ended"),
)
MARK_EXPIRING = Transition(
    "The run has passed its retention, and can no longer be retried.",
    before=FINISHED,
    guard={"_id": _LISTED, "epoch": GIVEN, "ended": {"$lt": Given("ended_before")}},
    sets={"expiring": True},
)
MARK_DELETING = Transition(
    "Someone deletes the run, so it can no longer be retried.",
    before=FINISHED,
    guard={"_id": _LISTED, "epoch": GIVEN, "ended": {"$gte": 0}, "v": _KNOWN_FORMAT},
    sets={"expiring": True},
)
# With no names, a head is in no list. It keeps what a released worker needs to take a start for a duplicate.
_NO_NAMES = dict.fromkeys(("workspace", "run_id", "workflow"), "")
_IN_A_TOMBSTONE = ("ended", "expiring", "deleted", "workflow_was")
LEAVE_TOMBSTONE = Transition(
    "The run's journal and mail have been deleted, but Kafka may still have its start. Only its ids are kept.",
    before=FINISHED,
    guard={"_id": _LISTED, "expiring": True, "deleted": None},
    sets={**_NO_NAMES, "ended": NOW, "deleted": True, "workflow_was": GIVEN},
    unsets=tuple(each.name for each in fields(Head) if not each.required and each.name not in _IN_A_TOMBSTONE),
)
EXPIRE = Removal(
    "All else that was stored for the run has been deleted.",
    before=FINISHED,
    guard={"_id": _LISTED, "expiring": True},
)
ERASE = Removal(
    "Its workspace is being erased.",
    before=(*OPEN, *FINISHED),
    guard={"_id": _LISTED, "order": IF_GIVEN},
)

TABLE = {name: row for name, row in globals().items() if isinstance(row, Birth | Transition | Removal)}
