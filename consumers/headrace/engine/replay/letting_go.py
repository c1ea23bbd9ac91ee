"""Whether an owner keeps a run or lets go of it, and what the head then becomes. All of it is pure."""

from collections.abc import Callable
from itertools import count

from msgspec import Struct

from headrace.engine.replay.interface import Decision, Waits
from headrace.engine.rules.delivery import QUARANTINE_FROM, group_size, is_suspect
from headrace.model.journal import Ended
from headrace.model.runs import Head, Parked, Status, Unclaim, without_traceback
from headrace.model.topics import ROUTER

UNKNOWN_WORKFLOW_AFTER_MS = 600_000
# A shorter wait costs less than letting go and coming back.
_SHORT_WAIT_MS = 50
# How long a run with nothing to execute stays in memory; how long while its lock is being passed on, or updates keep
# coming; and the most bytes of input and journal that it may have.
STAY_MS = 1000
LONGEST_STAY_MS = 5000
STAY_BYTES = 16_384
# The most children that one run starts at once, or waits for, within its own worker. A wider fan-out is spread.
LOCAL_CHILDREN = 16
# Deeper children take their turn in Kafka, so that a runaway recursion cannot outrun its cancel.
LOCAL_DEPTH = 4


class Activity(Struct, gc=False):
    """What the owner is doing for a run whose entries are all stored."""

    steps_executing: bool = False
    steps_ready: bool = False
    # It is carrying out effects or reading mail.
    in_io: bool = False
    # It starts nothing new, and lets go when what is under way has ended.
    stopping: bool = False
    # It lets go at once.
    forced: bool = False
    # The run is new, mail is streaming in, and the lane has room.
    signal_is_likely: bool = False
    # Until when it may stay with nothing to execute. 0 if it may not.
    stay_until: int = 0
    # It waits for something that this worker is about to give it.
    outcome_is_near: bool = False


class Stay(Struct, frozen=True, gc=False):
    """Keep the run, and look again at this time, or else at its next event."""

    until: int | None = None
    # It needs no slot meanwhile.
    idle: bool = False


class LetGo(Struct, frozen=True, gc=False):
    # It has work to do now, so its head is made due.
    unfinished: bool


def rest(decision: Decision, activity: Activity, now: int) -> Stay | LetGo:
    """Choose between staying and letting go, given the run's latest decision."""
    wake_at = decision.wake_at
    busy = activity.in_io or (activity.steps_executing and decision.ended is None)
    pressing = activity.steps_ready or (wake_at is not None and wake_at - now <= _SHORT_WAIT_MS)
    if activity.forced or (activity.stopping and not busy):
        return LetGo(busy or pressing or decision.mail is not None)
    if activity.stay_until > now and not (busy or activity.steps_ready or decision.mail is not None):
        if wake_at is not None and wake_at <= activity.stay_until:
            return Stay(wake_at, idle=True)
        if activity.outcome_is_near:
            return Stay(activity.stay_until, idle=True)
    if busy or pressing:
        return Stay(None if activity.stopping else wake_at)
    # A signal often follows its start, and an unclaim and a claim cost several times the rest of such a run.
    if decision.awaits_signal and activity.signal_is_likely:
        return Stay(now + _SHORT_WAIT_MS)
    return LetGo(decision.mail is not None)


def hears_of_all(waits: Waits, is_here: Callable[[str], bool], lock_is_here: bool, is_asked_here: bool) -> bool:
    """Whether a run that stayed would hear at once of all that it waits for.

    Mail from another worker reaches an owned run only by a poll, which is slower than being claimed again.
    """
    children = waits.children
    if waits.retry or (waits.locks and not lock_is_here) or (waits.message and not is_asked_here):
        return False
    return len(children) <= LOCAL_CHILDREN and all(map(is_here, children))


def end_of_stay(since: int, moved_at: int) -> int:
    """A stay goes on for as long as what the run waits for keeps moving, up to a bound."""
    return min(max(since, moved_at) + STAY_MS, since + LONGEST_STAY_MS)


class Standing(Struct, gc=False):
    """What the engine knows of a run at its unclaim."""

    ended: Ended | None
    version: int | None
    # It has passed the delivery cap, and been resumed once to handle that.
    capped: bool
    closing: bool
    parked: str | None
    wake_at: int | None = None
    waiting_for: str = ""


class Handover(Struct, gc=False):
    """What the owner knows of a run at its unclaim."""

    unfinished: bool
    # The mail count that was known before the inbox was last read.
    mail: int
    # The name in which the run is parked, if it is.
    worker: str
    # Its state was saved under this claim.
    saved: bool = False
    # Its workflow belongs on the Router lane.
    slow: bool = False
    # Its code held the event loop.
    isolate: bool = False
    # The page of its ending.
    last: int | None = None


def unclaim_of(head: Head, max_attempts: int, run: Standing, owner: Handover, now: int) -> Unclaim:
    version = run.version if run.version != head.version else None
    over = run.ended is not None or run.closing
    capped = run.capped or (over and head.attempt > max_attempts)
    reset = 1 if head.attempt > 1 and not capped else None
    if owner.isolate and run.ended is None:
        # Its next delivery is the first at which it has a quarantine process to itself.
        alone = next(each for each in count(max(head.attempt, QUARANTINE_FROM)) if group_size(each, max_attempts) == 1)
        return Unclaim(Status.ENQUEUED, head.epoch, None, due=now, lane=ROUTER, attempt=alone, version=version)
    if owner.unfinished:
        attempt = reset if owner.saved else None
        return Unclaim(Status.ENQUEUED, head.epoch, None, due=now, version=version, attempt=attempt)
    if run.ended is not None:
        status, error = run.ended.status, run.ended.failure and without_traceback(run.ended.failure)
        last = None if error else owner.last
        return Unclaim(status, head.epoch, owner.mail, attempt=reset, version=version, error=error, last=last)
    if run.parked is not None:
        parked = Parked.again(head.parked, owner.worker, now)
        return Unclaim(
            Status.WAITING,
            head.epoch,
            owner.mail,
            due=parked.since + UNKNOWN_WORKFLOW_AFTER_MS if run.version is None else None,
            waiting_for=run.parked,
            parked=parked,
            version=version if owner.saved else None,
        )
    lane = ROUTER if owner.slow or is_suspect(reset or head.attempt) else head.home
    return Unclaim(
        Status.WAITING,
        head.epoch,
        owner.mail,
        due=run.wake_at,
        lane=lane if lane != head.lane else None,
        attempt=reset,
        version=version,
        waiting_for=run.waiting_for,
    )
