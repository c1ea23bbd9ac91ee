"""What a row's event does to its stored date. Events may come in any order, and any number of times."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from headrace.model import records
from headrace.model.durations import DAY_MS
from headrace.model.records import Record
from headrace.model.row_dates import RowDate

Outcome = Literal[
    "set", "kept", "past", "deleted", "missing", "unreadable", "unmatched", "loop", "over_cap", "older", "upgrading"
]
# How long a row with no pending date is remembered, so that an older event cannot bring one back.
REMEMBER_MS = 30 * DAY_MS
_SEEN = 8
# An event that is dated further ahead would outrank its row's real changes until then.
_MOST_SKEW_MS = 60_000
_ORDER = re.compile(rb"[0-9a-f]{16}(?:[0-9a-f]{12}(?:[0-9a-f]{5})?)?")


class DateChange(Struct, gc=False):
    """One event, as one trigger sees it."""

    # What would be stored if the row had no other event. Its `seen` is this event alone.
    date: RowDate
    # `set` asks for a run, `loop` only keeps one that is pending, and any other says why there is none.
    # None is not decided yet.
    verdict: Outcome | None
    is_backfill: bool = False


def event_time(record: Record, now: int) -> int:
    return record.timestamp_ms if 0 < record.timestamp_ms <= now + _MOST_SKEW_MS else now


def event_order(record: Record, position: int | None = None) -> str:
    """Order the events of one millisecond: by the sender's count, then the offset, then the place in a message.

    A record that is moved takes what is known of this along, since its offset changes.
    """
    given = record.headers.get(records.EVENT_ORDER, b"") if record.headers else b""
    order = given.decode() if _ORDER.fullmatch(given) else "0" * 16
    if len(order) == 16:
        order += f"{record.offset:012x}"
    return order if position is None or len(order) > 28 else f"{order}{position:05x}"


def follow(old: RowDate | None, change: DateChange, now: int, *, has_room: bool) -> tuple[RowDate, Outcome | None]:
    """Return the date after an event, which is `old` itself if nothing changes, and the outcome if there is one yet."""
    event, verdict = change.date, change.verdict
    if old is None:
        new = replace(event)
    elif event.seen == old.seen[-1:]:
        if verdict is None or not old.undecided:
            return old, None
        new = _after(old, replace(event, at=old.at, order=old.order), old.seen)
    elif event.seen[0] in old.seen or (event.at, event.order) <= (old.at, old.order):
        return _follow_older(old, change, now, has_room)
    else:
        new = _after(old, event, (*old.seen, *event.seen)[-_SEEN:])
    if verdict is None:
        return _idle(new, now, undecided=True), None
    if verdict != "set" and (verdict != "loop" or new.since is None):
        new.since = None
        return _idle(new, now), verdict
    is_known = new.since is not None
    new.since = new.at if new.since is None else min(new.since, new.at)
    new, outcome = _arm(new, now, has_room)
    return new, "kept" if is_known and outcome == "set" else outcome


def _after(old: RowDate, event: RowDate, seen: tuple[int, ...]) -> RowDate:
    new = replace(event, seen=seen, fired=old.fired, placed=old.placed or old.due is not None)
    if old.time == event.time and old.since is not None:
        # The run is caused by the event that set its time, whatever else has been edited since.
        new.since, new.cause, new.lane = old.since, old.cause, old.lane
    return new


def _follow_older(old: RowDate, change: DateChange, now: int, has_room: bool) -> tuple[RowDate, Outcome | None]:
    """An older event changes no time. It can only show whether the row had its time before that passed."""
    event = change.date
    if change.verdict is None:
        return old, None
    if old.time is None or event.time != old.time or old.due is not None or event.at > old.at:
        return old, "older"
    if old.undecided and change.verdict == "unmatched" and old.since is not None and old.since <= event.at:
        return replace(old, since=None), "older"
    if old.undecided and change.verdict == "set" and old.since is None:
        return replace(old, since=event.at, cause=event.cause, lane=event.lane), "older"
    if change.verdict == "set" and old.since is not None and event.at <= old.time < old.since and old.fired != old.time:
        earlier = replace(old, since=event.at)
        return (earlier, "older") if old.undecided else _arm(replace(earlier, input=event.input), now, has_room)
    return old, "older"


def _arm(date: RowDate, now: int, has_room: bool) -> tuple[RowDate, Outcome]:
    assert date.time is not None
    assert date.since is not None
    if date.fired == date.time or (date.time < date.since and not date.fires_past):
        return _idle(date, now), "past"
    if not (has_room or date.placed):
        return _idle(date, now, undecided=True), "over_cap"
    date.due, date.expires, date.placed = date.time, None, False
    return date, "set"


def _idle(date: RowDate, now: int, *, undecided: bool = False) -> RowDate:
    date.due = date.input = None
    date.undecided, date.placed = undecided, undecided and date.placed
    # If it were forgotten, the row's next edit would fire it again.
    must_stay = date.fires_past and date.fired is not None and date.fired == date.time
    date.expires = None if must_stay else now + REMEMBER_MS
    return date
