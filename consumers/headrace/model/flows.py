"""Flows as they are stored and reported. Their format is in `flows/schema.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from headrace.model.errors import BadInput, Code

NEEDS_THE_EXTRA = "flows need the extra of that name: install Headrace as headrace[flows], or in a clone as '.[flows]'"
# In place of a flow's name, in metrics.
LABEL = "flow"


@dataclass(frozen=True)
class FlowMistake:
    """One mistake in a flow. `place` is a path such as `steps[2].http.url`."""

    message: str
    line: int | None = None
    place: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"line {self.line}" if self.line else "", self.place, self.message)))


class InvalidFlow(BadInput):
    """A flow cannot be published. `mistakes` has all that were found."""

    def __init__(self, mistakes: Sequence[FlowMistake]) -> None:
        super().__init__(Code.INVALID_FLOW, "\n".join(map(str, mistakes)))
        self.args, self.mistakes = (mistakes,), list(mistakes)


class FlowVersion(NamedTuple):
    """One version of one flow, which never changes."""

    workspace: str
    name: str
    version: int


class FlowEntry(Struct, omit_defaults=True, gc=False):
    """Which version of a flow is in force, and what must be known of it before a run exists."""

    key: str = field(name="_id")
    v: int
    workspace: str
    name: str
    # 0 once the flow is deleted.
    version: int
    # A checksum of that version's document.
    mark: int
    # The highest that has been in force.
    latest: int
    changed: int
    # The JSON of an `Outline`.
    outline: bytes
    disabled: bool = False
    # When its `row_date` triggers last changed. Its document has `look` until their dates have been set anew.
    dates_since: int = 0


class Offers(Struct, frozen=True, omit_defaults=True):
    """What the latest worker to start lets flows use."""

    steps: tuple[str, ...] = ()
    workflows: tuple[str, ...] = ()
    worksheets: tuple[str, ...] = ()
    # The names of all the app's workflows, which no flow may take.
    taken: tuple[str, ...] = ()
    # Of each of `worksheets`, in order.
    workspace_fields: tuple[str, ...] = ()
