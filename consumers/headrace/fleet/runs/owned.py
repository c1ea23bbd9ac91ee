"""The runs that this worker owns, and the group commits that serve all of them."""

import asyncio
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial

from headrace.engine.replay.execution import Execution
from headrace.engine.replay.interface import Close
from headrace.engine.replay.mailbox import Read, ReadAside
from headrace.engine.rules.capacity import Reservation
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.effects.outbox import Outbox
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.runs.active_run import ActiveRun
from headrace.fleet.runs.containment import contained, raised_at
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.garbage import Garbage
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.large_values import has_large_letter, store_apart, with_one_loaded
from headrace.fleet.runs.output.restoring import Restored
from headrace.fleet.runs.output.run_output import RunOutput
from headrace.fleet.runs.warm import Warm, WarmRuns
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.encrypted import KeyMissing
from headrace.model.errors import Code, RunFailed
from headrace.model.flows import FlowVersion
from headrace.model.journal import Entry, Page
from headrace.model.large_values import Reference
from headrace.model.letters import Unread
from headrace.model.logs import log, report_failure
from headrace.model.runs import FINISHED, Head, Parked, Status, Unclaim, failure, scoped
from headrace.plumbing.batching import BatchedEach, Batcher
from headrace.sdk.catalog import Catalog
from headrace.store.database import WriteRefused
from headrace.store.journal import Draft
from headrace.store.store import Store

_COMMIT_BYTES = 8_000_000
# Less than an erasure takes, so that no page is written unnoticed after its end.
_ERASURES_KNOWN_MS = 2000


MakeExecution = Callable[[Head, Container[str]], Execution]


