"""Which workflows a row change starts, and under which run ids."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from headrace.model import payloads
from headrace.model.errors import BadInput
from headrace.model.messages import MAX_CAUSE_DEPTH, Row, RowMessage, decode_row
from headrace.sdk.app import Catalog
from headrace.sdk.triggers import OnRow

Loop = Literal["own_chain", "depth"]
_ABSENT = object()
_encode = msgspec.json.Encoder().encode


class Listener(NamedTuple):
    workflow: str
    # Its place among the workflow's triggers.
    position: int
    trigger: OnRow
    paths: tuple[tuple[str, ...], ...]


class RowIndex:
    """Only the newest version of a workflow is triggered."""

    def __init__(self, catalog: Catalog) -> None:
        self._listeners: dict[tuple[str, str], list[Listener]] = {}
        self.worksheets: set[str] = set()
        self.has_functions = False
        for workflow, definition in catalog.newest.items():
            for position, trigger in enumerate(definition.triggers):
                if isinstance(trigger, OnRow):
                    paths = tuple(tuple(field.split(".")) for field in trigger.fields)
                    for event in dict.fromkeys(trigger.events):
                        listeners = self._listeners.setdefault((trigger.worksheet, event), [])
                        listeners.append(Listener(workflow, position, trigger, paths))
                    self.worksheets.add(trigger.worksheet)
                    self.has_functions |= trigger.when is not None

    def candidates(self, worksheet: str, row: Row | RowMessage) -> list[Listener]:
        """Those that match but for `when`. Images are decoded only for `fields`, which may raise BadInput."""
        listeners = self._listeners.get((worksheet, row.event or ""), [])
        if row.event != "updated" or not any(each.paths for each in listeners):
            return listeners
        before = payloads.decode(row.before)
        if before is None:
            return listeners
        after = payloads.decode(row.row)
        return [each for each in listeners if not each.paths or _any_changed(each.paths, before, after)]


def _any_changed(paths: Sequence[Sequence[str]], before: Any, after: Any) -> bool:
    for path in paths:
        if len(path) == 1 and after is not None:
            old, new = before.get(path[0], _ABSENT), after.get(path[0], _ABSENT)
        else:
            old, new = _at(before, path), _at(after, path)
        if old is not new and not _same(old, new):
            return True
    return False


def _at(value: Any, path: Sequence[str]) -> Any:
    """As in MongoDB, a number picks an array's element, and a name looks into all of them."""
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
    """A row that changes again within one message is another event."""
    return _digest(event_id, repeat) if repeat else event_id


def change_json(message: RowMessage, row: Row | RowMessage) -> bytes:
    """The run's input: a RowChange, with the images as they were sent."""
    names = {"workspace": message.workspace, "worksheet": message.worksheet, "row_id": row.row_id, "event": row.event}
    return _encode({**names, "row": row.row, "before": row.before})


def triggered_run_id(workflow: str, workspace: str, source: str, event_id: str, row_id: str | None = None) -> str:
    return f"{workflow[:40]}-{_digest(workflow, workspace, source, event_id, row_id)}"


def loop_of(listener: Listener, chain: Sequence[str]) -> Loop | None:
    """Why the loop guard stops this match, if it does."""
    if listener.workflow in chain and not listener.trigger.allow_self:
        return "own_chain"
    return "depth" if len(chain) >= MAX_CAUSE_DEPTH else None


def _digest(*parts: object) -> str:
    return hashlib.blake2b(_encode(parts), digest_size=12).hexdigest()
