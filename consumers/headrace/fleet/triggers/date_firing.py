"""Starting the runs of dates whose time has come.

A start is sent before its date is marked, so a crash repeats it. That is harmless: its run's id is made from the date.
"""

import asyncio
from collections.abc import Callable, Container, Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw

from headrace.broker.ports import Broker
from headrace.engine.rules.flow_rows import FlowChange
from headrace.engine.rules.matching import triggered_run_id
from headrace.engine.rules.row_dates import REMEMBER_MS
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.flows import FlowDirectory, WorkspaceFlows
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.triggers.flow_index import index_of
from headrace.model import records
from headrace.model.encrypted import is_encrypted
from headrace.model.errors import BadInput, Code
from headrace.model.logs import log
from headrace.model.messages import Start
from headrace.model.records import Outgoing, Record, SendFailure
from headrace.model.row_dates import RowDate
from headrace.model.runs import Stamps, failure
from headrace.store.row_dates import RowDates
from headrace.store.schema import DATES
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable

_A_TURN = 200
_WORKSPACES_AT_ONCE = 4
_AGAIN_MS = 60_000
# In a rollout, another replica may have the trigger that this one lacks.
_RETIRE_AFTER_MS = 3_600_000


class DateFirer:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        metrics: Metrics,
        stamps: Stamps,
        share: ChoreShare,
        policy: PolicyCache,
        dead_letters: DeadLetters,
        is_retired: Callable[[RowDate], bool],
        flows: FlowDirectory,
    ) -> None:
        self._flows = flows
        self._now = store.now
        self._dates = RowDates(store.database)
        self._broker = broker
        self._stamps = stamps
        self._share = share
        self._policy = policy
        self._dead_letters = dead_letters
        self._is_retired = is_retired
        self._ended = metrics.counter("row_dates_due", "Dates whose time came, by what became of them", "outcome")

    async def poll(self) -> None:
        """Fire all that is due. Workspaces take turns, and one whose date falls due meanwhile joins the next round."""
        more = True
        while more:
            more, after = False, ""
            while page := await self._dates.workspaces_with_due(after):
                mine, after = [each for each in page if self._share.includes(f"dates/{each}")], page[-1]
                for first in range(0, len(mine), _WORKSPACES_AT_ONCE):
                    await self._policy.refresh()
                    more |= any(await asyncio.gather(*map(self._turn, mine[first : first + _WORKSPACES_AT_ONCE])))

    async def _turn(self, workspace: str) -> bool:
        """Say whether it got anywhere."""
        dates, later = await self._dates.due(workspace, _A_TURN)
        if not all(each.of_app for each in dates):
            # Another worker may have set a date for a trigger that was published a moment ago.
            await self._policy.refresh(0)
        flows = (await self._flows.load([workspace])).get(workspace) or WorkspaceFlows()
        ready, gone, passed, now = list[RowDate](), list[RowDate](), list[RowDate](), self._now()
        for date in dates:
            if self._policy.is_erased(workspace, date.at):
                gone.append(date)
            elif date.time is None or date.input is None or is_encrypted(date.input):
                report_unreadable(DATES, date.key)
                later.append(date.key)
            elif not date.of_app:
                is_retired = index_of(flows).is_retired(date)
                (gone if is_retired else passed if flows[date.workflow].entry.disabled else ready).append(date)
            elif not self._is_retired(date):
                ready.append(date)
            elif now < max(date.time, date.at) + _RETIRE_AFTER_MS:
                later.append(date.key)
            else:
                gone.append(date)
        sent = passed + (await self._send(ready, flows) if ready else [])
        if passed:
            self._ended.labels("disabled").inc(len(passed))
        await self._dates.mark_fired(sent, self._stamps.next(now), now + REMEMBER_MS)
        await self._dates.put_off(later, now + _AGAIN_MS)
        await self._dates.remove(gone)
        if gone:
            self._ended.labels("dropped").inc(len(gone))
            why = "their trigger is gone, or their workspace was erased"
            log.warning("row_date.dropped", workspace=workspace, workflow=gone[0].workflow, dates=len(gone), why=why)
        return bool(sent or later or gone)

    async def _send(self, dates: Sequence[RowDate], flows: Container[str]) -> list[RowDate]:
        """Try once, and return those that are done with. The rest are read again, since their rows may change."""
        starts, done, letters = [_start(date, flows) for date in dates], [], []
        for date, start, outcome in zip(dates, starts, await self._broker.send(starts), strict=True):
            if not isinstance(outcome, SendFailure):
                self._ended.labels("started").inc()
            elif outcome.too_large:
                why = failure(Code.LIMIT_EXCEEDED, f"{start.lane} refused a date's start: {outcome.reason}")
                record = Record(start.lane, 0, 0, self._now(), start.key, start.value)
                letters.append(self._dead_letters.of_record(record, why, {records.WORKSPACE: date.workspace.encode()}))
                self._ended.labels("refused").inc()
            else:
                continue
            done.append(date)
        if len(done) < len(dates):
            log.warning("row_date.not_sent", workspace=dates[0].workspace, dates=len(dates) - len(done))
        if letters:
            await self._dead_letters.write(letters)
        return done


def _start(date: RowDate, flows: Container[str]) -> Outgoing:
    """A start that passes a limit of size or nesting becomes a dead letter in the lane that reads it."""
    run_id = triggered_run_id(date.workflow, date.workspace, date.key, str(date.time))
    start = Start(
        workspace=date.workspace, workflow=date.workflow, run_id=run_id, input=Raw(date.input or b""), cause=date.cause
    )
    start.only_python = date.of_app and date.workflow in flows
    if not date.of_app:
        with suppress(BadInput):
            change = FlowChange(date.input or b"")
            data, start.types = change.input
            # By its row and not its trigger, so that a date which fires as its flow is published again runs once.
            row = f"${change.value['worksheet']}", str(date.time), change.value["row_id"]
            start.input, start.run_id = Raw(data), triggered_run_id(date.workflow, date.workspace, *row)
    # Starts keep their order only within a partition, which matters to those that may compete for a lock.
    key = f"{date.workspace}/dates" if date.locked else run_id
    return Outgoing(date.lane, key.encode(), msgspec.json.encode(start))
