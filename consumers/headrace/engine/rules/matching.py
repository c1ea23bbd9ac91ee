"""Which workflows a row change starts, and under which run ids."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from headrace.model import payloads, records
from headrace.model.errors import BadInput, Code
from headrace.model.flows import LABEL
from headrace.model.messages import MAX_CAUSE_DEPTH, Row, RowMessage, decode_row
from headrace.model.records import Headers, Record
from headrace.model.row_dates import RowDate
from headrace.model.runs import scoped
from headrace.sdk.catalog import Catalog
from headrace.sdk.triggers import OnRow, OnRowDate

Loop = Literal["own_chain", "depth"]
_ABSENT = object()
_REMEMBERED = 10_000
_encode = msgspec.json.Encoder().encode
_fields_of = msgspec.json.Decoder(dict[str, Raw] | None).decode


class RowListener(NamedTuple):
    workflow: str
    # Its place among the workflow's triggers.
    position: int
    trigger: OnRow | OnRowDate
    paths: tuple[tuple[str, ...], ...]
    locked: bool = False
    # What a date trigger's stored dates know it by, from one deploy to the next.
    name: str = ""
    of_flow: bool = False
    # A flow's `when`, in CEL.
    when: str = ""

    @property
    def label(self) -> str:
        """For metrics, which must not grow with tenants' names."""
        return LABEL if self.of_flow else self.workflow


def _declared(catalog: Catalog) -> Iterator[RowListener]:
    """Only the newest version of a workflow is triggered."""
    for workflow, definition in catalog.newest.items():
        taken: set[str] = set()
        for position, trigger in enumerate(definition.triggers):
            if isinstance(trigger, OnRow):
                yield RowListener(workflow, position, trigger, (), definition.lock is not None)
            elif isinstance(trigger, OnRowDate):
                parts = trigger.worksheet, trigger.field, trigger.offset.total_seconds()
                taken.add(name := next(each for n in count() if (each := _digest(*parts, n)[:12]) not in taken))
                yield RowListener(workflow, position, trigger, (), definition.lock is not None, name)


