"""Workflows that start when a row changes or a record arrives."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

from headrace.model.errors import BadInput, ConfigError
from headrace.model.messages import DEFAULT_WORKSPACE, RowEvent
from headrace.model.payloads import check_name
from headrace.model.topics import TOPICS

EVENTS: tuple[RowEvent, ...] = get_args(RowEvent)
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


Trigger = OnRow | OnTopic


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
