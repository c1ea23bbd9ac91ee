"""Durations and rates, as programs pass them and as people type them."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

Duration = float | timedelta
DAY_MS = 86_400_000

_UNITS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_PERIOD_NAMES = {1: "s", 60: "min", 3600: "h", 86400: "d"}
# Far enough to mean "never", near enough that times still fit MongoDB's integers and Python's datetimes.
_LONGEST_SECONDS = 1000 * 365 * 86400.0
UNLIMITED = "unlimited"
_EPOCH = datetime.fromtimestamp(0, UTC)


def to_seconds(duration: Duration) -> float:
    """Convert a duration to seconds. A negative one counts as zero, so that `deadline - now` needs no check."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise ValueError(f"{duration!r} is not a duration: give seconds as a number, or a timedelta")
    return min(max(seconds, 0.0), _LONGEST_SECONDS)


def to_ms(duration: Duration) -> int:
    return math.ceil(to_seconds(duration) * 1000)


def to_datetime(time_ms: int) -> datetime:
    """Convert milliseconds since 1970 to a datetime, exactly, which a division by 1,000 would not be."""
    return _EPOCH + timedelta(milliseconds=time_ms)


def parse_duration(text: str) -> float:
    """Seconds, from text such as `90`, `30s` or `2h`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    unit = _UNITS.get(match[2] or "s") if match else None
    if match is None or unit is None:
        raise ValueError(f"{text!r} is not a duration: write it like 90, 500ms, 30s, 5min, 2h or 7d")
    return to_seconds(float(match[1]) * unit)


@dataclass(frozen=True, slots=True)
class Rate:
    count: int
    period_seconds: int

    def __str__(self) -> str:
        return f"{self.count}/{_PERIOD_NAMES[self.period_seconds]}"


def parse_rate(text: str) -> Rate | None:
    """A rate from text such as `100/min`; None for `unlimited`."""
    cleaned = str(text).strip().lower()
    if cleaned == UNLIMITED:
        return None
    match = re.fullmatch(r"(\d{1,12})\s*/\s*([a-z]+)", cleaned)
    if match is None or _UNITS.get(match[2]) not in _PERIOD_NAMES or int(match[1]) == 0:
        raise ValueError(
            f"{text!r} is not a rate: write a count above zero like 10/s, 100/min, 5000/h or 20000/d, or {UNLIMITED}"
        )
    return Rate(int(match[1]), int(_UNITS[match[2]]))


def seconds_since(time_ms: int | None, now_ms: int) -> float | None:
    return None if time_ms is None else max(0, now_ms - time_ms) / 1000
