"""The steps that a flow's run has come to, found by a muted replay. It needs no app, and evaluates nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from headrace.engine.replay.context import RunContext
from headrace.engine.replay.execution import Execution
from headrace.engine.replay.flow_host import EngineHost
from headrace.engine.replay.flows import definition_of_flow
from headrace.engine.replay.generation import Mismatch
from headrace.engine.replay.interface import Begin, Close, Loaded
from headrace.engine.replay.loading import Loading
from headrace.flows import no_app
from headrace.flows.definition import Flow, Step
from headrace.flows.expressions import Scope
from headrace.flows.interpreter import Visit, Work
from headrace.flows.values import as_value
from headrace.model.call_keys import CallKey
from headrace.model.errors import Code, RunFailed
from headrace.model.features import FEATURES
from headrace.model.flows import FlowVersion
from headrace.model.journal import AttemptFailed, Done, Ended, Entry, Failed, Interrupted, Started
from headrace.model.large_values import Reference
from headrace.model.runs import Head, Status
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.catalog import Catalog
from headrace.sdk.steps import Retry, StepDefinition

_NOT_JOURNALED = "the value of an expression is not in the journal"
_REFUSED = "the offered step does not take this input"


def visits_of(
    head: Head, journal: Sequence[Entry], stored: Mapping[Reference | FlowVersion, bytes | None], now: int
) -> tuple[list[Visit], bool]:
    """The visits, and whether the replay got as far as the journal. `stored` has the flow and the large values."""
    if not journal and head.status is not Status.RUNNING:
        return [], True
    entries = [entry for entry in journal if type(entry) is not Ended]
    replay = _Replay(head, entries)
    decision = replay.handle(Begin(entries), now)
    while decision.needs is not None:
        decision = replay.handle(Loaded(stored.get(decision.needs)), now)
    # A run that is executing may be ahead of its journal.
    is_whole = replay.stopped_for is None or (replay.stopped_for == _NOT_JOURNALED and not head.status.finished)
    replay.handle(Close(), now)
    for visit in replay.visits:
        if visit.status == "running" and head.status.finished:
            visit.status = "cancelled"
    return replay.visits, is_whole


@cache
def _no_app() -> Catalog:
    return Catalog(no_app.app)


class _Replay(Execution):
    def __init__(self, head: Head, entries: Sequence[Entry]) -> None:
        # Neither its lost owners nor its deadline have to do with the journal.
        super().__init__(_no_app(), 1, replace(head, attempt=1, deadline=2**62, parked=None), FEATURES, muted=True)
        self.visits: list[Visit] = []
        self._host = partial(_RecordedHost, entries)

    @property
    def stopped_for(self) -> str | None:
        return self._parked

    def _find_flow(self) -> Loading[WorkflowDefinition]:
        version = FlowVersion(self.head.workspace, self.head.workflow, self.head.flow or 0)
        if (document := (yield version)) is None:
            raise Mismatch("its flow is not in MongoDB")
        return definition_of_flow(self._catalog, document, version.version, self.visits, self._host)


class _RecordedHost(EngineHost):
    """It knows offered steps only from the journal, so their results are as JSON has them."""

    def __init__(self, entries: Sequence[Entry], ctx: RunContext, catalog: Catalog, flow: Flow) -> None:
        super().__init__(ctx, catalog, flow)
        self._labels: dict[CallKey, str | None] = {each.call: None for each in entries if type(each) is Started}
        self._labels |= {
            each.call: each.notes.label if each.notes else None
            for each in entries
            if isinstance(each, Done | Failed | AttemptFailed)
        }
        self._was_interrupted = any(type(each) is Interrupted for each in entries)
        self._calls: Counter[str] = Counter()
        self._groups = 0

    def _compute(self, texts: Sequence[str], scope: Scope) -> tuple[int, bytes]:
        raise Mismatch(_NOT_JOURNALED)

    async def act(self, step: Step, arguments: dict[str, Any]) -> Any:
        if step.kind != "call":
            return await super().act(step, arguments)
        name = step.options["step"]
        if self._was_refused(step, CallKey.of(name, self._calls[name] + 1)):
            error = self._ctx._head.error
            is_its_own = error is not None and error.message.startswith(f"{step.place}.call.input: ")
            raise RunFailed(Code.INVALID_INPUT, error.message if error and is_its_own else _REFUSED)
        self._calls[name] += 1
        return as_value(await self._ctx._step(_offered(name), (), {}))

    async def all(self, branches: Sequence[Work]) -> list[Any]:
        self._groups += 1
        try:
            return await super().all(branches)
        finally:
            self._groups -= 1

    async def within(self, seconds: float, work: Work) -> tuple[bool, Any]:
        self._groups += 1
        try:
            return await super().within(seconds, work)
        finally:
            self._groups -= 1

    def _was_refused(self, step: Step, key: CallKey) -> bool:
        """A call whose input does not fit leaves no entry. It shows in that the run went on, or ended, without it."""
        if key in self._labels:
            return self._labels[key] not in (None, step.label)
        head = self._ctx._head
        if head.error is not None and head.error.message.startswith(f"{step.place}.call.input: "):
            return True
        went_on = self._generation.recorded_further or head.status is Status.COMPLETED
        return went_on and not (self._groups or self._was_interrupted)


def _never_called() -> Any: ...


def _offered(name: str) -> StepDefinition:
    return StepDefinition(_never_called, name, Retry(), None)
