"""Workflows that start when a row changes or a record arrives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from headrace.model.messages import DEFAULT_WORKSPACE, RowEvent


@dataclass(frozen=True)
class RowChange:
    worksheet: str
    row_id: str
    event: RowEvent
    row: Any = None
    before: Any = None


@dataclass(frozen=True)
class OnRow:
    worksheet: str
    events: Sequence[RowEvent] = ("created", "updated", "deleted")
    fields: Sequence[str] = ()
    when: Callable[[RowChange], object] | None = None


@dataclass(frozen=True)
class OnTopic:
    topic: str
    run_id: Callable[[Any], object] | None = None
    workspace: str | Callable[[Any], str] = DEFAULT_WORKSPACE
    start: Literal["earliest", "latest"] = "latest"


Trigger = OnRow | OnTopic
