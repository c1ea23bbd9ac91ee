"""Which of a run's entries a fork begins with, and which of them have been undone. All of it is pure."""

from collections.abc import Sequence

from msgspec.structs import replace

from headrace.engine.failures import CLEANED_UP
from headrace.engine.replay.history import without_voided
from headrace.model.call_keys import ON_FAILURE, STATE, CallKey, CallKind
from headrace.model.journal import (
    AttemptFailed,
    Done,
    Ended,
    Entry,
    Fact,
    Failed,
    Forked,
    Interrupted,
    Received,
    Saved,
    Send,
    StartChild,
    Started,
    WriteDeadLetter,
)
from headrace.model.runs import Head, identity_of

_WORK = (CallKind.STEP, CallKind.CHILD)


def is_entity(journal: Sequence[Entry]) -> bool:
    return any(isinstance(entry, Saved) and entry.entity for entry in journal)


def fork_points(head: Head, journal: Sequence[Entry]) -> dict[CallKey, int]:
    """The steps and children of the present generation, each with how many entries of its history come before it.

    A call's place is that of its outcome, so that what ended beside it is reused. Clean-up after a stop has none.
    """
    if is_entity(journal):
        return {}
    history = without_voided(journal)
    stop = next((index for index, entry in enumerate(history) if isinstance(entry, Interrupted | Ended)), len(history))
    points: dict[CallKey, int] = {}
    for index, entry in enumerate(history[:stop]):
        if isinstance(entry, Done | Failed) and _is_work(entry) and not _is_compensation(entry):
            points[entry.call] = index
        elif (
            isinstance(entry, AttemptFailed | Started | StartChild) and _is_work(entry) and not _is_compensation(entry)
        ):
            points.setdefault(entry.call, index)
    for step in head.ongoing.steps if head.ongoing and head.ongoing.epoch == head.epoch else ():
        if stop == len(history):
            points.setdefault(CallKey(step.call), stop)
    return points


def fork_journal(head: Head, journal: Sequence[Entry], place: int, now: int) -> list[Entry]:
    """What a fork from that place begins with.

    Whatever had begun and not ended by then is left out, so that the fork's replay begins it anew: attempts, timers,
    children, locks and reminders. So is all that a replay on today's code sets again.
    """
    history = without_voided(journal)
    before = history[:place]
    over = {entry.call for entry in before if isinstance(entry, Done | Failed)}
    over |= {entry.call.cancelled for entry in before if isinstance(entry, Send) and entry.letter.kind == "cancel"}
    received = {entry.letter.id for entry in before if isinstance(entry, Received)}
    kept: list[Entry] = []
    for entry in before:
        match entry:
            case Done() | Failed() if entry.call.kind == CallKind.LOCK and entry.call.is_follow_up:
                pass
            case Failed():
                # A retry of the fork must not reopen the origin's child.
                kept.append(replace(entry, child_retries=None))
            case Saved():
                kept.append(replace(entry, retries=0, tags=()))
            case Done() | Received() | Forked() | WriteDeadLetter():
                kept.append(entry)
            case Fact() if entry.call != STATE and (entry.call.kind != CallKind.TIMER or entry.call in over):
                kept.append(entry)
            case StartChild() if entry.call in over or not entry.awaited:
                kept.append(entry)
            case Send() if not entry.letter.reminder or entry.letter.id in received:
                kept.append(entry)
    # If the origin is a fork too, the place may lie among the entries that it has copied.
    identity = next((entry.identity for entry in history[place:] if isinstance(entry, Forked)), identity_of(head))
    return [*kept, Forked(head.run_id, now, identity)]


def undone_by(reused: Sequence[Entry], journal: Sequence[Entry]) -> CallKey | None:
    """A step of this journal that may have undone a reused result, if there is one.

    Nothing says which step a compensation is for. It may be registered before or after that step, so it counts
    against all that is reused if it was registered by the time of the last of that.
    """
    history = without_voided(journal)
    stamps = {(entry.call, entry.at) for entry in reused if isinstance(entry, Done | Failed)}
    shared = [entry for entry in history if isinstance(entry, Done | Failed) and (entry.call, entry.at) in stamps]
    if not any(isinstance(entry, Done) and _is_work(entry) for entry in shared):
        return None
    places = {"", *(entry.call for entry in shared)}
    for entry in history:
        if isinstance(entry, Done | Failed | AttemptFailed) and entry.notes and entry.notes.registered_after in places:
            return entry.call
    return _clean_up_by_hand(history)


def _clean_up_by_hand(history: Sequence[Entry]) -> CallKey | None:
    """The first step of an `except` or `finally` block that led to the run's end. It may have undone anything."""
    ended = next((entry for entry in history if isinstance(entry, Ended)), None)
    cleaned_up = ended is not None and ended.no_retry == CLEANED_UP
    culprit = ended.culprit if ended and cleaned_up else None
    calls = [
        (index, entry)
        for index, entry in enumerate(history)
        if isinstance(entry, Done | Failed | AttemptFailed | StartChild) and _is_work(entry)
    ]
    for index, entry in enumerate(history):
        if isinstance(entry, Interrupted) or (isinstance(entry, Failed) and entry.call == culprit):
            later = (each for place, each in calls if place > index and not _is_compensation(each))
            return next((each.call for each in later), None)
    # The workflow itself raised, and no entry says where.
    return calls[-1][1].call if cleaned_up and calls and not _is_compensation(calls[-1][1]) else None


def _is_work(entry: Done | Failed | AttemptFailed | Started | StartChild) -> bool:
    call = entry.call
    return call.kind in _WORK and not call.is_follow_up and call.name != ON_FAILURE


def _is_compensation(entry: Entry) -> bool:
    notes = entry.notes if isinstance(entry, Done | Failed | AttemptFailed) else None
    return notes is not None and notes.registered_after is not None
