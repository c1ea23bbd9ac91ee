"""The runs that this worker owns, and the group commits that serve all of them."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

import structlog

from headrace.engine.capacity import Place
from headrace.engine.execution import Execution
from headrace.fleet.base import Base
from headrace.fleet.dead_letters import DeadLetters
from headrace.fleet.jobs import raised_at
from headrace.fleet.lane import Lane
from headrace.fleet.outbox import Outbox
from headrace.fleet.postman import Postman
from headrace.fleet.run import ActiveRun
from headrace.fleet.tasks import Batcher
from headrace.model.errors import Code
from headrace.model.journal import Page
from headrace.model.runs import Head, Parked, Release, Status, failure
from headrace.sdk.app import Catalog
from headrace.store.database import WriteRefused
from headrace.store.inbox import Unread
from headrace.store.journal import Draft

log = structlog.get_logger()

_COMMIT_BYTES = 8_000_000
# A run with a long journal stays in memory for a while after its release, so that fan-out is not quadratic.
_WARM_FROM_OUTCOMES = 90
_WARM_RUNS = 64
_WARM_MS = 30_000


class Warm(NamedTuple):
    execution: Execution
    epoch: int
    seq: int
    until: int


class Runs:
    def __init__(self, base: Base, postman: Postman, outbox: Outbox, dead_letters: DeadLetters) -> None:
        self.base = base
        self.postman = postman
        self.outbox = outbox
        self._dead_letters = dead_letters
        self._store = base.store
        self.active: dict[str, ActiveRun] = {}
        # Heads that are being inserted or claimed, and so may be owned without being active.
        self.arriving: set[str] = set()
        self.stopping = False
        # The test kit puts in one that checks every replay.
        self.make_execution: Callable[[Head, Catalog, int], Execution] = Execution
        self.emptied = asyncio.Event()
        # A moving average of the journal's commit time.
        self.commit_seconds = 0.0
        self._warm: dict[str, Warm] = {}
        self._pages: Batcher[ActiveRun] = Batcher(base.tasks, self._commit, width=2)
        self._readers: Batcher[ActiveRun] = Batcher(base.tasks, self._read_inboxes)
        self._releases: Batcher[tuple[ActiveRun, Release]] = Batcher(base.tasks, self._release, width=2)
        postman.notice = self.notice_mail

    def begin(
        self,
        lane: Lane,
        place: Place,
        head: Head,
        unread: Unread | None,
        pages: Sequence[Page] = (),
        seq: int = 0,
        warm: Warm | None = None,
    ) -> None:
        """Take up a head that this worker has inserted or claimed, whose next page is `seq`."""
        if (stale := self.active.get(head.key)) is not None:
            self.drop(stale)
        if warm is None:
            execution = self.make_execution(head, self.base.catalog, self.base.settings.delivery.max_attempts)
        else:
            execution = warm.execution
            execution.resume(head)
        run = self.active[head.key] = ActiveRun(self, lane, place, head, execution, seq)
        if self.stopping:
            run.stop_before_beginning()
        run.begin(pages, unread, replay=warm is None)

    def take_warm(self, head: Head) -> Warm | None:
        """The run as this worker left it, if nobody has had it since."""
        warm = self._warm.pop(head.key, None)
        if warm is not None and (warm.epoch != head.epoch - 1 or warm.execution.head.order != head.order):
            warm.execution.close()
            return None
        return warm

    def cool(self) -> None:
        now = self.base.now()
        for key in [key for key, warm in self._warm.items() if warm.until < now]:
            self._warm.pop(key).execution.close()

    def notice_mail(self, key: str, count: int) -> None:
        if (run := self.active.get(key)) is not None:
            run.notice_mail(count)

    def drop(self, run: ActiveRun, *, close: bool = True) -> None:
        if run.gone:
            return
        run.forget()
        if close:
            run.execution.close()
        del self.active[run.head.key]
        if not self.active:
            self.emptied.set()

    def fence(self, run: ActiveRun) -> None:
        if not run.gone:
            log.warning("run.fenced", **_ids(run.head))
            self.base.metrics.fenced.inc()
            self.drop(run)

    def append(self, run: ActiveRun) -> None:
        self._pages.add(run)

    def read_mail(self, run: ActiveRun) -> None:
        self._readers.add(run)

    def release(self, run: ActiveRun, release: Release) -> None:
        self._releases.add((run, release))

    async def _commit(self, runs: list[ActiveRun]) -> None:
        pages: list[tuple[ActiveRun, Draft]] = []
        size_bytes = 0
        for run in runs:
            if size_bytes > _COMMIT_BYTES:
                self._pages.add(run)
            elif not run.gone:
                pages.append((run, page := run.next_page()))
                size_bytes += page.bytes
        if pages:
            await self._write(pages)

    async def _write(self, pages: list[tuple[ActiveRun, Draft]]) -> None:
        began = self.base.monotonic()
        outcome = await self._store.journal.append([page for _, page in pages])
        seconds = self.base.monotonic() - began
        self.base.metrics.commit_seconds.observe(seconds)
        self.commit_seconds += (min(seconds, 5.0) - self.commit_seconds) / 8
        for index, (run, page) in enumerate(pages):
            if index in outcome.fenced:
                self.fence(run)
            elif index in outcome.refused:
                self.base.tasks.spawn(self._journal_refused(run, outcome.refused[index]))
            else:
                run.appended(page)

    async def _read_inboxes(self, runs: list[ActiveRun]) -> None:
        counts = [run.mail_known for run in runs]
        unread = await self._store.inbox.unread([run.head.key for run in runs])
        for run, count in zip(runs, counts, strict=True):
            run.mail_read(count, unread.get(run.head.key))

    async def _release(self, releases: list[tuple[ActiveRun, Release]]) -> None:
        try:
            kept = await self._store.heads.release([(run.head.key, release) for run, release in releases])
        except WriteRefused as refusal:
            if len(releases) == 1:
                self.base.tasks.spawn(self._release_refused(*releases[0], str(refusal)))
            else:
                for each in releases:
                    await self._release([each])
            return
        spans = []
        for run, release in releases:
            if run.head.key in kept:
                run.kept(kept[run.head.key])
                continue
            self._released(run, release)
            if release.base is not None:
                spans.append((run.head.key, run.head.base, release.base))
        if spans:
            await self._compact(spans)

    async def _compact(self, spans: list[tuple[str, int, int]]) -> None:
        """A release that missed its epoch looks like one that landed, so the stored base decides."""
        heads = await self._store.heads.peek([key for key, _, _ in spans], ("base",))
        await self._store.journal.compact([span for span in spans if heads.get(span[0], {}).get("base", 0) >= span[2]])

    def _released(self, run: ActiveRun, release: Release) -> None:
        head, execution, base = run.head, run.execution, self.base
        if release.due is not None:
            self.postman.scheduler.nudge(release.lane or head.lane, head.workspace, release.due)
        keep = False
        if release.status.finished:
            base.metrics.run_finished(base.workflow_label(head.workflow), release.status.value).inc()
            if release.error is not None:
                where = raised_at(execution.error) if execution.error else []
                log.warning("run.ended", **_ids(head), status=release.status.value, code=release.error.code, at=where)
            elif base.chatty:
                log.info("run.ended", **_ids(head), status=release.status.value)
        elif release.parked is not None:
            base.metrics.parked.inc()
            log.warning("run.parked", **_ids(head), waiting_for=release.waiting_for)
        else:
            keep = execution.books.outcomes >= _WARM_FROM_OUTCOMES and not self.stopping and not run.gone
        self.drop(run, close=not keep)
        if keep:
            self._warm[head.key] = Warm(execution, head.epoch + 1, run.seq, base.now() + _WARM_MS)
            if len(self._warm) > _WARM_RUNS:
                self._warm.pop(next(iter(self._warm))).execution.close()

    async def _journal_refused(self, run: ActiveRun, reason: str) -> None:
        await self._report_refusal(run, reason)
        run.append_refused(reason)

    async def _release_refused(self, run: ActiveRun, release: Release, reason: str) -> None:
        """Park it, so that it is not tried again and again. If even that is refused, it stays owned."""
        head = run.head
        if release.parked is not None:
            log.error("run.not_stored", **_ids(head), reason=reason)
            await asyncio.sleep(30)
        else:
            await self._report_refusal(run, reason)
        waiting_for = f"a change to MongoDB, which refused its status: {reason}"
        parked = Parked(self.base.now(), (self.base.parker,))
        self.release(run, Release(Status.WAITING, head.epoch, None, waiting_for=waiting_for, parked=parked))

    async def _report_refusal(self, run: ActiveRun, reason: str) -> None:
        remedy = "the run is parked and has a dead letter; a worker that starts later tries it again"
        log.error("run.not_stored", **_ids(run.head), reason=reason, remedy=remedy)
        ended = run.execution.books.ended
        why = ended.failure if ended and ended.failure else failure(Code.STORE_REFUSED, reason)
        await self._dead_letters.bury([self._dead_letters.of_run(run.head, why)])


def _ids(head: Head) -> dict[str, object]:
    return {"workspace": head.workspace, "run": head.run_id, "workflow": head.workflow, "attempt": head.attempt}
