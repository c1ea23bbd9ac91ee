"""The only sender of resumes. Everything else makes a head due, and tells it where to look."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import islice

import msgspec

from headrace.broker.ports import Broker
from headrace.engine.rules.admission import SUSPECT
from headrace.engine.rules.delivery import is_suspect
from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.supervision import Supervision
from headrace.fleet.runtime.tasks import Tasks, wait_for_event
from headrace.model import records
from headrace.model.errors import Unavailable
from headrace.model.logs import log
from headrace.model.messages import Resume
from headrace.model.records import Outgoing, Position
from headrace.model.runs import FINISHED, Status
from headrace.model.topics import ROUTER
from headrace.store.database import Document
from headrace.store.schema import RUNS
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable

POLL_SECONDS = 0.5
# Bounds on unread resumes. A workspace whose resumes a lane has passed over gets few, so that they do not churn.
_PER_LANE = 4000
_PER_WORKSPACE = 1000
_PER_SATURATED_WORKSPACE = 100
_FEW = 300
_NUDGES_PER_ROUND = 200
_BACKLOGS_PER_ROUND = 25
# Later timers cost no memory: the poll finds them.
_SOON_MS = 6000
_NEEDED = {"status": str, "order": str, "run_id": str, "epoch": int, "attempt": int}

Refuse = Callable[[Collection[str]], Awaitable[None]]


class ResumeSender:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        tasks: Tasks,
        supervision: Supervision,
        metrics: Metrics,
        share: ChoreShare,
        refuse_mail: Refuse,
        local: LocalRuns,
    ) -> None:
        self._store = store
        self._broker = broker
        self._tasks = tasks
        self._share = share
        self._open_lane = partial(_LaneSender, store, broker, tasks, supervision, metrics, share, refuse_mail, local)
        self._lanes: dict[str, _LaneSender] = {}
        self._alarms: set[tuple[str, str, int]] = set()

    def nudge(self, lane: str, workspace: str, due: int = 0) -> None:
        """A head of that lane and workspace is due, now or at `due`."""
        wait_ms = due - self._store.now()
        if wait_ms <= 0:
            if lane not in self._lanes:
                self._lanes[lane] = self._open_lane(lane)
            self._lanes[lane].nudge(workspace)
        elif wait_ms < _SOON_MS and (alarm := (lane, workspace, due // 20)) not in self._alarms:
            self._alarms.add(alarm)
            self._tasks.later((wait_ms + 21 - due % 20) / 1000, partial(self._ring, alarm))

    def _ring(self, alarm: tuple[str, str, int]) -> None:
        self._alarms.discard(alarm)
        self.nudge(alarm[0], alarm[1])

    async def settled(self) -> None:
        """Wait until what this worker made due has been sent."""
        while any(lane.running for lane in self._lanes.values()):
            await asyncio.sleep(0.02)

    async def poll(self) -> None:
        due = self._store.due
        for lane in await due.lanes():
            async for workspaces in due.workspaces(lane).pages():
                for workspace in workspaces:
                    if self._share.includes(f"{lane}/{workspace}"):
                        self.nudge(lane, workspace)

    async def sweep(self) -> None:
        """Take back resumes that a lane passed over, or that Kafka no longer has."""
        for lane in filter(self._share.includes, await self._store.due.lanes_out()):
            seen_at = self._store.now()
            try:
                unread = await self._broker.unread(lane)
            except Unavailable:
                return
            await self._store.due.take_back(lane, unread, seen_at)


class _LaneSender:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        tasks: Tasks,
        supervision: Supervision,
        metrics: Metrics,
        share: ChoreShare,
        refuse_mail: Refuse,
        local: LocalRuns,
        lane: str,
    ) -> None:
        self._broker = broker
        self._tasks = tasks
        self._supervision = supervision
        self._metrics = metrics
        self._share = share
        self._due = store.due
        self._heads = store.heads
        self._local = local
        self._lane = lane
        self._refuse_mail = refuse_mail
        self._nudged: dict[str, None] = {}
        # Workspaces with more due than may be sent, in turn, each with its bound.
        self._backlogs: dict[str, int] = {}
        # Backlogs that were nudged since they were last read.
        self._grown: set[str] = set()
        self._wake = asyncio.Event()
        self.running = False

    def nudge(self, workspace: str) -> None:
        if workspace in self._backlogs:
            self._grown.add(workspace)
        else:
            self._nudged[workspace] = None
            self._wake.set()
        if not self.running:
            self.running = True
            self._tasks.spawn(self._run())

    async def _run(self) -> None:
        try:
            await self._supervision.attempt("chore", f"resumes-{self._lane}", self._send_all)
        finally:
            self.running = False

    async def _send_all(self) -> None:
        rest_seconds = 0.0
        while self._nudged or self._backlogs:
            heads = await self._choose()
            if heads and await self._send(heads):
                rest_seconds = 0.0
            elif heads:
                await asyncio.sleep(1)
            elif self._backlogs and not self._nudged:
                rest_seconds = min(max(2 * rest_seconds, 0.02), POLL_SECONDS)
                await wait_for_event(self._wake, rest_seconds)

    async def _choose(self) -> list[Document]:
        nudged = list(islice(self._nudged, _NUDGES_PER_ROUND))
        for workspace in nudged:
            del self._nudged[workspace]
        few: list[Document] = []
        if nudged:
            out, few = await asyncio.gather(self._due.count_out(self._lane), self._due.oldest(self._lane, nudged, _FEW))
            calm = out + len(few) <= _PER_WORKSPACE and not any("bounced" in head for head in few)
            if len(few) == _FEW or (few and not calm):
                waiting = nudged if len(few) == _FEW else (head["workspace"] for head in few)
                self._backlogs = dict.fromkeys(waiting, _PER_WORKSPACE) | self._backlogs
                few = []
        else:
            out = await self._due.count_out(self._lane)
        room = _PER_LANE - out - len(few)
        turn = list(islice(self._backlogs, max(0, min(room, _BACKLOGS_PER_ROUND))))
        shares = await asyncio.gather(*(self._next_of(workspace, room // len(turn)) for workspace in turn))
        return few + [head for share in shares for head in share]

    async def _next_of(self, workspace: str, most: int) -> list[Document]:
        bound = self._backlogs[workspace]
        self._grown.discard(workspace)
        out = await self._due.count_out(self._lane, workspace)
        wanted = min(most, bound - out)
        heads = await self._due.oldest(self._lane, [workspace], wanted) if wanted > 0 else []
        more = len(heads) >= wanted
        if heads:
            bound = _PER_SATURATED_WORKSPACE if any("bounced" in head for head in heads) else _PER_WORKSPACE
            more |= len(heads) > bound - out
            heads = heads[: max(0, bound - out)]
        del self._backlogs[workspace]
        # Any worker may send what it has just made due, but only one keeps at a backlog.
        if more and self._share.includes(f"{self._lane}/{workspace}"):
            self._backlogs[workspace] = bound
        elif workspace in self._grown:
            self._grown.remove(workspace)
            self._nudged[workspace] = None
        return heads

    async def _send(self, heads: Sequence[Document]) -> bool:
        heads = list(filter(_is_whole, heads))
        if finished := [head for head in heads if head["status"] in FINISHED]:
            await self._refuse_mail([head["_id"] for head in finished])
            await self._due.clear_finished(finished)
        heads = sorted((head for head in heads if head["status"] not in FINISHED), key=lambda h: (h["due"], h["order"]))
        if not self._backlogs and (claimed := await self._claim_timers(heads)):
            heads = [head for head in heads if head["_id"] not in claimed]
        outcomes = await self._broker.send([self._resume(head) for head in heads]) if heads else []
        sent = [(head, at) for head, at in zip(heads, outcomes, strict=True) if isinstance(at, Position)]
        await self._due.mark_sent(sent)
        self._metrics.resumes.labels(self._lane).inc(len(sent))
        if failure := next((each for each in outcomes if not isinstance(each, Position)), None):
            log.warning("resume.not_sent", lane=self._lane, runs=len(heads) - len(sent), reason=failure.reason)
        return failure is None

    async def _claim_timers(self, heads: Sequence[Document]) -> Collection[str]:
        """Take runs whose time has come straight into this worker. Other due runs were meant for the lane."""
        timers = {head["_id"]: head["epoch"] for head in heads if head["status"] == Status.WAITING and head["epoch"]}
        if not timers or not self._local.may_claim(self._lane):
            return ()
        waiting = await self._heads.waiting(timers)
        return await self._local.claim([head for head in waiting if head.epoch == timers[head.key]])

    def _resume(self, head: Document) -> Outgoing:
        resume = Resume(workspace=head["workspace"], run_id=head["run_id"], epoch=head["epoch"])
        headers = {}
        if head["attempt"] > 1:
            headers[records.ATTEMPT] = b"%d" % head["attempt"]
        if self._lane == ROUTER and (reason := SUSPECT if is_suspect(head["attempt"]) else head.get("reason")):
            headers[records.REDIRECT_REASON] = reason.encode()
        if "trace" in head:
            headers[records.TRACEPARENT] = head["trace"].encode()
        return Outgoing(self._lane, head["run_id"].encode(), msgspec.json.encode(resume), headers or None)


def _is_whole(head: Document) -> bool:
    if not (whole := all(isinstance(head.get(name), kind) for name, kind in _NEEDED.items())):
        report_unreadable(RUNS, head["_id"])
    return whole
