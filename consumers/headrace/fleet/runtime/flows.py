"""A worker's copy of which flows are published, for the workspaces that it has lately served."""

import asyncio
from collections.abc import Collection, Mapping
from functools import cached_property

import msgspec

from headrace.engine.rules.groups import Controls
from headrace.engine.rules.matching import RowIndex
from headrace.fleet.runtime.policy import PolicyCache
from headrace.flows.definition import Outline, decode_outline
from headrace.model.controls import FLOWS
from headrace.model.flows import FlowEntry
from headrace.sdk.catalog import Catalog
from headrace.store import schema
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable

# Of outlines, and an overhead for each. Parsed, it is some three times as much.
_KEPT_BYTES = 32_000_000
_OVERHEAD_BYTES = 200
# A change may be stamped a while before it is stored, so each read goes back over this much.
_OVERLAP_MS = 5000
# In case a publisher died before it announced its change.
_LOOK_AGAIN_MS = 30_000


class Published:
    """One flow, with what is derived from its outline on first use."""

    def __init__(self, entry: FlowEntry) -> None:
        self.entry = entry

    @cached_property
    def outline(self) -> Outline:
        try:
            return decode_outline(self.entry.outline)
        except msgspec.DecodeError:
            report_unreadable(schema.FLOWS, self.entry.key)
            return Outline()

    @cached_property
    def controls(self) -> Controls | None:
        return controls if (controls := Controls.of_flow(self.outline)).first else None


class WorkspaceFlows(dict[str, Published]):
    """By name, with the deleted ones. It is made anew whenever any of them changes."""

    def __init__(self) -> None:
        self.weight = _OVERHEAD_BYTES
        # Its row triggers, once a row event has asked for them.
        self.rows: RowIndex | None = None


_NONE = WorkspaceFlows()


class FlowDirectory:
    """It follows one control, so a fleet with no flows reads nothing for it."""

    def __init__(self, store: Store, policy: PolicyCache, catalog: Catalog) -> None:
        self.catalog = catalog
        self._store = store
        self._policy = policy
        self._workspaces: dict[str, WorkspaceFlows] = {}
        self._weight = 0
        self._revision: str | None = None
        self._read_at = 0
        self._reading = asyncio.Lock()
        self._own_controls = {
            name: Controls(each.debounce, each.batch, each)
            for name, each in catalog.newest.items()
            if name in catalog.grouped
        }

    @property
    def has_any(self) -> bool:
        """Whether a flow has ever been published, as of the policy's last refresh."""
        return FLOWS in self._policy.controls

    @property
    def may_group(self) -> bool:
        return bool(self._own_controls) or self.has_any

    def of(self, workspace: str) -> WorkspaceFlows:
        """As far as they are loaded. They stay so until the caller next awaits something."""
        return self._workspaces.get(workspace, _NONE)

    def in_force(self, workspace: str, name: str) -> Published | None:
        flow = self.of(workspace).get(name)
        return flow if flow is not None and flow.entry.version else None

    def controls(self, workspace: str, name: str, may_be_flow: bool) -> Controls | None:
        flow = self.in_force(workspace, name) if may_be_flow else None
        return self._own_controls.get(name) if flow is None else flow.controls

    async def load(self, workspaces: Collection[str]) -> Mapping[str, WorkspaceFlows]:
        """Have these workspaces' flows at hand, as fresh as the policy is."""
        if not self.has_any:
            return {}
        if self._is_stale() or not all(map(self._workspaces.__contains__, workspaces)) or self._policy.erasures:
            # One at a time, so that no read from before a change is kept after it.
            async with self._reading:
                await self._forget_changed()
                await self._read([each for each in workspaces if not self._has(each)])
                self._trim(workspaces)
        return {workspace: self._workspaces[workspace] for workspace in workspaces}

    def _is_stale(self) -> bool:
        return (
            self._policy.controls[FLOWS].revision != self._revision
            or self._store.now() - self._read_at > _LOOK_AGAIN_MS
        )

    def _has(self, workspace: str) -> bool:
        if (flows := self._workspaces.get(workspace)) is None or workspace not in self._policy.erasures:
            return flows is not None
        return not any(self._policy.is_erased(workspace, flow.entry.changed) for flow in flows.values())

    async def _forget_changed(self) -> None:
        if not self._is_stale():
            return
        revision, now = self._policy.controls[FLOWS].revision, self._store.now()
        for each in await self._store.flows.changed_since(self._read_at - _OVERLAP_MS) if self._workspaces else ():
            known = self.of(workspace := str(each.get("workspace"))).get(str(each.get("name")))
            if known is None or known.entry.changed != each["changed"]:
                self._forget(workspace)
        self._revision, self._read_at = revision, now

    async def _read(self, workspaces: Collection[str]) -> None:
        read = {workspace: WorkspaceFlows() for workspace in workspaces}
        for entry in await self._store.flows.entries(read):
            if entry.workspace in read and not self._policy.is_erased(entry.workspace, entry.changed):
                read[entry.workspace][entry.name] = Published(entry)
                read[entry.workspace].weight += _OVERHEAD_BYTES + len(entry.outline)
        for workspace, flows in read.items():
            self._forget(workspace)
            self._workspaces[workspace] = flows
            self._weight += flows.weight

    def _trim(self, wanted: Collection[str]) -> None:
        """Forget those that were read longest ago."""
        for workspace in list(self._workspaces) if self._weight > _KEPT_BYTES else ():
            if self._weight <= 0.9 * _KEPT_BYTES:
                return
            if workspace not in wanted:
                self._forget(workspace)

    def _forget(self, workspace: str) -> None:
        if (flows := self._workspaces.pop(workspace, None)) is not None:
            self._weight -= flows.weight
