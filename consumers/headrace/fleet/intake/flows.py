"""The stage of admission that ties a start to the version of its flow which is in force."""

from collections.abc import Iterable

from headrace.engine.rules.admission import DISABLED
from headrace.fleet.intake.arrivals import Arrival, StartBatch
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.errors import Code
from headrace.model.runs import Failure, Status
from headrace.store import transitions

_DISABLED = Failure(Code.WORKFLOW_DISABLED.value, "The flow is disabled")
_DELETED = Failure(Code.UNKNOWN_WORKFLOW.value, "The flow has been deleted")


class FlowStarts:
    def __init__(self, flows: FlowDirectory, policy: PolicyCache) -> None:
        self._flows = flows
        self._policy = policy

    async def prepare(self, arrivals: Iterable[Arrival]) -> None:
        """Load the flows that these may be for. A name that nothing has may have been published a moment ago."""
        flows, known = self._flows, self._flows.catalog.newest
        has_any = flows.has_any
        starts = [each.start for each in arrivals if has_any or each.start.workflow not in known]
        await flows.load(workspaces := {start.workspace for start in starts})
        if any(each.workflow not in known and not flows.in_force(each.workspace, each.workflow) for each in starts):
            await self._policy.refresh(0)
            await flows.load(workspaces)

    async def pin(self, batch: StartBatch) -> None:
        if not self._flows.has_any:
            return
        loaded = await self._flows.load({head.workspace for head in batch.heads})
        for head in batch.heads:
            if (flow := loaded[head.workspace].get(head.workflow)) is None or batch.by_key[head.key].start.only_python:
                continue
            if flow.entry.version:
                head.flow, head.flow_mark = flow.entry.version, flow.entry.mark
                if flow.entry.disabled:
                    transitions.REFUSE.apply(
                        head, status=Status.CANCELLED, error=_DISABLED, ended=batch.now, reason=DISABLED
                    )
            elif head.workflow not in self._flows.catalog.newest:
                transitions.REFUSE.apply(head, status=Status.FAILED, error=_DELETED, ended=batch.now)
