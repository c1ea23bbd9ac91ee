"""What operators and apps have said about admission."""

import msgspec
from msgspec import Struct

from headrace.model.runs import escape, scoped

DEFAULTS = "defaults"
FOREVER = 2**62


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
    # For a workflow, in every workspace or in one, as an operator set it.
    paused_until: int = 0
    disabled: bool = False
    slow: bool | None = None


def limits_id(workspace: str) -> str:
    return f"limits/{escape(workspace)}"


def workflow_id(workflow: str, workspace: str | None = None) -> str:
    return f"workflow/{escape(workflow) if workspace is None else scoped(workflow, workspace)}"
