"""Turning starts into heads: owned by this worker, or held, due or ended.

A batch passes through the stages that `Admitter` lists, in order. Each head begins undecided, and the first stage that
applies a birth from `store/transitions.py` decides it. A stage that decides heads must come before `_place`, which
decides all that are left.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from headrace.engine.rules import admission
from headrace.engine.rules.delivery import cap_failure, is_suspect
from headrace.fleet.chores.throttle import ThrottleReleaser
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.effects.merges import MergedStart
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.intake.arrivals import Arrival, StartBatch, new_head
from headrace.fleet.intake.flows import FlowStarts
from headrace.fleet.intake.grouping import Grouping
from headrace.fleet.intake.limits import StartLimits
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.owned import OwnedRuns
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model import records
from headrace.model.errors import Code
from headrace.model.logs import log
from headrace.model.messages import order_time
from headrace.model.records import Outgoing
from headrace.model.runs import Head, Stamps, Status, failure, scoped
from headrace.model.topics import ROUTER, label
from headrace.plumbing.log_limiter import LogLimiter
from headrace.sdk.catalog import Catalog
from headrace.store import transitions
from headrace.store.heads import Stored
from headrace.store.store import Store

Stage = Callable[[StartBatch], Awaitable[None]]
_LOG_AGAIN_SECONDS = 30


class Admitter:
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        policy: PolicyCache,
        lease: Lease,
        stamps: Stamps,
        metrics: Metrics,
        max_attempts: int,
        resumes: ResumeSender,
        unattended: UnattendedMail,
        runs: OwnedRuns,
        dead_letters: DeadLetters,
        releaser: ThrottleReleaser,
        grouping: Grouping,
        flow_starts: FlowStarts,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._policy = policy
        self._lease = lease
        self._stamps = stamps
        self._metrics = metrics
        self._max_attempts = max_attempts
        self._resumes = resumes
        self._unattended = unattended
        self._runs = runs
        self._dead_letters = dead_letters
        self.grouping = grouping
        self.flow_starts = flow_starts
        self._stopped_log = LogLimiter(_LOG_AGAIN_SECONDS)
        self._stages: tuple[Stage, ...] = (
            self._drop_repeats,
            self._make_heads,
            flow_starts.pin,
            grouping.mark,
            self._refuse_over_the_cap,
            grouping.join,
            StartLimits(store, policy, stamps, releaser, runs.features).hold_or_refuse,
            self._place,
            self._keep_copies,
            self._store_and_begin,
            self._write_dead_letters,
            self._attend_to_early_mail,
            grouping.announce,
        )

    def wants_reservation(self, arrival: Arrival, lane: str, now: int) -> bool:
        """Whether the lane should reserve room: not if the run cannot start there now, whatever the throttle says."""
        start = arrival.start
        rules = self._policy.rules(start.workspace, start.workflow)
        # A fork's first pages are written when it is claimed.
        if start.copy_pages or self.grouping.concerns(arrival):
            return False
        stopped = rules.disabled or rules.paused_until > now or (rules.slow and lane != ROUTER)
        return not (
            stopped
            or arrival.is_encrypted
            or is_suspect(arrival.attempt)
            or (start.at and start.at.timestamp() * 1000 > now)
        )

    async def admit(self, arrivals: Sequence[Arrival], lane: Lane | None) -> None:
        """Give each start a stored head or a dead letter, and free the reservations that no run took."""
        batch = StartBatch(arrivals, lane, self._store.now())
        try:
            for stage in self._stages:
                await stage(batch)
        finally:
            for arrival in arrivals:
                if lane is not None and arrival.reservation is not None:
                    lane.free(arrival.reservation)

    async def admit_merged(self, starts: Sequence[MergedStart]) -> None:
        """Admit the runs that take the place of debounced and batched starts."""
        arrivals = [
            Arrival(e.record, e.start, str(e.start.run_id), 1, passed=e.control, merged=e.merged) for e in starts
        ]
        await self.admit(arrivals, None)

    async def _drop_repeats(self, batch: StartBatch) -> None:
        """Keep the earliest start of each run, and none of an erased workspace."""
        arrivals, drops = batch.arrivals, self._dead_letters.drops
        if self._policy.erasures:
            arrivals = [each for each in arrivals if not drops(each.start.workspace, each.record.timestamp_ms)]
        for arrival in sorted(arrivals, key=_arrival_time):
            batch.by_key.setdefault(scoped(arrival.start.workspace, arrival.run_id), arrival)

    async def _make_heads(self, batch: StartBatch) -> None:
        batch.heads = [new_head(key, arrival, self._stamps, batch.now) for key, arrival in batch.by_key.items()]

    async def _refuse_over_the_cap(self, batch: StartBatch) -> None:
        """Fail the runs whose starts say that they have been delivered too often already."""
        cap = self._max_attempts
        for head in batch.heads:
            if head.attempt > cap and head.status is Status.UNKNOWN:
                transitions.REFUSE.apply(head, status=Status.FAILED, error=cap_failure(cap), ended=batch.now)

    async def _place(self, batch: StartBatch) -> None:
        """Own each undecided run that has a reservation, and make the others due."""
        await self._lease.renewed()
        owner, version_for = self._lease.owner, self._catalog.version_for
        for head in batch.undecided():
            arrival = batch.by_key[head.key]
            if arrival.reservation is not None:
                transitions.START.apply(head, owner=owner, version=version_for(head))
            else:
                reason = self._why_redirected(head, arrival)
                birth = transitions.ENQUEUE if head.not_before is None else transitions.DELAY
                birth.apply(head, due=head.not_before or batch.now, lane=ROUTER if reason else head.lane, reason=reason)

    async def _keep_copies(self, batch: StartBatch) -> None:
        if forks := [head for head in batch.heads if head.copy_pages]:
            await self._store.fork_copies.keep(forks)

    async def _store_and_begin(self, batch: StartBatch) -> None:
        """Insert the heads, read the mail that came before them, and begin the runs that this worker owns."""
        runs, lane, by_key = self._runs, batch.lane, batch.by_key
        # Without this, recovery would take a stored head whose run has not begun for a stray, and unclaim it.
        mine = [head.key for head in batch.heads if head.owner and head.key not in runs.arriving]
        runs.arriving.update(mine)
        try:
            stored, read_early = await self._store_and_read_mail(batch, is_all_mine=len(mine) == len(by_key))
            with runs.env.tasks.hidden_loop:
                for head in stored.fresh if stored else ():
                    arrival = by_key[head.key]
                    if head.owner and lane is not None and (reservation := arrival.reservation) is not None:
                        arrival.reservation = None
                        runs.begin(lane, reservation, head, batch.unread.pop(head.key, None), read_again=read_early)
                    else:
                        self._note_unowned(head, batch.now)
        finally:
            runs.arriving.difference_update(mine)
        if stored is not None:
            batch.refused = stored.refused
        if accepted := len(batch.merged) + len(stored.fresh if stored else ()):
            self._metrics.accepted.labels(label(batch.arrivals[0].record.lane)).inc(accepted)

    async def _store_and_read_mail(self, batch: StartBatch, is_all_mine: bool) -> tuple[Stored | None, bool]:
        """A lone run's inbox is read beside the insert, to save a round trip. It must then be read again later."""
        store, by_key = self._store, batch.by_key
        keys = [key for key in by_key if key not in batch.merged] if batch.merged else by_key
        read = partial(store.inbox.unread, keys, lambda key, size: by_key[key].has_room_for_mail(size))
        stored: Stored | None
        if is_all_mine and len(by_key) == 1:
            stored, batch.unread = await asyncio.gather(store.heads.insert(batch.heads), read())
            if stored.fresh and not batch.unread:
                return stored, True
        else:
            stored = await store.heads.insert(batch.heads) if batch.heads else None
        batch.unread = await read()
        return stored, False

    async def _write_dead_letters(self, batch: StartBatch) -> None:
        """Keep the starts that were over the delivery cap, or whose heads MongoDB refused."""
        letters: list[Outgoing] = []
        refused = batch.refused
        for head in batch.heads:
            capped = head.error if head.error and head.error.code == Code.MAX_DELIVERIES_EXCEEDED else None
            if head.key in refused:
                ids = {"workspace": head.workspace, "run": head.run_id, "attempt": head.attempt}
                outcome = "MongoDB refused the run, so its message is consumed and kept as a dead letter"
                log.error(
                    "run.not_stored", **ids, code=capped and capped.code, reason=refused[head.key], outcome=outcome
                )
            elif capped is None:
                continue
            why = capped or failure(Code.STORE_REFUSED, f"MongoDB refused the run: {refused[head.key]}")
            run = {records.WORKSPACE: head.workspace.encode(), records.RUN_ID: head.run_id.encode()}
            letters.append(self._dead_letters.of_record(batch.by_key[head.key].record, why, run))
        await self._dead_letters.write(letters)

    async def _attend_to_early_mail(self, batch: StartBatch) -> None:
        """Act on the mail of runs that were not begun here, such as a cancel for one that is held.

        That includes duplicates: the worker that stored the head may have died before it looked.
        """
        await self._unattended.attend(batch.unread)

    def _why_redirected(self, head: Head, arrival: Arrival) -> str | None:
        """The reason to send a run to the Router lane, if there is one."""
        if is_suspect(head.attempt):
            return admission.SUSPECT
        if self._policy.rules(head.workspace, head.workflow).slow:
            return admission.SLOW
        return admission.LANE_SHARE if arrival.over_share else None

    def _note_unowned(self, head: Head, now: int) -> None:
        """Ask for the resume of a new run that is due, and count and log one that was held or refused."""
        metrics = self._metrics
        if head.look is not None:
            return
        if head.due is not None:
            self._resumes.nudge(head.lane, head.workspace, head.due)
            if head.reason is not None:
                metrics.redirected.labels(head.reason).inc()
            return
        if head.ended is not None:
            metrics.run_finished(self._catalog.label_of(head), head.status.value).inc()
        if head.reason not in (None, admission.PAUSED, admission.DISABLED):
            metrics.throttled.labels("hard" if head.reason == admission.HARD_LIMIT else "soft").inc()
        if head.reason is not None and self._stopped_log.allows((head.workspace, head.reason), now / 1000):
            ids = {"workspace": head.workspace, "run": head.run_id, "workflow": head.workflow}
            log.info(
                "run.held" if head.hold else "run.refused", **ids, why=admission.REMEDIES.get(head.reason, head.reason)
            )


def _arrival_time(arrival: Arrival) -> int:
    return order_time(arrival.record)
