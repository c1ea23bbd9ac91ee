"""Which of a run's entries a fork begins with, and which of them have been undone. All of it is pure."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile

from msgspec.structs import replace

from headrace.engine.failures import CLEANED_UP
from headrace.engine.replay.history import without_voided
from headrace.engine.replay.hook_history import hook_of, hooks_in
from headrace.model.call_keys import ON_FAILURE, STATE, CallKey, CallKind
from headrace.model.errors import Refused
from headrace.model.journal import (
    AttemptFailed,
    CloseHook,
    Done,
    Ended,
    Entry,
    Fact,
    Failed,
    Forked,
    HookAddress,
    Interrupted,
    OpenHook,
    Received,
    Saved,
    Send,
    StartChild,
    Started,
    WriteDeadLetter,
)
from headrace.model.runs import Head, Status, identity_of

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
    children, locks and reminders. So is all that a replay on today's code sets again. Raises Refused if it would have
    to wait for one of this run's hooks.
    """
    history = without_voided(journal)
    before = history[:place]
    over = {entry.call for entry in before if isinstance(entry, Done | Failed)}
    over |= {entry.call.cancelled for entry in before if isinstance(entry, Send) and entry.letter.kind == "cancel"}
    received = {entry.letter.id for entry in before if isinstance(entry, Received)}
    last_state = next((each for each in reversed(before) if isinstance(each, Fact) and each.call == STATE), None)
    anew = _hooks_to_open_anew(head, history, place)
    kept: list[Entry] = []
    for entry in before:
        match entry:
            case Done() | Failed() if entry.call.kind == CallKind.LOCK and entry.call.is_follow_up:
                pass
            case OpenHook() | HookAddress() | CloseHook() | Fact() if entry.call.kind == CallKind.HOOK:
                if hook_of(entry.call) not in anew:
                    kept.append(replace(entry, reused=True) if isinstance(entry, OpenHook) else entry)
            case Failed():
                # A retry of the fork must not reopen the origin's child.
                kept.append(replace(entry, child_retries=None))
            case Saved():
                kept.append(replace(entry, retries=0, tags=()))
            case Done() | Received() | Forked() | WriteDeadLetter():
                kept.append(entry)
            case Fact() if entry.call == STATE and entry is not last_state:
                pass
            case Fact() if entry.call.kind != CallKind.TIMER or entry.call in over:
                kept.append(entry)
            case StartChild() if _is_work(entry) and (entry.call in over or not entry.awaited):
                kept.append(entry)
            case Send() if not entry.letter.reminder or entry.letter.id in received:
                kept.append(entry)
    # If the origin is a fork too, the place may lie among the entries that it has copied.
    identity = next((entry.identity for entry in history[place:] if isinstance(entry, Forked)), identity_of(head))
    return [*kept, Forked(head.run_id, now, identity)]


def _hooks_to_open_anew(head: Head, history: Sequence[Entry], place: int) -> set[CallKey]:
    """Those from before that place which the fork needs a callback to, and whose tokens no reused call has had.

    A token leads to one run only, so a fork cannot wait for a callback to one that has been given out.
    """
    anew: set[CallKey] = set()
    at_last = {hook.entry.call: hook for hook in hooks_in(history)}
    calls = (index for index, entry in enumerate(history[:place]) if _may_give_token_out(entry))
    last_call = max(calls, default=-1)
    unused = {entry.call for entry in history[last_call + 1 : place] if isinstance(entry, OpenHook)}
    for hook in hooks_in(history[:place]):
        key, later = hook.entry.call, at_last[hook.entry.call]
        # A run that stopped before its first wait would have come to one.
        waits = later.waits_begun or int(not later.closed and head.status is not Status.COMPLETED)
        if waits - hook.waits_ended <= len(hook.callbacks) - hook.answers and (key not in unused or hook.callbacks):
            continue
        if key not in unused or hook.callbacks or (later.is_awaited and not head.status.finished):
            raise Refused(
                f"Run {head.run_id} cannot be forked from there: its hook {key.name} is still awaited at that step, "
                "and callbacks to its token reach only this run. Fork from a step before the hook was opened or after "
                "it was answered, or restart the run"
            )
        anew.add(key)
    return anew


def _may_give_token_out(entry: Entry) -> bool:
    return isinstance(entry, StartChild | Send) or (isinstance(entry, Done | Failed) and _is_work(entry))


def undone_by(reused: Sequence[Entry], journal: Sequence[Entry]) -> str | None:
    """Name what in this journal may have undone a reused result, if anything has.

    Nothing says which step a compensation is for. It may be for any that follows its registration, for the one just
    before, or for an earlier call of that one. Several that were registered together reach as many steps back.
    """
    history = without_voided(journal)
    stamps = {(entry.call, entry.at) for entry in reused if isinstance(entry, Done)}
    places = {entry.call: index for index, entry in enumerate(history) if isinstance(entry, Done | Failed)}
    results = [entry for entry in history if isinstance(entry, Done) and _is_work(entry)]
    if not (shared := [entry.call for entry in results if (entry.call, entry.at) in stamps]):
        return None
    names = {call.series for call in shared}
    together: dict[str, dict[CallKey, None]] = defaultdict(dict)
    for entry in history:
        if isinstance(entry, Done | Failed | AttemptFailed) and entry.notes and _is_compensation(entry):
            together[entry.notes.registered_after or ""][entry.call] = None
    for after, compensations in together.items():
        count = bisect_right(results, places.get(CallKey(after), -1), key=lambda entry: places[entry.call])
        just_before = results[max(0, count - len(compensations)) : count]
        if count <= len(shared) or any(entry.call.series in names for entry in just_before):
            return f"the compensation {next(iter(compensations))}"
    return "the clean-up" if _has_cleaned_up_by_hand(history) else None


def _has_cleaned_up_by_hand(history: Sequence[Entry]) -> bool:
    """Whether `except` or `finally` blocks made calls on the way to the run's end. They may have undone anything."""
    calls = [
        entry
        for entry in history
        if isinstance(entry, Interrupted)
        or (isinstance(entry, Done | Failed | AttemptFailed | StartChild) and _is_work(entry))
    ]
    own = [entry for entry in calls if not _is_compensation(entry)]
    if any(isinstance(entry, Interrupted) for entry in own):
        return not all(isinstance(entry, Interrupted) for entry in dropwhile(lambda e: type(e) is not Interrupted, own))
    ended = next((entry for entry in history if isinstance(entry, Ended)), None)
    if ended is None or ended.no_retry != CLEANED_UP:
        return False
    # Compensations alone explain it, unless other calls follow the failure.
    return len(own) == len(calls) or any(type(e) is Failed and e.call == ended.culprit for e in own[:-1])


def _is_work(entry: Done | Failed | AttemptFailed | Started | StartChild) -> bool:
    call = entry.call
    return call.kind in _WORK and not call.is_follow_up and call.name != ON_FAILURE


def _is_compensation(entry: Entry) -> bool:
    notes = entry.notes if isinstance(entry, Done | Failed | AttemptFailed) else None
    return notes is not None and notes.registered_after is not None
