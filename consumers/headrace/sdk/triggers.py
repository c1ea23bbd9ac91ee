"""Workflows that start when a row changes, a row's date comes or a record arrives."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, time, timedelta
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from headrace.model.errors import BadInput, ConfigError
from headrace.model.messages import DEFAULT_WORKSPACE, RowEvent
from headrace.model.payloads import check_name
from headrace.model.topics import TOPICS

EVENTS: tuple[RowEvent, ...] = get_args(RowEvent)
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?")
_TOPIC_NAME = re.compile(r"(?!\.{1,2}$)[A-Za-z0-9._-]{1,249}")


@dataclass(frozen=True)
class RowChange:
    """What `when` is given, and the input of the run. An image that the event lacks is None."""

    worksheet: str
    row_id: str
    event: RowEvent
    row: Any = None
    before: Any = None
    workspace: str = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class TopicRecord:
    """What `run_id` and `workspace` are given. Bytes of a key or header that are not UTF-8 appear as escapes."""

    value: Any
    key: str | None
    headers: Mapping[str, str]
    topic: str
    partition: int
    offset: int
    timestamp: datetime


@dataclass(frozen=True)
class OnRow:
    """A trigger that starts a run when a worksheet's row changes.

    `fields` narrows updates to those that change one of them. `allow_self` lets the workflow's own chain fire it.
    """

    worksheet: str
    events: Sequence[RowEvent] = EVENTS
    fields: Sequence[str] = ()
    when: Callable[[RowChange], object] | None = None
    allow_self: bool = False

    def __post_init__(self) -> None:
        _check_name(self.worksheet, "OnRow's worksheet")
        what = f"OnRow({self.worksheet!r})"
        object.__setattr__(self, "events", _texts(self.events, f"{what}: events"))
        object.__setattr__(self, "fields", _texts(self.fields, f"{what}: fields"))
        if not self.events or not set(self.events) <= set(EVENTS):
            raise ConfigError(f"{what}: events must be some of {', '.join(EVENTS)}, not {list(self.events)}")
        for field in self.fields:
            if not all(field.split(".")):
                raise ConfigError(f"{what}: {field!r} is not a field; write it like status or address.city")
        if self.fields and "updated" not in self.events:
            raise ConfigError(f"{what}: fields applies to updates, and events leaves them out")
        if self.when is not None:
            _check_function(self.when, f"{what}: when")


@dataclass(frozen=True)
class OnRowDate:
    """A trigger that starts one run at a time taken from a row, and follows the row's edits and deletion.

    The time is the date in `field`, moved by `offset`, at the time of day `at` in the zone `tz`. `past` says what
    becomes of a time that had passed when the row got it. The run's input is the row's latest RowChange.
    """

    worksheet: str
    field: str
    _: KW_ONLY
    offset: timedelta = timedelta()
    at: str | time | None = None
    tz: str = "UTC"
    when: Callable[[RowChange], object] | None = None
    past: Literal["skip", "fire"] = "skip"
    allow_self: bool = False

    def __post_init__(self) -> None:
        _check_name(self.worksheet, "OnRowDate's worksheet")
        what = f"OnRowDate({self.worksheet!r})"
        if not isinstance(self.field, str) or not all(self.field.split(".")):
            raise ConfigError(f"{what}: {self.field!r} is not a field; write it like due or contract.ends")
        if not isinstance(self.offset, timedelta):
            raise ConfigError(f"{what}: offset must be a timedelta, such as timedelta(days=-3) for three days before")
        if isinstance(self.at, str) and (parts := _TIME_OF_DAY.fullmatch(self.at.strip())):
            object.__setattr__(self, "at", time(int(parts[1]), int(parts[2]), int(parts[3] or 0)))
        if self.at is not None and (not isinstance(self.at, time) or self.at.tzinfo):
            raise ConfigError(f"{what}: at must be a time of day such as '09:00' or '17:30', with its zone in tz=")
        if self.at is not None and self.offset % timedelta(days=1):
            raise ConfigError(f"{what}: at= sets the time of day, so offset must be whole days")
        if isinstance(self.tz, ZoneInfo):
            object.__setattr__(self, "tz", self.tz.key)
        try:
            ZoneInfo(self.tz)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise ConfigError(
                f"{what}: {self.tz!r} is not a time zone: give an IANA name such as Europe/Berlin"
            ) from None
        if self.past not in ("skip", "fire"):
            raise ConfigError(f"{what}: past must be 'skip' or 'fire'")
        if self.when is not None:
            _check_function(self.when, f"{what}: when")


@dataclass(frozen=True)
class OnTopic:
    """A trigger that starts a run for each record of a topic of your own, with its value as the input.

    The value is JSON, unless `decode` is given: a function from its bytes to the input.
    """

    topic: str
    run_id: Callable[[TopicRecord], object] | None = None
    workspace: str | Callable[[TopicRecord], object] = DEFAULT_WORKSPACE
    start: Literal["earliest", "latest"] = "latest"
    decode: Callable[[bytes], object] | None = None

    def __post_init__(self) -> None:
        what = f"OnTopic({self.topic!r})"
        if not isinstance(self.topic, str) or not _TOPIC_NAME.fullmatch(self.topic):
            raise ConfigError(f"{what}: a topic's name is up to 249 letters, digits, dots, dashes and underscores")
        if any(self.topic == own.name for own in TOPICS):
            raise ConfigError(f"{what}: that is one of Headrace's own topics")
        if self.start not in ("earliest", "latest"):
            raise ConfigError(f"{what}: start must be 'earliest' or 'latest'")
        if self.run_id is not None:
            _check_function(self.run_id, f"{what}: run_id")
        if self.decode is not None:
            _check_function(self.decode, f"{what}: decode")
        if callable(self.workspace):
            _check_function(self.workspace, f"{what}: workspace")
        else:
            _check_name(self.workspace, f"{what}: workspace")

    @property
    def has_functions(self) -> bool:
        return self.run_id is not None or self.decode is not None or callable(self.workspace)


Trigger = OnRow | OnRowDate | OnTopic


def _check_name(name: object, what: str) -> None:
    try:
        check_name(name, what)
    except BadInput as error:
        raise ConfigError(error.message) from None


def _texts(given: object, what: str) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    if not isinstance(given, Collection) or not all(isinstance(each, str) for each in given):
        raise ConfigError(f"{what} must be a list of names")
    return tuple(given)


def _check_function(function: Any, what: str) -> None:
    problem = ConfigError(f"{what} must be a plain function of one argument")
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise problem
    if inspect.isfunction(function):
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise problem from None
