"""What operators and apps have said about admission."""

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from headrace.model.durations import UNLIMITED
from headrace.model.runs import escape, scoped, unescape

DEFAULTS = "defaults"
FOREVER = 2**62
ERASURES = "erased"
RETENTION = "retention"
# Its `revision` is new whenever any flow has changed.
FLOWS = "flows"
# A workspace stays closed this long after it is empty. That outlasts cached data keys, and small errors of clocks.
REOPEN_AFTER_MS = 5000


class Declaration(Struct, frozen=True, omit_defaults=True):
    """The fields of a control that come from a worker's code or settings."""

    soft: str | None = None
    hard: str | None = None
    limits_default_workspace: bool = False
    version: int | None = None
    rate: str | None = None
    declared_slow: bool = False
    # It has a debounce or a batch, so many starts may be one run.
    merges: bool = False


class Control(Struct, omit_defaults=True):
    """One document of the `controls` collection. Its id says which fields apply."""

    id: str = msgspec.field(name="_id")
    changed: int = 0
    # For a workspace, and for the fleet's defaults.
    soft: str | None = None
    hard: str | None = None
    limits_default_workspace: bool = False
    # For a workflow, as the newest worker's code declares it.
    version: int | None = None
    rate: str | None = None
    declared_slow: bool = False
    # It has a debounce or a batch, so many starts may be one run.
    merges: bool = False
    # For a workflow, in every workspace or in one, as an operator set it.
    paused_until: int = 0
    disabled: bool = False
    slow: bool | None = None
    # The declaration in force. It is kept apart because workers of the first release set the fields above whenever
    # they start.
    declared: Declaration | None = None
    # The workers that have it, and the latest declarations in the order in which they were first seen.
    by: tuple[str, ...] = ()
    history: tuple[Declaration, ...] = ()
    # Unique to the latest declaring write, which was conditional on the one before.
    revision: str | None = None
    # A declared rate or soft limit has applied, to tenants or to the workspace `default` too, so runs may be held.
    has_held: bool = False
    has_held_default: bool = False
    # For an erased workspace, whose tombstone this is. `erased_at` is 0 until nothing of it is left.
    closed_at: int = 0
    erased_at: int = 0
    reopened_at: int = 0
    # Until then some process is erasing it, and no worker need take over.
    erasing_until: int = 0
    # For a rule of retention. None once the rule has been removed.
    keep_seconds: float | None = None

    @property
    def is_closed(self) -> bool:
        return bool(self.closed_at) and not self.reopened_at

    @property
    def erased_until(self) -> int:
        """Whatever of its workspace is dated up to this time belongs to what was erased."""
        return FOREVER if self.is_closed else self.reopened_at - REOPEN_AFTER_MS

    @property
    def declaration(self) -> Declaration:
        return Declaration(*(getattr(self, name) for name in Declaration.__struct_fields__))

    def under(self, declared: Declaration) -> "Control":
        """Put a declaration in force, remembering whether the one that it replaces may have held runs."""
        holding = [each for each in (self.declaration, declared) if {each.soft, each.rate} - {None, UNLIMITED}]
        return replace(
            self,
            **asdict(declared),
            declared=declared,
            has_held=self.has_held or bool(holding),
            has_held_default=self.has_held_default or any(each.limits_default_workspace for each in holding),
        )


def limits_id(workspace: str) -> str:
    return f"limits/{escape(workspace)}"


def workflow_id(workflow: str, workspace: str | None = None) -> str:
    return f"workflow/{escape(workflow) if workspace is None else scoped(workflow, workspace)}"


def erasure_id(workspace: str) -> str:
    return f"{ERASURES}/{escape(workspace)}"


def retention_id(workspace: str | None, workflow: str | None) -> str:
    return f"{RETENTION}/{scoped(workspace or '', workflow or '')}"


def names_in(control_id: str) -> list[str]:
    """The kind of a control, and then the names that it is for."""
    return list(map(unescape, control_id.split("/")))


def is_of_workspace(control_id: str, workspace: str) -> bool:
    """Whether the control is one that is erased with the workspace."""
    kind, *names = names_in(control_id)
    return names[1:] == [workspace] if kind == "workflow" else kind != ERASURES and names[:1] == [workspace]
