"""The row triggers of workspaces' flows. They are kept with the flows, and so are made anew when any changes."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from headrace.engine.rules.flow_rows import FlowChange, Verdict, listeners_of
from headrace.engine.rules.functions import ExpressionCall
from headrace.engine.rules.matching import RowIndex, RowListener
from headrace.fleet.runtime.flows import WorkspaceFlows
from headrace.store import schema
from headrace.store.unreadable import report_unreadable

_NO_TRIGGERS = RowIndex()
# What one workspace's `when` may take of a lane in a batch. The rest go to the sandbox, where workspaces take turns.
_SECONDS_A_BATCH = 0.05


def index_of(flows: WorkspaceFlows | None) -> RowIndex:
    if not flows:
        return _NO_TRIGGERS
    if flows.rows is None:
        listeners: list[RowListener] = []
        for name, flow in flows.items():
            try:
                listeners += listeners_of(name, flow.entry.outline, flow.entry.disabled, flow.entry.dates_since)
            except (ValueError, TypeError, LookupError):
                report_unreadable(schema.FLOWS, flow.entry.key)
        flows.rows = RowIndex(listeners=listeners) if listeners else _NO_TRIGGERS
    return flows.rows


class BatchFlows:
    """The flows of the workspaces in one batch of row events, as they were when it was read."""

    def __init__(self, loaded: Mapping[str, WorkspaceFlows], monotonic: Callable[[], float]) -> None:
        self._loaded = loaded
        self._monotonic = monotonic
        self._spent: dict[str, float] = defaultdict(float)

    def index(self, workspace: str) -> RowIndex:
        return index_of(self._loaded.get(workspace))

    def has(self, workspace: str, name: str) -> bool:
        return name in self._loaded.get(workspace, ())

    def ask(self, workspace: str, change: FlowChange, listener: RowListener) -> Verdict | ExpressionCall:
        began = self._monotonic()
        answer = change.ask(listener, here=self._spent[workspace] < _SECONDS_A_BATCH)
        self._spent[workspace] += self._monotonic() - began
        return answer
