"""A run that this worker owns: the engine decides, the journal commits, and only then does anything act."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from headrace.engine.failures import Runaway, Stall
from headrace.engine.replay.execution import Execution
from headrace.engine.replay.executions import crashes_since_entries
from headrace.engine.replay.interface import (
    AsideRead,
    Begin,
    Close,
    Decision,
    Event,
    GiveUp,
    Handed,
    InboxRead,
    Loaded,
    Park,
    Resume,
    StepEnded,
    StepError,
    StepGone,
    StepStarting,
    Tick,
)
from headrace.engine.replay.letting_go import (
    STAY_BYTES,
    STAY_MS,
    Activity,
    Handover,
    LetGo,
    end_of_stay,
    hears_of_all,
    rest,
)
from headrace.engine.replay.mailbox import Read, ReadInbox, RefuseUnread
from headrace.engine.replay.recorded import StepCall
from headrace.engine.rules.capacity import Reservation
from headrace.engine.rules.delivery import group_size
from headrace.engine.rules.stream_log import StreamLog
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.effects.outbox import Outbox
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.runs.attempts import StepAttempt
from headrace.fleet.runs.containment import contained
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.handed import HandedLetters
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.large_values import up_to_large_letter
from headrace.fleet.runs.limits.waits import had_tickets, ticket_id
from headrace.fleet.runs.output.restoring import Restored
from headrace.fleet.runs.output.run_output import AWAITS_FLEET, RunOutput
from headrace.fleet.runs.run_effects import RunEffects
from headrace.fleet.runs.size import RunSize
from headrace.fleet.runs.steps import RunSteps
from headrace.model.encrypted import AWAITS_KEY
from headrace.model.flows import FlowVersion
from headrace.model.journal import Done, Effect, Ended, Entry, Forked, Page, Phase, Saved
from headrace.model.large_values import Reference, full_size, has_large_value
from headrace.model.letters import Letter, Unread
from headrace.model.logs import log
from headrace.model.payloads import SMALL_BYTES
from headrace.model.runs import FINISHED, Failure, Head, Ongoing, Status, Unclaim, scoped
from headrace.model.topics import ROUTER
from headrace.store.journal import Draft, draft

# How long a new run may stay for its signal, while mail is streaming in and its lane has room.
_SIGNAL_WAIT_MS = 2000
# On a crowded lane a run yields after this many outcomes, or after a tenth as many that took this long.
_SLICE = 100
_SLICE_MS = 10_000
# An entity lets go at least this often, which is when its old pages are deleted.
_SAVES_PER_CLAIM = 1000
# A shorter wait for a worker is not worth showing.
_NOTED_QUEUE_MS = 100
_UNDECIDED = Decision()


class GroupCommitter(Protocol):
    """Stores things for many runs at once, and calls each back."""

    env: Environment
    outbox: Outbox
    unattended: UnattendedMail
    mail_delivery: MailDelivery
    # The name in which runs are parked.
    parker: str

    def is_slow(self, head: Head) -> bool: ...
    def has(self, key: str) -> bool: ...
    def append(self, run: "ActiveRun") -> None: ...
    def read_mail(self, run: "ActiveRun", request: Read) -> None: ...
    def load(self, run: "ActiveRun", reference: Reference | FlowVersion) -> None: ...
    def store_apart(self, run: "ActiveRun", entries: Sequence[Entry]) -> None: ...
    def hold_back(self, run: "ActiveRun") -> None: ...
    def fence(self, run: "ActiveRun") -> None: ...
    def unclaim(self, run: "ActiveRun", unclaim: Unclaim) -> None: ...


class ActiveRun:
    # Python keeps up to 30 attributes compact by itself, and this has more.
    __slots__ = (
        "_committer",
        "_cut_short",
        "_decision",
        "_effects",
        "_forced",
        "_handed",
        "_idle_since",
        "_inbox_changed",
        "_isolating",
        "_last_seq",
        "_mail_read",
        "_memory",
        "_next_entries",
        "_next_steps",
        "_outcomes",
        "_queued_since",
        "_reading_mail",
        "_saved_seq",
        "_saves",
        "_size",
        "_steps",
        "_stopping",
        "_timer",
        "_timer_at",
        "_unwritten",
        "_writing",
        "env",
        "execution",
        "gone",
        "head",
        "is_asked_here",
        "lane",
        "mail_known",
        "output",
        "reservation",
        "said_ongoing",
        "said_tags",
        "said_waiting_for",
        "seq",
        "since",
        "unclaiming",
    )

    def __init__(
        self,
        committer: GroupCommitter,
        lane: Lane,
        reservation: Reservation,
        head: Head,
        execution: Execution,
        seq: int,
    ) -> None:
        self._committer = committer
        self.env = committer.env
        self.lane = lane
        self.reservation = reservation
        self.head = head
        self.execution = execution
        self.since = self.env.now()
        self._queued_since = (head.not_before or head.created) if head.epoch == 1 else head.was_due or head.due
        self.unclaiming = self.gone = False
        self._stopping = self._forced = self._isolating = False
        # It was handed back with steps at work, which its next owner must execute again.
        self._cut_short = False
        # The engine's latest decision, and the work of those that came while a page was in flight.
        self._decision = _UNDECIDED
        self._next_entries: list[Entry] = []
        self._next_steps: list[StepCall] = []
        self._steps = RunSteps()
        self.output: RunOutput | None = None
        # The next page, the page of the latest save, and that of the ending.
        self.seq = seq
        self._saved_seq = head.base
        self._last_seq: int | None = None
        self._unwritten: list[Entry] = []
        self._writing = False
        # Most runs have no effects and are handed no letters, so these are made on first need.
        self._effects: RunEffects | None = None
        self._handed: HandedLetters | None = None
        # The mail count that was known before the inbox was last read, and the highest seen since.
        self._mail_read = self.mail_known = head.mail
        self._reading_mail = self._inbox_changed = False
        self._memory = lane.capacity.memory
        self._size = RunSize(reservation.memory, self._memory, head)
        # What has been sent to its head while it is owned.
        self.said_waiting_for: str | None = None
        self.said_ongoing: Ongoing | None = None
        self.said_tags = head.tags
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0
        # When its present stay began, and whether its next update should come from this worker.
        self._idle_since = 0
        self.is_asked_here = False
        # What it has done under this claim.
        self._outcomes = self._saves = 0

    @property
    def size(self) -> int:
        return self._size.replay

    @property
    def ended(self) -> Ended | None:
        return self._decision.ended

    def begin(self, pages: Sequence[Page], unread: Unread | None, warm_size: int | None = None) -> None:
        """Replay the pages and go on. With a `warm_size`, the execution is already as far as the journal."""
        journal: list[Entry] = []
        if pages or warm_size:
            input_bytes = full_size(self.head.input, self.head.types)
            self._size.begin(warm_size or input_bytes + sum(page.size_bytes for page in pages))
            for page in pages:
                journal += page.entries
                self._stored(page.seq, page.entries)
            self._saves = 0
            if self._effects is not None:
                self._effects.are_repeats = bool(self._effects.waiting)
        if unread is not None and unread.letters:
            unread = up_to_large_letter(unread)
        if warm_size is None:
            self._tell(Begin(journal, unread, crashes_since_entries(self.head, pages, self.since)), self.since)
        else:
            self._tell(Resume(self.head, unread or Unread()), self.since)
        if self.output is not None:
            self.output.recorded(())
        if unread is not None and unread.encrypted:
            self.park(AWAITS_KEY)
        if self.head.waiting_for:
            self._remove_unwanted_tickets()
        self.advance()

    def opening_steps(self) -> list[str]:
        """The names of the `def` steps that it is executing or about to."""
        return [each.step.name for each in (*self._steps.attempts, *self._steps.ready) if not each.step.is_async][:10]

    def advance(self) -> None:
        """Do whatever can be done now. Every event ends here."""
        if self._writing or self.unclaiming or self.gone:
            return
        if (
            self.head.flow is not None
            and not self._stopping
            and self.env.flow_time.holds(self.head.workspace, self.advance)
        ):
            return
        if self._decision.needs is not None:
            self._writing = True
            self._committer.load(self, self._decision.needs)
            return
        wake_at = self._decision.wake_at
        if wake_at is not None and not self._stopping and wake_at <= (now := self.env.now()):
            self._tell(Tick(), now)
        if self._next_entries or self._next_steps or self.env.quarantined:
            self._gather()
        if self._unwritten:
            self._writing = True
            self._committer.append(self)
            if self._effects is not None and self._effects.waiting:
                self._effects.carry_out(self, self._committer.outbox, self._steps)
        else:
            self._start_steps()
            if not self._only_awaits_steps():
                self._rest()

    # The engine

    def _tell(self, event: Event, now: int) -> None:
        """Give the engine an event, and take its decision. Whatever goes wrong in there is this run's alone."""
        mark = None if self.head.flow is None else self.env.flow_time.mark()
        try:
            if self.env.tasks.hidden_loop.entered:
                decision = self._decision = self.execution.handle(event, now)
            else:
                decision = self._decision = contained(self.execution, event, now)
        except BaseException as error:
            if isinstance(event, GiveUp | Close):
                raise
            self._stop_runaway(error if isinstance(error, Runaway) else Runaway.of(error), now)
            return
        if mark is not None:
            self.env.flow_time.charge(self.head.workspace, mark)
        self._next_entries += decision.entries
        self._next_steps += decision.steps
        if decision.abandoned:
            self._cancel_steps(decision.abandoned, now)
        if decision.runaway is not None:
            self._stop_runaway(decision.runaway, now)

    def loaded(self, data: bytes | None, *, encrypted: bool = False) -> None:
        """Go on with a replay that paused for a large value."""
        if self.gone:
            return
        self._writing = False
        if encrypted:
            self.park(AWAITS_KEY)
            return
        self._tell(Loaded(data), self.env.now())
        if self.output is not None:
            self.output.recorded(())
        self._remove_unwanted_tickets()
        self.advance()
        if self._decision.needs is None:
            self.notice_mail(0)

    def _cancel_steps(self, calls: Sequence[StepCall], now: int) -> None:
        for call in calls:
            if call.step.limit is not None and had_tickets(self.head):
                # It may have been given up before it asked again.
                self.env.limiter.remove_tickets(self.head, ticket_id(self.head, call))
            if self._steps.cancel(call):
                self._tell(StepGone(call, started=False), now)

    def _stop_runaway(self, runaway: Runaway, now: int) -> None:
        quarantined = self.env.quarantined
        if quarantined and isinstance(runaway.cause, MemoryError):
            # A neighbour may have used the memory up, so the whole group is charged.
            raise runaway.cause
        alone = quarantined and group_size(self.head.attempt, self.execution.max_attempts) == 1
        if isinstance(runaway, Stall) and not alone:
            self._tell(Close(), now)
            self._isolate()
        else:
            self._tell(GiveUp(runaway), now)

    def _isolate(self) -> None:
        self._isolating = self._stopping = True
        self.env.metrics.isolated.inc()
        log.warning("run.isolated", workspace=self.head.workspace, run=self.head.run_id, workflow=self.head.workflow)

    # The journal

    def _gather(self) -> None:
        """Take the decided steps together with the entries that must be stored before they start."""
        self._steps.ready += self._next_steps
        self._next_steps.clear()
        if self.env.quarantined and not self._stopping and (call := self._steps.announce_next()) is not None:
            self._tell(StepStarting(call), self.env.now())
        self._unwritten += self._next_entries
        self._next_entries.clear()

    def next_page(self) -> Draft | None:
        """Draft the page to commit. It holds whatever has been decided since the run queued for the commit.

        None if large values must be stored first. The run then queues again.
        """
        if self._next_entries:
            self._gather()
        if has_large_value(self._unwritten):
            self._committer.store_apart(self, self._unwritten)
            return None
        page = draft(self.head.key, self.seq, self.head.epoch, self._unwritten)
        if self._queued_since is not None:
            if self.since - self._queued_since >= _NOTED_QUEUE_MS:
                page.document["queued"] = [self._queued_since, self.since]
            self._queued_since = None
        return page

    def stored_apart(self, entries: list[Entry]) -> None:
        self._unwritten = entries
        self._committer.append(self)

    def appended(self, page: Draft) -> None:
        if self.gone:
            return
        self._writing = False
        entries = self._unwritten
        self._unwritten = entries[page.size :]
        self._idle_since = 0
        if self._handed is not None:
            self._handed.confirm(entries[: page.size])
        if self.output is not None:
            self.output.recorded(entries[: page.size])
        if page.size != 1 or type(entries[0]) is not Done:
            self._stored(self.seq, entries[: page.size])
        self.seq += 1
        grew = self._size.written(page.bytes, "saved" in page.document)
        if not self._unwritten:
            if grew or self._saves or self._outcomes >= _SLICE // 10:
                self._stopping = self._stopping or self._should_yield()
            if self._steps.ready:
                self._start_steps()
            if self._only_awaits_steps():
                return
        self.advance()

    def _only_awaits_steps(self) -> bool:
        """The common case, between two steps: there is nothing more to look at until one ends."""
        steps, decision = self._steps, self._decision
        undone = self._stopping or steps.ready or self._next_entries or self._next_steps
        if undone or not steps.attempts or (self._effects is not None and self._effects.waiting):
            return False
        return decision.wake_at is None and decision.mail is None and decision.ended is None

    def append_refused(self, reason: str) -> None:
        """Park the run. Its unwritten entries are forgotten, and with them whatever depended on them."""
        self._writing = False
        self._unwritten.clear()
        self.park(f"a change to MongoDB, which refused its journal: {reason}")

    def park(self, reason: str) -> None:
        self._next_entries.clear()
        self._next_steps.clear()
        self._steps.ready.clear()
        if self._handed is not None:
            self._handed.give_back()
        self._tell(Park(reason), self.env.now())
        self.advance()

    def _stored(self, seq: int, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if type(entry) is Ended:
                self._last_seq = seq
            elif type(entry) is Saved:
                self._saved_seq = max(self._saved_seq, seq)
                self._saves += 1
            elif isinstance(entry, (Effect, Phase)) and seq >= self.head.outbox:
                self._open_effects().add(entry)
            elif type(entry) is Forked and self._effects is not None:
                self._effects.waiting.clear()

    def _open_effects(self) -> RunEffects:
        self._effects = self._effects or RunEffects(self.head.outbox)
        return self._effects

    def _should_yield(self) -> bool:
        done = self._outcomes + self._saves
        used_slice = done >= _SLICE or (done >= _SLICE // 10 and self.env.now() - self.since > _SLICE_MS)
        return self._saves >= _SAVES_PER_CLAIM or (used_slice and self.lane.crowded) or self._size.must_let_go

    # Steps

    def _start_steps(self) -> None:
        steps, blocking = self._steps, self.env.blockers.steps
        if steps.ready:
            self.reservation.idle = False
            if blocking and not self._stopping and steps.has_ready(self.head.workspace, blocking):
                self._isolate()
            allowed = self.may_start_steps()
            if not allowed:
                self._committer.hold_back(self)
            allowed = allowed and not self._stopping
            steps.start(self, allowed and (not self.reservation.staying or self._take_slot()))
        if self.reservation.guessed:
            self.reservation.begun()

    def _take_slot(self) -> bool:
        lane, workspace = self.lane, self.head.workspace
        return lane.take_slot(self.reservation, workspace, self._steps.weight(lane.weights, workspace), self.advance)

    def may_start_steps(self) -> bool:
        head, memory = self.head, self._memory
        return self.env.lease.allows(head.owner) and not (memory.unwritten and memory.holds_back(head.workspace))

    def step_permitted(self, call: StepCall) -> None:
        self._steps.ready.append(call)
        self._idle_since = 0
        self.advance()

    def step_refused(self, call: StepCall, why: Failure) -> None:
        self._tell(StepEnded(call, StepError(why, fatal=True), 0), self.env.now())
        self.advance()

    def _remove_unwanted_tickets(self) -> None:
        """A cancel that is read with the replay ends steps before they are handed out, so nothing else would."""
        if (
            had_tickets(self.head)
            and self._decision.needs is None
            and not any(call.step.limit for call in self._next_steps)
        ):
            self.env.limiter.remove_tickets(self.head)

    def attempt_timed_out(self, attempt: StepAttempt, error: StepError) -> None:
        if not self.gone:
            self._outcomes += 1
            self._tell(StepEnded(attempt.call, error, attempt.started, lingers=True), self.env.now())
            self.advance()

    def attempt_gone(self, attempt: StepAttempt, outcome: bytes | StepError | None) -> None:
        self._steps.gone(attempt.call)
        if self.gone:
            return
        if outcome is None:
            self._tell(StepGone(attempt.call, bool(attempt.started), attempt.suspended), self.env.now())
        else:
            self._outcomes += 1
            if isinstance(outcome, bytes) and len(outcome) > SMALL_BYTES:
                self._size.add_result(len(outcome))
            self._tell(StepEnded(attempt.call, outcome, attempt.started), self.env.now())
        self.advance()

    def ongoing(self, started_before: int) -> Ongoing | None:
        """What its head should say while it is owned: nothing, unless a step is slow or its head says that one is."""
        steps, epoch = self._steps.slow(started_before), self.head.epoch
        if not (steps or self.said_ongoing):
            return None
        return replace(self.execution.ongoing(epoch, steps) or Ongoing(epoch), progress=self._steps.progress(steps))

    def open_output(self, generation: int) -> RunOutput:
        self.output = self.output or RunOutput(self, Restored(StreamLog(generation), {}))
        return self.output

    def fenced(self) -> None:
        self._committer.fence(self)

    def waiting_for(self) -> str | None:
        """Name the step that the run is stuck behind, if only code that will not return keeps it from going on."""
        attempts = self._steps.attempts
        if self.output is not None and self.output.awaits_fleet:
            return AWAITS_FLEET
        if self._steps.limits is not None and (turn := self._steps.limits.waiting_for()):
            return turn
        if not attempts or not all(attempt.cancelled for attempt in attempts.values()):
            return None
        return f"step {next(iter(attempts)).step.name} to return: it timed out or was cancelled, and is still executing"

    # Mail

    def hand(self, letter: Letter) -> asyncio.Future[bool] | None:
        """Take a letter that is in no inbox, or return None. The future says whether its outcome was stored."""
        if self.unclaiming or self.gone or self._stopping or self._decision.needs is not None:
            return None
        if full_size(letter.payload, letter.types) > SMALL_BYTES:
            return None
        first = len(self._next_entries)
        self._tell(Handed(letter), self.env.now())
        stored: asyncio.Future[bool] | None = None
        if outcome := next((entry for entry in self._next_entries[first:] if type(entry) is Done), None):
            stored = self.env.tasks.loop.create_future()
            self._handed = self._handed or HandedLetters()
            self._handed.add(outcome, stored)
        self.advance()
        return stored

    def notice_letter(self) -> bool:
        """Promise to read the inbox before letting go, though the mail count has not risen. False if it is too late."""
        if self.unclaiming or self.gone or self._stopping:
            return False
        self._inbox_changed = True
        self.notice_mail(0)
        return True

    def notice_mail(self, count: int) -> None:
        self.mail_known = max(self.mail_known, count)
        if self.mail_known > self._mail_read or self._inbox_changed:
            self._read_mail(ReadInbox())

    def _read_mail(self, request: Read) -> None:
        if not (self._reading_mail or self.unclaiming or self.gone):
            self._reading_mail = True
            self._inbox_changed = self._inbox_changed and not isinstance(request, ReadInbox)
            self._committer.read_mail(self, request)

    def has_room_for_mail(self, size_bytes: int) -> bool:
        return not self.gone and self._size.reserve_mail(size_bytes)

    def mail_read(self, count: int, unread: Unread) -> None:
        self._mail_read = count
        if self._steps.limits is not None and not self.gone:
            self._steps.limits.ask_again()
        if self._after_reading(unread):
            self._tell(InboxRead(unread), self.env.now())
            self.advance()
            self.notice_mail(count)

    def aside_read(self, names: Sequence[str], unread: Unread) -> None:
        if self._after_reading(unread):
            if not unread.refused_bytes:
                self._tell(AsideRead(names, unread.letters), self.env.now())
            self.advance()
            self.notice_mail(0)

    def _after_reading(self, unread: Unread) -> bool:
        """Say whether the run still wants what was read. With no room for it, it lets go until there is."""
        self._reading_mail = False
        if self._decision.needs is not None:
            # It is read again after the replay.
            self._inbox_changed = True
            return False
        self._stopping = self._stopping or bool(unread.refused_bytes)
        if unread.encrypted and not (self.gone or self.unclaiming):
            self.park(AWAITS_KEY)
        return not (self.gone or self.unclaiming or unread.encrypted)

    # Letting go

    def _rest(self) -> None:
        """With everything journaled, see to effects and mail, and then stay or let go as the engine says."""
        request, ended, steps, now = self._decision.mail, self._decision.ended, self._steps, self.env.now()
        if self._effects is not None and self._effects.waiting:
            self._effects.carry_out(self, self._committer.outbox, steps)
        elif request is not None and not (self._is_acting or self._reading_mail):
            if not isinstance(request, RefuseUnread):
                if not self._stopping:
                    self._read_mail(request)
            elif ended is not None:
                self._tell(InboxRead(Unread()), now)
                self._open_effects().refuse_mail(self, self._committer.unattended, ended.status)
        if steps.ready and self.reservation.staying:
            self._await_slot(now)
        limits = steps.limits if steps.limits is not None and (steps.limits.waits or steps.limits.permits) else None
        if limits is not None and self._stopping:
            steps.ready += limits.withdraw_awake()
        activity = Activity(
            steps_executing=bool(steps.attempts) or self._cut_short,
            steps_ready=bool(steps.ready) or (limits is not None and limits.has_awake),
            in_io=self._reading_mail or self._inbox_changed or self._is_acting or self._has_output_to_write,
            stopping=self._stopping,
            forced=self._forced,
            signal_is_likely=self._decision.awaits_signal and self._signal_is_likely(now),
        )
        if ended is None and not (steps.attempts or steps.ready or activity.in_io or limits):
            self._consider_staying(activity, now)
        choice = rest(self._decision, activity, now)
        if isinstance(choice, LetGo):
            self._unclaim(choice.unfinished, now)
            return
        if choice.idle or (limits is not None and limits.are_all_queued and not (steps.attempts or steps.ready)):
            self.lane.give_up_slot(self.reservation, self.head.workspace)
        awaits_slot = steps.ready and self.reservation.staying and not self._stopping
        if (until := self._idle_since + STAY_MS if awaits_slot else choice.until) is not None:
            self._set_timer(until, now)

    @property
    def _is_acting(self) -> bool:
        return self._effects is not None and self._effects.busy

    @property
    def _has_output_to_write(self) -> bool:
        return self.output is not None and self.output.busy

    def _consider_staying(self, activity: Activity, now: int) -> None:
        """A run that has lost an owner lets go, since that is when its attempts are forgiven."""
        head, committer = self.head, self._committer
        if not self.env.stays or head.attempt > 1 or self.size > STAY_BYTES or self._decision.awaits_signal:
            return
        if (waits := self.execution.waits()) is None or (self.lane.name != ROUTER and committer.is_slow(head)):
            return
        lock_is_here = self._effects is not None and self._effects.lock_is_here
        if hears_of_all(
            waits, lambda child: committer.has(scoped(head.workspace, child)), lock_is_here, self.is_asked_here
        ):
            self._idle_since = self._idle_since or now
            activity.outcome_is_near = bool(waits.children or waits.locks) or waits.message
            # Only a run that needs no slot stays for longer.
            moved_at = committer.outbox.moved_at(head, waits) if self.reservation.staying else 0
            activity.stay_until = end_of_stay(self._idle_since, moved_at)

    def _await_slot(self, now: int) -> None:
        """A run that has stayed, and gets no slot for its steps in as long again, takes its turn in Kafka."""
        self._idle_since = self._idle_since or now
        self._stopping = self._stopping or now >= self._idle_since + STAY_MS

    def _signal_is_likely(self, now: int) -> bool:
        capacity, is_new = self.lane.capacity, self.head.epoch == 1 and now - self.since <= _SIGNAL_WAIT_MS
        has_room = self.env.stays and capacity.runs <= capacity.slots // 2
        return is_new and has_room and self._committer.mail_delivery.busy

    def _set_timer(self, at: int, now: int) -> None:
        if self._timer is None or at != self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = at
            self._timer = self.env.tasks.later(max(0, at - now) / 1000, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self.advance()

    def _unclaim(self, unfinished: bool, now: int) -> None:
        head, committer = self.head, self._committer
        self.unclaiming = True
        saved = self._saved_seq > head.base and not (self._is_acting or self._has_output_to_write)
        slow = self._decision.ended is None and committer.is_slow(head)
        handover = Handover(unfinished, self._mail_read, committer.parker, saved, slow, self._isolating, self._last_seq)
        unclaim = self.execution.unclaim(handover, now)
        if self._steps.limits is not None and unclaim.status is Status.WAITING and unclaim.parked is None:
            unclaim = self._steps.limits.noted_in(unclaim, has_progressed=bool(self._outcomes))
        if unclaim.status not in FINISHED:
            # The next owner must fence off a page of the log that is still in flight.
            left = None if self.output is not None and self.output.in_flight else head.epoch + 1
            unclaim = unclaim._replace(left=left, size=self._size.hint)
        outbox = head.outbox if self._effects is None else self._effects.done_seq
        if saved or outbox != head.outbox:
            unclaim = unclaim._replace(base=self._saved_seq if saved else None, outbox=outbox)
        # A write of `said_tags` may or may not come before this one.
        if (tags := self.execution.tags) != head.tags or tags != self.said_tags:
            unclaim = unclaim._replace(tags=tags or None)
        committer.unclaim(self, unclaim)

    def unclaim_missed(self, mail: int) -> None:
        """Go on, because mail came before the unclaim was stored."""
        self.unclaiming = False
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
        self._forced = True
        self._stopping = True
        self._steps.withdraw_queued()
        self._cut_short = self._cut_short or bool(self._steps.attempts)
        executing = self._steps.executing()
        self._steps.cancel_all()
        for call in executing:
            self._tell(StepGone(call, started=True, suspended=True), self.env.now())
        self.advance()

    def forget(self) -> None:
        self.gone = True
        if self._timer is not None:
            self._timer.cancel()
        if self._steps.limits is not None:
            self._steps.limits.withdraw_all()
        if self._steps.attempts:
            self._steps.cancel_all()
        if self._handed is not None:
            self._handed.give_back()
        if self.output is not None:
            self.output.discard()
        self._size.forget_results()
        self.lane.free(self.reservation)
