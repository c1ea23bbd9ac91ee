"""Keeping heads and owners in agreement: this worker's own, and those of workers that have died."""

from headrace.engine.rules.delivery import QUARANTINE_FROM
from headrace.fleet.runs.orphans import Orphans
from headrace.fleet.runs.owned import OwnedRuns
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.metrics import Metrics
from headrace.model.durations import to_ms
from headrace.model.logs import log
from headrace.model.runs import Status, Unclaim
from headrace.model.settings import DeliverySettings
from headrace.store.database import Document, WriteRefused
from headrace.store.store import Store
from headrace.store.workers import shared_features

# How often every owned head is read. In between, only those that have had mail are.
_FULL_LOOK_MS = 3000
# Younger runs are not checked for mail: most are about to be unclaimed, which finds their mail too.
_YOUNG_MS = 250


class Recovery:
    def __init__(
        self,
        store: Store,
        lease: Lease,
        metrics: Metrics,
        delivery: DeliverySettings,
        runs: OwnedRuns,
        orphans: Orphans,
    ) -> None:
        self._store = store
        self._lease = lease
        self._metrics = metrics
        self._delivery = delivery
        self._runs = runs
        self._orphans = orphans
        self._strays: dict[str, int] = {}
        self._looked_at = 0
        self._lapses = 0
        self._check_others_at = 0

    async def check_owned_runs(self) -> None:
        """Find mail for executing runs, drop runs that were lost, and unclaim heads that have no run in memory."""
        runs = self._runs
        owner = self._lease.owner
        for run in [run for run in runs.active.values() if run.head.owner != owner]:
            runs.fence(run)
        runs.warm.drop_old(self._store.now())
        if self._strays or self._store.now() - self._looked_at >= _FULL_LOOK_MS or self._lapses != self._lease.lapses:
            self._looked_at, self._lapses = self._store.now(), self._lease.lapses
            await self._compare_heads(owner)
            await self._explain_waits()
        elif runs.active and self._store.now() - next(iter(runs.active.values())).since >= _YOUNG_MS:
            for head in await self._store.heads.owned_by(owner, mailed=True):
                runs.notice_mail(head["_id"], head["mail"], by_poll=True)

    async def _compare_heads(self, owner: str) -> None:
        runs = self._runs
        held = list(runs.active.values())
        stored = {head["_id"]: head for head in await self._store.heads.owned_by(owner)}
        for run in held:
            head = stored.pop(run.head.key, None)
            if run.gone or run.unclaiming:
                continue
            if head is None or head["epoch"] != run.head.epoch:
                runs.fence(run)
            else:
                runs.notice_mail(run.head.key, head["mail"], by_poll=True)
                # Its steps may have been waiting for the heartbeat to come back.
                run.advance()
        strays = {
            key: head["epoch"] for key, head in stored.items() if key not in runs.active and key not in runs.arriving
        }
        lasting = {key: epoch for key, epoch in strays.items() if self._strays.get(key) == epoch}
        self._strays = strays
        if lasting:
            now = self._store.now()
            await self._store.heads.unclaim(
                [(key, Unclaim(Status.ENQUEUED, epoch, None, due=now)) for key, epoch in lasting.items()]
            )

    async def _explain_waits(self) -> None:
        active = self._runs.active.values()
        if changed := [(run, reason) for run in active if (reason := run.waiting_for()) != run.said_waiting_for]:
            await self._store.heads.set_waiting_for([(run.head, reason) for run, reason in changed])
            for run, reason in changed:
                run.said_waiting_for = reason

    async def refresh_features(self) -> None:
        self._note_features(await self._store.workers.all())

    def _note_features(self, workers: list[Document]) -> None:
        """Update the set of features that all workers have. It is changed in place, because open runs share it."""
        self._runs.features.clear()
        self._runs.features.update(shared_features(workers))

    async def recover_dead_workers(self) -> None:
        """Find workers whose heartbeats have expired, and make their runs due again."""
        store = self._store
        # The time is taken first. If an outage held up the reads below, a later time would make every heartbeat seem
        # late.
        now = self._store.now()
        if not self._lease.may_declare_dead or now < self._check_others_at:
            return
        # A worker registers before it owns anything, so one that is missing from the later read is dead.
        owners = await store.heads.owners()
        workers = await store.workers.all()
        if late := [worker for worker in workers if worker["expires"] < now]:
            for worker in late:
                # Its runs are handed back before its heartbeat is removed, which is the only record that it was
                # draining.
                if worker.get("draining"):
                    await self.recover(worker["_id"], draining=True)
            await store.workers.condemn(now)
            workers = await store.workers.all()
        self._note_features(workers)
        # No heartbeat can be late before the first one expires. The check still comes by `latest`, to find heads that a
        # dead worker's last write left behind.
        latest = now + to_ms(self._delivery.dead_after_seconds / 2)
        self._check_others_at = min([latest, *(worker["expires"] for worker in workers)])
        living = {worker["_id"] for worker in workers}
        for owner in owners:
            if owner not in living:
                await self.recover(owner)

    async def recover(self, owner: str, *, draining: bool = False) -> None:
        heads, now = self._store.heads, self._store.now()
        later = now + to_ms(self._delivery.retry_seconds)
        due = later if "retry_seconds" in self._delivery.model_fields_set else now
        orphans = [head["_id"] for head in await heads.owned_by(owner)] if due == now and not draining else []
        try:
            count = await (heads.hand_back(owner) if draining else heads.recover(owner, due, QUARANTINE_FROM, later))
        except WriteRefused as refusal:
            log.error("worker.not_recovered", worker=owner, reason=str(refusal))
            return
        if count and draining:
            log.warning("worker.drain_finished", worker=owner, runs=count)
        elif count:
            self._metrics.recovered.inc(count)
            log.warning("worker.recovered", worker=owner, runs=count)
            await self._orphans.take(orphans)