class OwnedRuns:
    def __init__(
        self,
        env: Environment,
        store: Store,
        catalog: Catalog,
        policy: PolicyCache,
        outbox: Outbox,
        mail_delivery: MailDelivery,
        unattended: UnattendedMail,
        resumes: ResumeSender,
        dead_letters: DeadLetters,
        make_execution: MakeExecution,
        features: set[str],
        *,
        parker: str,
        log_completions: bool,
    ) -> None:
        self.env = env
        self.outbox = outbox
        self.mail_delivery = mail_delivery
        self.unattended = unattended
        self.parker = parker
        self._store = store
        self._flows = BatchedEach(env.tasks, store.flows.documents, max_items=100)
        self._catalog = catalog
        self._policy = policy
        self._resumes = resumes
        self._dead_letters = dead_letters
        self._make_execution = make_execution
        self._log_completions = log_completions
        self.active: dict[str, ActiveRun] = {}
        # Heads that are being inserted or claimed, and so may be owned without being active.
        self.arriving: set[str] = set()
        self.stopping = False
        self.drained = False
        self.emptied = asyncio.Event()
        # A moving average of the journal's commit time.
        self.commit_seconds = 0.0
        # The stored forms that every live worker understands.
        self.features = features
        self.warm = WarmRuns()
        self._garbage = Garbage()
        # Runs whose steps wait for large results to be committed.
        self._held_back: dict[ActiveRun, None] = {}
        self._pages: Batcher[ActiveRun] = Batcher(env.tasks, self._commit, width=2)
        self._readers: Batcher[tuple[ActiveRun, Read]] = Batcher(env.tasks, self._read_inboxes)
        self._unclaims: Batcher[tuple[ActiveRun, Unclaim]] = Batcher(env.tasks, self._unclaim, width=2)

    def begin(
        self,
        lane: Lane,
        reservation: Reservation,
        head: Head,
        unread: Unread | None,
        pages: Sequence[Page] = (),
        seq: int = 0,
        warm: Warm | None = None,
        *,
        asked: bool = False,
        read_again: bool = False,
        output: Restored | None = None,
    ) -> ActiveRun:
        """Take up a head that this worker has inserted or claimed, whose next page is `seq`.

        It is `asked` if this worker has just stored an update for it. With `read_again`, `unread` may be out of date.
        """
        if (stale := self.active.get(head.key)) is not None:
            self.drop(stale)
        execution = self._make_execution(head, self.features) if warm is None else warm.execution
        run = self.active[head.key] = ActiveRun(self, lane, reservation, head, execution, seq)
        run.is_asked_here = asked
        if output is not None:
            run.output = RunOutput(run, output)
        if read_again:
            run.notice_letter()
        if self.stopping:
            run.stop_before_beginning()
        run.begin(pages, unread, warm.size if warm else None)
        if not pages or head.workflow not in lane.weights.openings:
            lane.weights.openings[self._catalog.known_name(head.workflow)] = run.opening_steps()
        return run

    def is_slow(self, head: Head) -> bool:
        return self._policy.rules(head.workspace, head.workflow).slow

    def has(self, key: str) -> bool:
        return key in self.active or key in self.arriving

    def notice_mail(self, key: str, count: int, *, by_poll: bool = False) -> None:
        if (run := self.active.get(key)) is not None:
            if by_poll and count > run.mail_known:
                run.is_asked_here = False
            run.notice_mail(count)

    def drop(self, run: ActiveRun, *, close: bool = True) -> None:
        if run.gone:
            return
        run.forget()
        if close and run.execution.replay_length is not None:
            contained(run.execution, Close(), self.env.now())
        del self.active[run.head.key]
        self._garbage.add(run.size)
        if not self.active:
            self.emptied.set()

    def fence(self, run: ActiveRun) -> None:
        if not run.gone:
            log.warning("run.fenced", **_ids(run.head))
            self.env.metrics.fenced.inc()
            self.drop(run)

    def note_parked(self, head: Head, waiting_for: str | None) -> None:
        self.env.metrics.parked.inc()
        log.warning("run.parked", **_ids(head), waiting_for=waiting_for)

    def append(self, run: ActiveRun) -> None:
        self._pages.add(run)

    def read_mail(self, run: ActiveRun, request: Read) -> None:
        self._readers.add((run, request))

    def load(self, run: ActiveRun, reference: Reference | FlowVersion) -> None:
        self.env.tasks.spawn(self._load(run, reference), essential=True)

    def store_apart(self, run: ActiveRun, entries: Sequence[Entry]) -> None:
        self.env.tasks.spawn(self._store_apart(run, entries), essential=True)

    def hold_back(self, run: ActiveRun) -> None:
        self._held_back[run] = None

    def unclaim(self, run: ActiveRun, unclaim: Unclaim) -> None:
        self._unclaims.add((run, unclaim))

    async def _commit(self, runs: list[ActiveRun]) -> None:
        pages: list[tuple[ActiveRun, Draft]] = []
        size_bytes = 0
        for run in runs:
            if size_bytes > _COMMIT_BYTES:
                self._pages.add(run)
            elif not run.gone and (page := run.next_page()) is not None:
                pages.append((run, page))
                size_bytes += page.bytes
        self._garbage.add(size_bytes)
        if pages:
            await self._write(pages)

    async def _store_apart(self, run: ActiveRun, entries: Sequence[Entry]) -> None:
        try:
            run.stored_apart(await store_apart(self._store.values, run.head.key, entries))
        except WriteRefused as refusal:
            await self._journal_refused(run, str(refusal))

    async def _load(self, run: ActiveRun, reference: Reference | FlowVersion) -> None:
        try:
            data = await (
                self._flows(reference)
                if isinstance(reference, FlowVersion)
                else self._store.load(run.head.key, reference)
            )
        except KeyMissing:
            run.loaded(None, encrypted=True)
        else:
            run.loaded(data)

    async def _write(self, pages: list[tuple[ActiveRun, Draft]]) -> None:
        began = self.env.monotonic()
        outcome = await self._store.journal.append([page for _, page in pages])
        seconds = self.env.monotonic() - began
        self.env.metrics.commit_seconds.observe(seconds)
        self.commit_seconds += (min(seconds, 5.0) - self.commit_seconds) / 8
        await self._policy.refresh(_ERASURES_KNOWN_MS)
        if self._policy.erasures:
            await self._withdraw_erased(pages)
        for index, (run, page) in enumerate(pages):
            if index in outcome.fenced:
                self.fence(run)
            elif index in outcome.refused:
                self.env.tasks.spawn(self._journal_refused(run, outcome.refused[index]), essential=True)
            else:
                run.appended(page)
        for run in [run for run in self._held_back if run.gone or run.may_start_steps()]:
            del self._held_back[run]
            run.advance()

    async def _withdraw_erased(self, pages: list[tuple[ActiveRun, Draft]]) -> None:
        """An erasure deletes the claims that would fence a late page off, so its writer takes it back."""
        is_erased = self._policy.is_erased
        if erased := [(run, page) for run, page in pages if is_erased(run.head.workspace, run.head.created)]:
            for run, _ in erased:
                self.drop(run)
            await self._store.journal.withdraw([page for _, page in erased])
            await self._store.values.remove_all([run.head.key for run, _ in erased])

    async def _read_inboxes(self, requests: list[tuple[ActiveRun, Read]]) -> None:
        inbox = self._store.inbox
        runs = {run.head.key: run for run, _ in requests if not run.gone}

        def room(key: str, size_bytes: int) -> bool:
            return runs[key].has_room_for_mail(size_bytes)

        counts: dict[str, int] = {}
        for run, request in requests:
            if run.gone:
                continue
            if isinstance(request, ReadAside):
                page = await inbox.aside(run.head.key, request.names, room)
                self._give_mail(run, page, partial(run.aside_read, request.names))
                continue
            counts[run.head.key] = run.mail_known
            if request.set_aside:
                await inbox.set_aside(run.head.key, request.set_aside)
        unread = await inbox.unread(counts, room)
        for key, count in counts.items():
            self._give_mail(runs[key], unread.pop(key, Unread()), partial(runs[key].mail_read, count))

    def _give_mail(self, run: ActiveRun, page: Unread, give: Callable[[Unread], None]) -> None:
        async def load() -> None:
            give(await with_one_loaded(self._store.values, run.head.key, page, run.has_room_for_mail))

        if has_large_letter(page):
            self.env.tasks.spawn(load(), essential=True)
        else:
            give(page)

    async def _unclaim(self, unclaims: list[tuple[ActiveRun, Unclaim]]) -> None:
        try:
            kept = await self._store.heads.unclaim([(run.head.key, unclaim) for run, unclaim in unclaims])
        except WriteRefused as refusal:
            if len(unclaims) == 1:
                self.env.tasks.spawn(self._unclaim_refused(*unclaims[0], str(refusal)), essential=True)
            else:
                for each in unclaims:
                    await self._unclaim([each])
            return
        bases = {}
        finished: list[tuple[str, Status]] = []
        for run, unclaim in unclaims:
            if run.head.key in kept:
                run.unclaim_missed(kept[run.head.key])
                continue
            self._unclaimed(run, unclaim)
            if unclaim.status in FINISHED:
                finished.append((self._catalog.label_of(run.head), unclaim.status))
            if unclaim.base is not None:
                bases[run.head.key] = unclaim.base
        for (workflow, status), count in Counter(finished).items():
            self.env.metrics.run_finished(workflow, status.value).inc(count)
        if bases:
            await self._compact(bases)

    async def _compact(self, bases: dict[str, int]) -> None:
        """Delete superseded pages. The stored base decides, since an unclaim that missed looks like one that landed."""
        heads = await self._store.heads.peek(bases, ("base",))
        await self._store.journal.compact({key: head["base"] for key, head in heads.items() if "base" in head})

    def _unclaimed(self, run: ActiveRun, unclaim: Unclaim) -> None:
        head, execution, env = run.head, run.execution, self.env
        if unclaim.due is not None:
            self._resumes.nudge(unclaim.lane or head.lane, head.workspace, unclaim.due)
        keep = False
        if unclaim.status in FINISHED:
            if unclaim.error is not None:
                where = raised_at(execution.error) if execution.error is not None else []
                fields = {**_ids(head), "status": unclaim.status.value, "code": unclaim.error.code, "at": where}
                if unclaim.status is Status.FAILED:
                    error = (
                        RunFailed(unclaim.error.code, unclaim.error.message)
                        if execution.error is None
                        else execution.error
                    )
                    report_failure("run.ended", error, **fields)
                else:
                    log.warning("run.ended", **fields)
            elif self._log_completions:
                log.info("run.ended", **_ids(head), status=unclaim.status.value)
        elif unclaim.parked is not None:
            self.note_parked(head, unclaim.waiting_for)
        elif not (self.stopping or run.gone) and (run.output is None or run.output.is_all_stored):
            output = None if run.output is None else Restored(run.output.log, run.output.checkpoints)
            keep = self.warm.offer(Warm(execution, head.epoch + 1, run.seq, run.size, env.now(), output))
        self.drop(run, close=not keep)
        if head.awaited and head.parent and (parent := self.active.get(scoped(head.workspace, head.parent))):
            # It may be staying for this child.
            parent.advance()

    async def _journal_refused(self, run: ActiveRun, reason: str) -> None:
        await self._report_refusal(run, reason)
        run.append_refused(reason)

    async def _unclaim_refused(self, run: ActiveRun, unclaim: Unclaim, reason: str) -> None:
        """Park it, so that it is not tried again and again. If even that is refused, it stays owned."""
        head = run.head
        if unclaim.parked is not None:
            log.error("run.not_stored", **_ids(head), reason=reason)
            await asyncio.sleep(30)
        else:
            await self._report_refusal(run, reason)
        waiting_for = f"a change to MongoDB, which refused its status: {reason}"
        parked = Parked(self.env.now(), (self.parker,))
        self.unclaim(run, Unclaim(Status.WAITING, head.epoch, None, waiting_for=waiting_for, parked=parked))

    async def _report_refusal(self, run: ActiveRun, reason: str) -> None:
        remedy = "the run is parked and has a dead letter; a worker that starts later tries it again"
        log.error("run.not_stored", **_ids(run.head), reason=reason, remedy=remedy)
        ended = run.ended
        why = ended.failure if ended and ended.failure else failure(Code.STORE_REFUSED, reason)
        await self._dead_letters.write([self._dead_letters.of_run(run.head, why)])


def _ids(head: Head) -> dict[str, object]:
    return {"workspace": head.workspace, "run": head.run_id, "workflow": head.workflow, "attempt": head.attempt}
