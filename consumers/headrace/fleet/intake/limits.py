"""The stage of admission that applies limits, pauses and disabled workflows."""

import asyncio
from collections import Counter
from collections.abc import Container, Sequence

from headrace.engine.rules import admission
from headrace.engine.rules.admission import Applicant
from headrace.fleet.chores.throttle import ThrottleReleaser
from headrace.fleet.intake.arrivals import StartBatch
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.errors import Code
from headrace.model.features import Feature
from headrace.model.meters import hard_meter
from headrace.model.runs import Failure, Stamps, Status, scoped
from headrace.model.topics import BATCH, BUTTON
from headrace.store import transitions
from headrace.store.meters import Snapshot
from headrace.store.store import Store

_ENDINGS = {
    admission.DISABLED: (Status.CANCELLED, Failure(Code.WORKFLOW_DISABLED.value, "The workflow is disabled")),
    admission.HARD_LIMIT: (Status.FAILED, Failure(Code.THROTTLE_LIMIT_REACHED.value, "Throttle limit reached")),
}


class StartLimits:
    def __init__(
        self, store: Store, policy: PolicyCache, stamps: Stamps, releaser: ThrottleReleaser, features: Container[str]
    ) -> None:
        self._store = store
        self._policy = policy
        self._stamps = stamps
        self._releaser = releaser
        self._features = features

    async def hold_or_refuse(self, batch: StartBatch) -> None:
        """Decide the heads that may not start now. Those of runs that exist are dropped, so that they cost no token."""
        applicants = self._applicants(batch)
        if not applicants:
            return
        store = self._store
        meters = Counter(m for each in applicants.values() for m in (each.hard, each.rules.soft, each.rules.own) if m)
        duplicates, held, seen = await asyncio.gather(
            store.heads.peek(applicants, ()),
            store.held.queues(dict.fromkeys(each.queue for each in applicants.values())),
            store.meters.look(meters, meters),
        )
        if held:
            # A lease that covers this batch says too little about what is left for the held runs.
            seen = await store.meters.look(meters) if seen.stored.keys() != {meter.id for meter in meters} else seen
        if held and (emptied := await self._releaser.release_short_queues(held, seen)):
            held, seen = [queue for queue in held if queue not in emptied], await store.meters.look(meters)
        batch.heads = [head for head in batch.heads if head.key not in duplicates]
        charged = [head for head in batch.heads if head.key in applicants]
        reasons = await self._charge([applicants[head.key] for head in charged], set(held), seen, batch.now)
        for head, reason in zip(charged, reasons, strict=True):
            if reason in _ENDINGS:
                status, error = _ENDINGS[reason]
                transitions.REFUSE.apply(head, status=status, error=error, ended=batch.now, reason=reason)
            elif reason is not None:
                transitions.HOLD.apply(head, hold=applicants[head.key].queue, reason=reason)

    def _applicants(self, batch: StartBatch) -> dict[str, Applicant]:
        """The undecided runs that any rule may stop, by key."""
        applicants = {}
        for head in batch.heads:
            rules = self._policy.rules(head.workspace, head.workflow)
            if (rules.may_hold or rules.hard or rules.disabled) and head.status is Status.UNKNOWN:
                lane = batch.by_key[head.key].record.lane
                hard = hard_meter(head.workspace, rules.hard, head.created) if rules.hard and lane != BATCH else None
                applicants[head.key] = Applicant(rules, scoped(head.workspace, head.workflow), hard, lane == BUTTON)
        return applicants

    async def _charge(
        self, applicants: Sequence[Applicant], held: set[str], seen: Snapshot, now: int
    ) -> list[str | None]:
        """Take tokens for those that may start. Returns the reason that stops each, or None."""
        reasons, wanted = admission.admit(applicants, seen.left, held, now)
        may_lease = Feature.TOKEN_LEASES in self._features
        granted = await self._store.meters.take(wanted, seen, self._stamps, may_lease=may_lease)
        if granted != dict(wanted):
            # Another worker drew on a meter since it was read.
            reasons, _ = admission.admit(applicants, granted, held, now)
        return reasons
