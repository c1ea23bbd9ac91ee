"""The stages of admission for the starts of workflows that have a debounce or a batch."""

from collections.abc import Container

from headrace.engine.rules import groups
from headrace.fleet.chores.groups import GroupCloser
from headrace.fleet.intake.arrivals import Arrival, StartBatch
from headrace.fleet.intake.group_keys import Question, find_groups, kind_for
from headrace.fleet.isolation.sandbox import Sandbox
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.errors import Code
from headrace.model.features import Feature
from headrace.model.groups import BATCH, UNGROUPED, Group
from headrace.model.large_values import reference_of
from headrace.model.runs import Failure, Head, Status, scoped
from headrace.store import transitions
from headrace.store.store import Store

# A lane waits no longer for the sandbox. It stores what is unanswered with no group, and `GroupFinder` asks again.
_PATIENCE_SECONDS = 0.25
_FULL = Failure(
    Code.LIMIT_EXCEEDED.value, "The workspace has `max_waiting_starts` starts that wait for their key functions already"
)


class Grouping:
    def __init__(
        self,
        store: Store,
        flows: FlowDirectory,
        policy: PolicyCache,
        sandbox: Sandbox,
        closer: GroupCloser,
        features: Container[str],
    ) -> None:
        self._store = store
        self._flows = flows
        self._policy = policy
        self._sandbox = sandbox
        self._closer = closer
        self._features = features

    def concerns(self, arrival: Arrival) -> bool:
        start = arrival.start
        return (
            self._flows.may_group
            and self._flows.controls(start.workspace, start.workflow, not start.only_python) is not None
        )

    async def mark(self, batch: StartBatch) -> None:
        """Note the control that each start goes through, even if it is then refused: its input is not a run's."""
        if not self._flows.may_group:
            return
        for head in batch.heads:
            if (
                its := self._flows.controls(head.workspace, head.workflow, head.flow is not None)
            ) and not head.origin_step:
                batch.controls[head.key] = its
        heads = [head for head in batch.heads if head.key in batch.controls]
        origins = {head.key: scoped(head.workspace, head.origin) for head in heads if head.origin}
        restarted = await self._store.heads.peek(set(origins.values()), ("joins",))
        for head in heads:
            controls, arrival = batch.controls[head.key], batch.by_key[head.key]
            if arrival.passed is not None:
                head.joins = BATCH if controls.batch and arrival.passed != BATCH else None
            elif (origin := restarted.get(origins.get(head.key, ""))) is not None:
                head.joins = origin.get("joins")
            else:
                head.joins = controls.first
            if head.joins and Feature.MERGED_STARTS not in self._features and not arrival.is_encrypted:
                head.joins = None
                if controls.batch:
                    head.input, head.types = groups.as_list([head])

    async def join(self, batch: StartBatch) -> None:
        """Decide the heads that go through a control. Those that fill a batch at once are stored here."""
        if not batch.controls:
            return
        heads = [h for h in batch.undecided() if h.joins and not self._policy.rules(h.workspace, h.workflow).disabled]
        asked = (head for head in heads if self._may_ask_now(head, batch.by_key[head.key]))
        questions: list[Question] = [(head, batch.controls[head.key], head.input, head.types) for head in asked]
        joining: dict[Group, list[Head]] = {}
        async for answers in find_groups(self._sandbox, questions, _PATIENCE_SECONDS):
            for head, group in answers:
                if isinstance(group, Failure):
                    transitions.REFUSE.apply(head, status=Status.FAILED, error=group, ended=batch.now)
                else:
                    joining.setdefault(group, []).append(head)
        if stored := await self._closer.fill(joining):
            batch.heads = [head for head in batch.heads if head.key not in stored]
            batch.merged = stored
        now = self._store.now()
        for group, its in joining.items():
            name, look = group.name, now + group.period_ms
            for head in its:
                if head.key not in stored:
                    size = groups.batch_share(head)
                    transitions.GROUP.apply(head, reason=group.control, look=look, group=name, arrived=now, size=size)
        for head in heads:
            if head.status is not Status.UNKNOWN or head.key in stored:
                continue
            if head.not_before is None and self._closer.is_full(head.workspace):
                transitions.REFUSE.apply(head, status=Status.FAILED, error=_FULL, ended=now)
            else:
                transitions.GROUP.apply(head, reason=UNGROUPED, look=head.not_before or now)

    async def announce(self, batch: StartBatch) -> None:
        if batch.controls:
            self._closer.note_joined(head for head in batch.heads if head.joins)

    def _may_ask_now(self, head: Head, arrival: Arrival) -> bool:
        is_slow = self._sandbox.tier_of(kind_for(head), head.workspace)
        return not (is_slow or head.not_before or arrival.is_encrypted or reference_of(head.types))