@lru_cache(maxsize=_REMEMBERED)
def _paths(fields: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """Many workspaces watch the same fields, and share these."""
    return tuple(tuple(field.split(".")) for field in fields)


class _Listeners:
    """The listeners of one worksheet and event."""

    __slots__ = ("all", "keys", "without_fields")

    def __init__(self, listeners: list[RowListener]) -> None:
        self.all = listeners
        self.without_fields = [each for each in listeners if not each.paths]
        # The top-level keys that their fields can lie under.
        paths = (path for each in listeners for path in each.paths)
        self.keys = tuple(dict.fromkeys(key for path in paths for key in (path[0], ".".join(path))))


class RowIndex:
    """Finds the triggers that a row change may fire: the app's, or the `listeners` of one workspace's flows."""

    __slots__ = ("_dates", "_listeners", "has_functions", "worksheets")

    def __init__(self, catalog: Catalog | None = None, listeners: Sequence[RowListener] = ()) -> None:
        found: dict[tuple[str, str | None], list[RowListener]] = {}
        self._dates: dict[str, list[RowListener]] = {}
        every = [*(() if catalog is None else _declared(catalog)), *listeners]
        for each in every:
            if not isinstance(trigger := each.trigger, OnRow):
                self._dates.setdefault(trigger.worksheet, []).append(each)
                continue
            narrowed = each._replace(paths=_paths(tuple(trigger.fields))) if trigger.fields else each
            for event in dict.fromkeys(trigger.events):
                found.setdefault((trigger.worksheet, event), []).append(narrowed if event == "updated" else each)
        self._listeners = {key: _Listeners(its) for key, its in found.items()}
        self.worksheets = frozenset(each.trigger.worksheet for each in every)
        self.has_functions = any(each.trigger.when for each in every)

    def dates(self, worksheet: str) -> Sequence[RowListener]:
        """The date triggers, which every event of a row concerns."""
        return self._dates.get(worksheet, ())

    def is_retired(self, date: RowDate) -> bool:
        """Whether the trigger that set this date is no longer here. No edit has moved it since."""
        listeners = (each for its in self._dates.values() for each in its)
        return not any(each.name == date.trigger and each.workflow == date.workflow for each in listeners)

    def candidates(self, worksheet: str, row: Row | RowMessage) -> list[RowListener]:
        """List the listeners that the row matches, before their `when` is asked.

        Only watched fields whose bytes differ are decoded. One that cannot be raises BadInput.
        """
        listeners = self._listeners.get((worksheet, row.event))
        if listeners is None:
            return []
        if not (keys := listeners.keys) or (before := _split(row.before)) is None:
            return listeners.all
        after = _split(row.row) or {}
        if list(map(before.get, keys)) == list(map(after.get, keys)):
            return listeners.without_fields
        differing = [key for key in keys if before.get(key) != after.get(key)]
        old, new = ({key: payloads.decode(raw[key]) for key in differing if key in raw} for raw in (before, after))
        return [
            each
            for each in listeners.all
            if not each.paths or not all(_same(_at(old, path), _at(new, path)) for path in each.paths)
        ]


def field_of(image: Raw, field: str) -> Any:
    """One field of a row, or None if it has none. A field that cannot be decoded raises BadInput."""
    fields, path = _split(image) or {}, field.split(".")
    value = _at({key: payloads.decode(fields[key]) for key in (path[0], field) if key in fields}, path)
    return None if value is _ABSENT else value


def _split(image: Raw) -> dict[str, Raw] | None:
    try:
        return _fields_of(image)
    except msgspec.DecodeError as error:
        raise BadInput(Code.INVALID_JSON, f"the row cannot be read: {error}") from None


def _at(value: Any, path: Sequence[str]) -> Any:
    """Follow a dotted path. As in MongoDB, a number picks an array's element, and a name looks into all of them."""
    for depth, name in enumerate(path):
        if type(value) is dict:
            # A column's name may itself hold dots.
            if (rest := ".".join(path[depth:])) in value:
                return value[rest]
            value = value.get(name, _ABSENT)
        elif type(value) is not list:
            return _ABSENT
        elif name.isdecimal():
            value = value[int(name)] if int(name) < len(value) else _ABSENT
        else:
            return [found for each in value if (found := _at(each, path[depth:])) is not _ABSENT] or _ABSENT
    return value


def _same(one: Any, other: Any) -> bool:
    """Equality as JSON has it: 1 is 1.0, but true is not 1."""
    if one != other:
        return False
    if type(one) is dict:
        return all(_same(value, other[name]) for name, value in one.items())
    if type(one) is list:
        return all(map(_same, one, other))
    return (type(one) is bool) == (type(other) is bool)


class BatchRow(NamedTuple):
    data: Raw
    row: Row | BadInput
    # How many earlier rows of the message have the same id.
    repeat: int


def batch_rows(rows: Sequence[Raw]) -> Iterator[BatchRow]:
    seen: dict[str, int] = {}
    for data in rows:
        try:
            row = decode_row(data)
        except BadInput as error:
            yield BatchRow(data, error, 0)
        else:
            seen[row.row_id] = seen.get(row.row_id, -1) + 1
            yield BatchRow(data, row, seen[row.row_id])


def repeated_event_id(event_id: str, repeat: int) -> str:
    """Derive the id of a row's further change within one message, which is an event of its own."""
    return _digest(event_id, repeat) if repeat else event_id


class _Change(msgspec.Struct, gc=False):
    workspace: str
    worksheet: str
    row_id: str | None
    event: str | None
    row: Raw
    before: Raw
    field_types: Raw | msgspec.UnsetType = msgspec.UNSET


def change_json(message: RowMessage, row: Row | RowMessage) -> bytes:
    """The run's input: a RowChange, with the images as they were sent."""
    return _encode(_Change(message.workspace, message.worksheet, row.row_id, row.event, row.row, row.before))


def date_input(message: RowMessage, row: Row | RowMessage, *, with_types: bool) -> bytes:
    """The input of a date's run. It may be stored for years, so `before` is left out."""
    change = _Change(message.workspace, message.worksheet, row.row_id, row.event, row.row, Raw(payloads.NULL))
    if with_types:
        change.field_types = row.field_types
    return _encode(change)


def date_key(workspace: str, row_id: str, listener: RowListener) -> str:
    return scoped(workspace, _digest(listener.workflow, listener.name, row_id))


def short_hash(event_id: str) -> int:
    return int(_digest(event_id)[:12], 16)


def triggered_run_id(workflow: str, workspace: str, source: str, event_id: str, row_id: str | None = None) -> str:
    return f"{workflow[:40]}-{_digest(workflow, workspace, source, event_id, row_id)}"


def start_key(record: Record, message: RowMessage, row_id: str, *, locked: bool) -> bytes:
    """Choose a start's Kafka key. Starts keep their order only within a partition.

    So one row's starts share a key, and so do all from one partition that may compete for a lock.
    """
    place = f"{record.lane}/{record.partition}" if locked else f"{message.worksheet}/{row_id}"
    return f"{message.workspace}/{place}".encode()


class PartitionOrder:
    """Keeps triggered runs in the order of their records.

    Runs are ordered by timestamp, and timestamps need not rise along a partition, because producers' clocks differ.
    """

    def __init__(self) -> None:
        # Two generations: the older is dropped whole when the newer is full.
        self._latest: dict[tuple[str, int, str], int] = {}
        self._older: dict[tuple[str, int, str], int] = {}

    def headers(self, record: Record, workspace: str, now: int) -> Headers:
        """Make the headers that put this record's start behind those of its workspace's earlier records."""
        # A record that was redriven or moved is not in its first place, and only its time tells where it belongs.
        if record.timestamp_ms <= 0 or (record.headers and records.MESSAGE_ID in record.headers):
            return {}
        if len(self._latest) >= _REMEMBERED:
            self._older, self._latest = self._latest, {}
        key = (record.lane, record.partition, workspace)
        latest = max(self._latest.get(key) or self._older.get(key, 0), min(record.timestamp_ms, now))
        self._latest[key] = latest
        return {records.ORDER_TIMESTAMP: b"%d" % latest} if latest > record.timestamp_ms else {}


def loop_of(listener: RowListener, chain: Sequence[str]) -> Loop | None:
    """Why the loop guard stops this match, if it does."""
    if listener.workflow in chain and not listener.trigger.allow_self:
        return "own_chain"
    return "depth" if len(chain) >= MAX_CAUSE_DEPTH else None


def _digest(*parts: object) -> str:
    return hashlib.blake2b(_encode(parts), digest_size=12).hexdigest()
