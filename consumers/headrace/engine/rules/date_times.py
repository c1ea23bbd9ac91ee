"""Reading a date from a row, and working out when its trigger fires."""

import re
from datetime import UTC, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from headrace.model.durations import to_datetime
from headrace.sdk.triggers import OnRowDate

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ]\d\d:\d\d)")
# Seconds from 1973 to 5138, and milliseconds from 1973 on. A smaller number may be 20270105 or a spreadsheet's day.
_LEAST_SECONDS, _LEAST_MS = 1e8, 1e11
_DAY, _MS = timedelta(days=1), timedelta(milliseconds=1)
_EPOCH = to_datetime(0)


def firing_time(trigger: OnRowDate, value: Any) -> int | None:
    """In milliseconds since 1970, or None if the value is not a date."""
    zone = ZoneInfo(trigger.tz)
    # Whole days are the calendar's, so they keep the time of day when the clocks change. The rest is elapsed time.
    days = int(trigger.offset / _DAY) * _DAY
    try:
        local = _read(value, zone)
        if days:
            local += days
        if isinstance(trigger.at, time):
            local = datetime.combine(local.date(), trigger.at, zone)
        return (local.astimezone(UTC) + (trigger.offset - days) - _EPOCH) // _MS
    except (ValueError, OverflowError):
        return None


def _read(value: Any, zone: ZoneInfo) -> datetime:
    if type(value) is dict and value.keys() == {"$date"}:
        value = value["$date"]
        if type(value) is dict and type(digits := value.get("$numberLong")) is str:
            value = int(digits)
        if type(value) is int:
            return to_datetime(value).astimezone(zone)
    if type(value) in (int, float) and value >= _LEAST_SECONDS:
        return to_datetime(round(value if value >= _LEAST_MS else value * 1000)).astimezone(zone)
    if type(value) is str and _ISO.match(text := value.strip().upper()):
        given = datetime.fromisoformat(text)
        return given.astimezone(zone) if given.tzinfo else given.replace(tzinfo=zone)
    raise ValueError("not a date")
