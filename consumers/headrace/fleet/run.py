"""A run that this worker owns: the engine decides, the journal commits, and only then does anything act."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from headrace.engine.capacity import Place
from headrace.engine.execution import Execution, StepError
from headrace.engine.parting import parting
from headrace.fleet.base import Base
from headrace.fleet.jobs import Job
from headrace.fleet.lane import Lane
from headrace.fleet.outbox import Outbox
from headrace.fleet.postman import Postman
from headrace.fleet.run_steps import RunSteps
from headrace.model.journal import Done, Effect, Ended, Entry, LeaveLock, Page, Phase
from headrace.model.runs import Head, Release
from headrace.store.inbox import Unread
from headrace.store.journal import Draft, draft

# A shorter wait costs less than letting go and coming back.
_LINGER_MS = 50
# How long a new run may stay for its signal, while mail is streaming in and its lane has room.
_SIGNAL_LINGER_MS = 2000
# On a crowded lane a run yields after this many outcomes, or after a tenth as many that took this long.
_SLICE = 100
_SLICE_MS = 10_000
# An entity lets go at least this often, which is when its old pages are deleted.
_GENERATIONS_PER_CLAIM = 1000


class Keeper(Protocol):
    """Stores things for many runs at once, and calls each back."""

    base: Base
    outbox: Outbox
    postman: Postman

    def append(self, run: "ActiveRun") -> None: ...
    def read_mail(self, run: "ActiveRun") -> None: ...
    def release(self, run: "ActiveRun", release: Release) -> None: ...


class ActiveRun:
    def __init__(self, keeper: Keeper, lane: Lane, place: Place, head: Head, execution: Execution, seq: int) -> None:
        self._keeper = keeper
        self.base = keeper.base
        self.lane = lane
        self.place = place
        self.head = head
        self.execution = execution
        self.seq = seq
        # The page of the latest save; all before it can go.
        self.saved_seq = head.base
        self._last_seq: int | None = None
        self.releasing = False
        self.gone = False
        self._stopping = False
        self._forced = False
        self._writing = False
        self._unwritten: list[Entry] = []
        self._steps = RunSteps(execution)
        self._effects: list[Entry] = []
        self._outbox_seq = head.outbox
        self._outbox_busy = False
        # The mail count that was known before the inbox was last read, and the highest seen since.
        self._mail_read = self.mail_known = head.mail
        self._reading_mail = False
        self._more_mail = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0
        self._outcomes = 0
        self.since = self.base.now()
        self._generation = 0

    def begin(self, pages: Sequence[Page], unread: Unread | None, *, replay: bool = True) -> None:
        """Without `replay`, the execution is already as far as the journal."""
        execution, letters = self.execution, unread.letters if unread else ()
        self._more_mail = unread is not None and unread.more
        if replay:
            execution.begin([entry for page in pages for entry in page.entries], letters, self.since)
        else:
            execution.receive(letters, self.since)
        for page in pages:
            self._stored(page.seq, page.entries, page.saves)
        self._generation = execution.books.generation
        self.advance()
        if not pages or self.head.workflow not in self.lane.weights.openings:
            steps = [each.step.name for each in (*self._steps.jobs, *self._steps.ready) if not each.step.is_async]
            self.lane.weights.openings[self.base.workflow_label(self.head.workflow)] = steps[:10]

    def advance(self) -> None:
        """Do whatever can be done now. Every event ends here."""
        if self.releasing or self.gone:
            return
        execution = self.execution
        if not self._writing and not self._stopping and execution.needs_ticks():
            execution.tick(self.base.now())
        if execution.abandoned:
            self._steps.cancel(execution.abandoned)
            execution.abandoned.clear()
        if self._writing:
            return
        self._gather()
        if self._unwritten:
            self._writing = True
            self._keeper.append(self)
            if self._effects:
                self._carry_out()
        else:
            self._act()
            self._rest()

    # The journal

    def _gather(self) -> None:
        """Steps are taken together with the entries that must be stored before they start."""
        execution = self.execution
        self._steps.ready += execution.take_steps()
        if self.base.quarantined and not self._stopping:
            self._steps.announce(self.base.now())
        if execution.pending:
            self._unwritten += execution.take_entries()

    def next_page(self) -> Draft:
        """Asked for at the last moment, so that it holds whatever has happened since the run queued for a commit."""
        if self.execution.pending:
            self._gather()
        return draft(self.head.key, self.seq, self.head.epoch, self._unwritten)

    def appended(self, page: Draft) -> None:
        if self.gone:
            return
        self._writing = False
        entries, self._unwritten = self._unwritten[: page.size], self._unwritten[page.size :]
        if page.size != 1 or type(entries[0]) is not Done:
            self._stored(self.seq, entries, "saved" in page.document)
        self.seq += 1
        if not self._unwritten:
            if self._outcomes >= _SLICE // 10 or self.saved_seq != self.head.base:
                self._stopping = self._stopping or self._should_yield()
            if self._steps.ready:
                self._act()
            # The common case, between two steps: there is nothing more to look at until one ends.
            quiet = not (self._effects or self._more_mail or self._stopping or self._steps.ready)
            if quiet and self._steps.jobs and self.execution.waits_for_events():
                return
        self.advance()

    def append_refused(self, reason: str) -> None:
        """The entries are forgotten, and with them whatever depended on them."""
        self._writing = False
        self._unwritten.clear()
        self._steps.ready.clear()
        self.execution.park(f"a change to MongoDB, which refused its journal: {reason}")
        self.advance()

    def _stored(self, seq: int, entries: Sequence[Entry], saves: bool) -> None:
        if saves:
            self.saved_seq = max(self.saved_seq, seq)
        for entry in entries:
            if type(entry) is Ended:
                self._last_seq = seq
            elif isinstance(entry, (Effect, Phase)) and seq >= self.head.outbox:
                self._effects.append(entry)

    def _should_yield(self) -> bool:
        generations = self.execution.books.generation - self._generation
        done = self._outcomes + generations
        used_slice = done >= _SLICE or (done >= _SLICE // 10 and self.base.now() - self.since > _SLICE_MS)
        return generations >= _GENERATIONS_PER_CLAIM or (used_slice and self.lane.crowded)

    # Steps

    def _act(self) -> None:
        if self._steps.ready:
            self._steps.start(self, not self._stopping and self.base.lease.allows(self.head.owner))
        self.place.begun()

    def job_ended(self, job: Job, value: object, error: StepError | None) -> None:
        if self.gone:
            return
        self._outcomes += 1
        if error is None:
            self.execution.step_done(job.call, value, job.started, self.base.now())
        else:
            self.execution.step_failed(job.call, error, job.started, self.base.now())
        if job.cancelled:
            self.advance()

    def job_gone(self, job: Job) -> None:
        self._steps.gone(job)
        self.advance()

    # Effects and mail

    def _carry_out(self) -> None:
        if not self._outbox_busy:
            self._outbox_busy = True
            self.base.tasks.spawn(self._empty_outbox())

    async def _empty_outbox(self) -> None:
        while self._effects and not self.gone:
            effects, self._effects, seq = self._effects, [], self.seq
            guarded = self.head.ancestor_locks and self.execution.books.ended
            if guarded or any(isinstance(effect, LeaveLock) for effect in effects):
                # A lock guards the work, so it outlasts a thread that has not yet given up.
                await self._steps.cancelled_ones_gone()
            await self._keeper.outbox.carry_out(self.head, effects)
            self._outbox_seq = seq
        self._outbox_busy = False
        self.advance()

    def notice_mail(self, count: int) -> None:
        self.mail_known = max(self.mail_known, count)
        if self.mail_known > self._mail_read:
            self._read_mail()

    def _read_mail(self) -> None:
        if not (self._reading_mail or self.releasing or self.gone):
            self._reading_mail = True
            self._keeper.read_mail(self)

    def mail_read(self, count: int, unread: Unread | None) -> None:
        self._reading_mail = False
        if self.gone or self.releasing:
            return
        self._mail_read = count
        self._more_mail = unread is not None and unread.more
        self.execution.receive(unread.letters if unread else (), self.base.now())
        self.notice_mail(count)
        self.advance()

    async def _refuse_mail(self) -> None:
        ended = self.execution.books.ended
        assert ended is not None
        await self._keeper.postman.refuse(self.head.key, ended.status)
        self._outbox_busy = False
        self.advance()

    # Letting go

    def _rest(self) -> None:
        """Everything is journaled. Wait for what is under way, or else let go."""
        execution = self.execution
        ended = execution.books.ended is not None
        if self._effects:
            self._carry_out()
        elif not self._outbox_busy and not self._reading_mail:
            if ended and (execution.unread or self._more_mail):
                execution.unread.clear()
                self._more_mail, self._outbox_busy = False, True
                self.base.tasks.spawn(self._refuse_mail())
            elif self._more_mail and not execution.unread and not self._stopping:
                self._read_mail()
        if self._steps.jobs and not self._forced and execution.waits_for_events():
            return
        wake = None if ended else execution.wake_at()
        now = self.base.now()
        pressing = bool(self._steps.ready) or execution.has_work or (wake is not None and wake - now <= _LINGER_MS)
        busy = self._outbox_busy or self._reading_mail or (bool(self._steps.jobs) and not ended)
        if not (ended or busy or pressing or self._stopping) and self._signal_may_be_near(now):
            self._set_timer(now + _LINGER_MS, now)
        elif self._forced or (not busy and (self._stopping or not pressing)):
            self._release(busy or pressing or (self._more_mail and not execution.unread), now)
        elif not self._stopping and (at := now if execution.has_work else wake) is not None:
            self._set_timer(at, now)

    def _signal_may_be_near(self, now: int) -> bool:
        """A signal often follows its start, and a release and a claim cost several times the rest of such a run."""
        if self.head.epoch > 1 or not self.execution.waits_for_signal or now - self.since > _SIGNAL_LINGER_MS:
            return False
        capacity = self.lane.capacity
        return self._keeper.postman.busy and capacity.runs <= capacity.slots // 2

    def _set_timer(self, at: int, now: int) -> None:
        if self._timer is None or at != self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = at
            self._timer = self.base.tasks.later(max(0, at - now) / 1000, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self.advance()

    def _release(self, unfinished: bool, now: int) -> None:
        head, base = self.head, self.base
        self.releasing = True
        saved = self.saved_seq > head.base and not self._outbox_busy
        slow = self.execution.books.ended is None and base.policy.rules(head.workspace, head.workflow).slow
        release = parting(
            self.execution,
            mail=self._mail_read,
            unfinished=unfinished,
            saved=saved,
            slow=slow,
            worker=base.parker,
            now=now,
            last=self._last_seq,
        )
        if saved or self._outbox_seq != head.outbox:
            release = release._replace(base=self.saved_seq if saved else None, outbox=self._outbox_seq)
        self.execution.put_back(self._steps.ready)
        self._steps.ready = []
        self._keeper.release(self, release)

    def kept(self, mail: int) -> None:
        """The release missed, because mail has come."""
        self.releasing = False
        self.notice_mail(mail)
        self.advance()

    def stop_before_beginning(self) -> None:
        self._stopping = True

    def stop(self) -> None:
        """Start nothing new, and let go once the steps in flight are recorded."""
        self._stopping = True
        self._steps.withdraw_queued()
        self.advance()

    def hand_back(self) -> None:
        """Let go now, whatever is in flight."""
        self._stopping = self._forced = True
        self._steps.cancel(list(self._steps.jobs))
        self.advance()

    def forget(self) -> None:
        self.gone = True
        if self._timer is not None:
            self._timer.cancel()
        if self._steps.jobs:
            self._steps.cancel(list(self._steps.jobs))
        self.lane.free(self.place)
