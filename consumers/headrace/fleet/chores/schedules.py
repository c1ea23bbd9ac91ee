"""Starting runs by the clock.

Every replica whose code has a schedule races for its tick, so a frozen one delays nothing, and a schedule stops with
the last replica that has it. The winner stores its decision and then sends it. Whoever finds a decision unsent sends
it again, which is harmless because a run's id is made from its tick.
"""

from collections.abc import Callable, Sequence

from msgspec import Raw
from msgspec.structs import replace

from headrace.broker.ports import Broker
from headrace.engine.rules import schedules
from headrace.fleet.runtime.metrics import Metrics
from headrace.model.encrypted import KeyMissing
from headrace.model.errors import Refused
from headrace.model.logs import log
from headrace.model.messages import Cancel, Start, encode_message
from headrace.model.records import Outgoing, SendFailure
from headrace.model.runs import Stamps, Status, scoped, unscoped
from headrace.model.schedules import Plan, ScheduleState
from headrace.model.topics import CONTROL, MAIN
from headrace.sdk.catalog import Catalog
from headrace.store.schedules import ScheduleStore
from headrace.store.schema import SCHEDULES
from headrace.store.selection import STORED
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable

# How soon an operator's new or resumed schedule is noticed.
_LOOK_MS = 5000
_VOUCH_MS = 20_000
# Counted in this worker's own rounds and not in time, so that an outage makes nobody seem gone.
_ROUNDS_TO_TAKE_OVER = 3
_ROUNDS_TO_REMOVE = 15
_BATCH = 200


class ScheduleTicker:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        catalog: Catalog,
        metrics: Metrics,
        stamps: Stamps,
        is_closed: Callable[[str], bool],
    ) -> None:
        self._is_closed = is_closed
        self._store = store
        self._broker = broker
        self._stamps = stamps
        self._schedules = ScheduleStore(store.database)
        self._declared = schedules.declared(catalog)
        self._look_at = 0
        self._vouch_at = 0
        # Per stored schedule that differs from this code's: its `seen`, and for how many rounds that has not changed.
        self._silent: dict[str, tuple[int | None, int]] = {}
        self._ticks = metrics.counter("schedule_ticks", "Ticks of schedules, by what became of them", "outcome")

    async def start(self) -> None:
        """Store this code's schedules over any others: the replica that started last has the newest code."""
        await self._reconcile(starting=True)

    async def tick(self) -> None:
        if self._store.now() >= self._vouch_at:
            await self._reconcile(starting=False)
        while (now := self._store.now()) >= self._look_at:
            soon = await self._schedules.due(now + _LOOK_MS, self._declared, _BATCH)
            due = [state for state in soon if state.due is not None and state.due <= now]
            if due:
                await self._fire(due)
            else:
                self._look_at = soon[0].due or now if soon else now + _LOOK_MS

    async def _fire(self, due: Sequence[ScheduleState]) -> None:
        last_runs = {state.key: scoped(state.workspace, state.last_run) for state in due if state.last_run}
        heads = await self._store.heads.peek(list(last_runs.values()), ("status",))
        stored = {key: heads[run].get("status", "") for key, run in last_runs.items() if run in heads}
        statuses = {key: Status(status) for key, status in stored.items() if status in STORED}
        now = self._store.now()
        decided = await self._change([schedules.decide(s, statuses.get(s.key, Status.UNKNOWN), now) for s in due])
        skipped_before = {state.key: state.skipped for state in due}
        for state in decided:
            if state.skipped > skipped_before[state.key]:
                self._ticks.labels("skipped").inc()
                log.info("schedule.skipped", workspace=state.workspace, schedule=state.name, open_run=state.last_run)
        await self._send([state for state in decided if state.starting])

    async def _send(self, states: Sequence[ScheduleState]) -> None:
        records = [(state.key, record) for state in states for record in _records(state)]
        if not records:
            return
        outcomes = await self._broker.send([record for _, record in records])
        failed = {key: why for (key, _), why in zip(records, outcomes, strict=True) if isinstance(why, SendFailure)}
        if failed:
            log.warning("schedule.not_sent", schedules=len(failed), reason=next(iter(failed.values())).reason)
        done = [state for state in states if state.key not in failed]
        self._ticks.labels("started").inc(sum(len(state.starting) for state in done))
        await self._change([schedules.sent(state) for state in done])

    async def _reconcile(self, *, starting: bool) -> None:
        """Mark this code's schedules as still wanted. Replace or remove those that no living worker marks."""
        stored = {state.key: state for state in await self._schedules.declared()}
        agreed = {key: None for key, state in stored.items() if state.plan == self._declared.get(key)}
        await self._schedules.vouch(agreed)
        silent = {}
        for key, state in stored.items():
            if key not in agreed:
                seen, rounds = self._silent.get(key, (None, 0))
                silent[key] = (state.seen, rounds + 1 if seen == state.seen else 0)
        self._silent = silent
        for key, plan in self._declared.items():
            if self._is_closed(unscoped(key)[0]):
                continue
            if key not in stored or (key in silent and (starting or silent[key][1] >= _ROUNDS_TO_TAKE_OVER)):
                await self._declare(key, plan)
        for key, (_, rounds) in silent.items():
            if key not in self._declared and rounds >= _ROUNDS_TO_REMOVE and await self._schedules.remove(stored[key]):
                log.info("schedule.removed", workspace=stored[key].workspace, schedule=stored[key].name)
        self._vouch_at = self._store.now() + _VOUCH_MS

    async def _declare(self, key: str, plan: Plan) -> None:
        """Store a schedule's plan. If it loses a race with another write, a later round tries again."""
        now = self._store.now()
        self._look_at = 0
        try:
            state = await self._schedules.get(key)
        except (Refused, KeyMissing):
            report_unreadable(SCHEDULES, key)
            return
        if state is not None:
            await self._change([schedules.planned(replace(state, seen=now), plan, now)])
            return
        workspace, name = unscoped(key)
        state = ScheduleState(key=key, workspace=workspace, name=name, plan=plan, revision=self._stamp(), seen=now)
        await self._schedules.add(schedules.planned(state, plan, now))

    async def _change(self, states: Sequence[ScheduleState]) -> list[ScheduleState]:
        return await self._schedules.change(states, self._stamp())

    def _stamp(self) -> str:
        return self._stamps.next(self._store.now())


def _records(state: ScheduleState) -> list[Outgoing]:
    records = []
    if state.cancelling is not None:
        cancel = Cancel(workspace=state.workspace, run_id=state.cancelling, id=state.last_run)
        records.append(Outgoing(CONTROL, state.cancelling.encode(), encode_message(cancel)))
    for tick in state.starting:
        run_id = schedules.run_id(state.name, tick)
        start = Start(
            workspace=state.workspace,
            workflow=state.plan.workflow,
            run_id=run_id,
            input=Raw(state.plan.input),
            types=state.plan.types,
            only_python=state.seen is not None,
        )
        records.append(Outgoing(MAIN, run_id.encode(), encode_message(start)))
    return records
