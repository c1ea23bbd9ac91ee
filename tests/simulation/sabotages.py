"""Ways to break the product, each of which some checker must notice."""

import dataclasses
from contextvars import Context
from itertools import count

from msgspec.structs import replace

from headrace.engine.replay import calls, execution, letting_go
from headrace.engine.replay.clean_ups import CleanUps
from headrace.engine.replay.context import RunContext
from headrace.engine.replay.execution import Execution
from headrace.engine.replay.interpreter import Interpreter
from headrace.engine.replay.signals import Signals
from headrace.engine.replay.summary import JournalSummary
from headrace.engine.rules import matching, schedules
from headrace.engine.rules.capacity import Reservation, Shares
from headrace.engine.rules.memory import MemoryReservation
from headrace.engine.rules.stream_log import StreamLog
from headrace.fleet.effects import lock_queues, locks
from headrace.fleet.effects.lock_shortcuts import KnownLocks
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.intake.reader import Intake
from headrace.fleet.runs import attempts
from headrace.fleet.runs.active_run import ActiveRun
from headrace.fleet.runs.attempts import StepAttempt
from headrace.fleet.runs.direct import DirectRuns
from headrace.fleet.runs.output.step_output import StepOutput
from headrace.fleet.runs.owned import OwnedRuns
from headrace.fleet.runs.steps import RunSteps
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.triggers import topic_lanes
from headrace.fleet.triggers.row_lanes import RowLanes
from headrace.model.call_keys import CallKey
from headrace.model.controls import Control
from headrace.model.durations import DAY_MS
from headrace.model.journal import Failed, Forked
from headrace.model.meters import Meter
from headrace.store import expiry, inbox, transitions
from headrace.store.database import Update
from headrace.store.heads import Heads
from headrace.store.journal import Journal
from headrace.store.locks import Locks
from headrace.store.meters import Meters
from headrace.store.streams import StreamLogs


def _before(monkeypatch, owner, name, first):
    """Call `first` with the same arguments, ahead of that method."""
    method = getattr(owner, name)

    def both(*arguments):
        first(*arguments)
        return method(*arguments)

    monkeypatch.setattr(owner, name, both)


async def _nothing(*_):
    pass


def without_the_fence(monkeypatch):
    append = Journal.append

    async def never_fenced(self, drafts):
        return (await append(self, drafts))._replace(fenced=set())

    monkeypatch.setattr(Journal, "append", never_fenced)
    monkeypatch.setattr(Lease, "allows", lambda self, owner: bool(owner))


def without_the_mail_count(monkeypatch):
    unclaim = Heads.unclaim

    async def blind(self, unclaims):
        return await unclaim(self, [(key, each._replace(mail=None)) for key, each in unclaims])

    monkeypatch.setattr(Heads, "unclaim", blind)


def without_the_outbox(monkeypatch):
    """Effects are carried out by the owner that made them, and by no later one."""
    begin = ActiveRun.begin

    def forgetful(self, pages, unread, warm_size):
        self.head.outbox = self.seq
        begin(self, pages, unread, warm_size)

    monkeypatch.setattr(ActiveRun, "begin", forgetful)


def with_offsets_committed_first(monkeypatch):
    decode = Intake._decode

    async def hasty(self, records):
        self.source.done(records)
        return await decode(self, records)

    monkeypatch.setattr(Intake, "_decode", hasty)


def with_a_lenient_cap(monkeypatch):
    make = Execution.__init__
    monkeypatch.setattr(
        Execution, "__init__", lambda self, app, cap, *more, **named: make(self, app, cap + 1, *more, **named)
    )


def without_shares(monkeypatch):
    make = Shares.__init__
    monkeypatch.setattr(Shares, "__init__", lambda self, share, is_tenant: make(self, share, lambda workspace: False))


def with_waiting_in_memory(monkeypatch):
    monkeypatch.setattr(letting_go, "_SHORT_WAIT_MS", 10**12)


def with_mail_that_makes_nothing_due(monkeypatch):
    async def ring(self, keys, urgent):
        waiting = {"_id": {"$in": list(keys)}, "status": "WAITING"}
        await self._database.update("runs", [Update(waiting, {"$set": {"status": "ENQUEUED"}})])

    monkeypatch.setattr(inbox.Inbox, "ring", ring)


def with_timers_forgotten(monkeypatch):
    monkeypatch.setattr(Execution, "_wake_at", lambda self, code: None)


def with_bystanders_charged(monkeypatch):
    """No run is charged more often than workers have died."""
    recover = Heads.recover

    async def charge_all(self, owner, *when):
        await self._database.update("runs", [Update({"owner": {"$ne": owner}, "attempt": 1}, {"$inc": {"attempt": 1}})])
        return await recover(self, owner, *when)

    monkeypatch.setattr(Heads, "recover", charge_all)


def with_clean_ups_started_at_once(monkeypatch):
    monkeypatch.setattr(CleanUps, "_blocker", lambda self, after, open_calls: None)


def with_children_left_running(monkeypatch):
    monkeypatch.setattr(JournalSummary, "cancel_child", lambda self, call, force=False: None)


def with_compensation_oldest_first(monkeypatch):
    compensate = RunContext.compensate

    def at_the_bottom(self, *arguments):
        compensate(self, *arguments)
        self._compensations.insert(0, self._compensations.pop())

    monkeypatch.setattr(RunContext, "compensate", at_the_bottom)


def with_locks_freed_over_blocked_threads(monkeypatch):
    monkeypatch.setattr(RunSteps, "cancelled_ones_gone", _nothing)


def with_retries_beside_blocked_threads(monkeypatch):
    _before(
        monkeypatch, ActiveRun, "attempt_timed_out", lambda self, attempt, error: self._steps.attempts.pop(attempt.call)
    )


def without_deadlines(monkeypatch):
    monkeypatch.setattr(execution, "deadline_of", lambda head, definition: None)


def with_early_deadlines(monkeypatch):
    monkeypatch.setattr(execution, "deadline_of", lambda head, definition: head.deadline and head.deadline - 500)


def with_losers_keeping_their_signals(monkeypatch):
    monkeypatch.setattr(Signals, "may_return", lambda self: False)


def with_read_signals_refused_too(monkeypatch):
    _before(monkeypatch, Signals, "receive", lambda self, letter: self.put_first((0, replace(letter, name="spare"))))


def with_the_newest_set_aside_first(monkeypatch):
    aside = inbox.Inbox.aside

    async def backwards(*arguments):
        unread = await aside(*arguments)
        return unread._replace(letters=unread.letters[::-1])

    monkeypatch.setattr(inbox.Inbox, "aside", backwards)


def with_memory_never_given_back(monkeypatch):
    resize = MemoryReservation.resize
    monkeypatch.setattr(MemoryReservation, "resize", lambda self, size_bytes: resize(self, size_bytes or 5000))


def with_weight_never_shed(monkeypatch):
    monkeypatch.setattr(StepAttempt, "_shed_weight", lambda self: None)


def with_rows_passed_over(monkeypatch):
    monkeypatch.setattr(RowLanes, "_handle", _nothing)


def with_records_passed_over(monkeypatch):
    monkeypatch.setattr(topic_lanes.TopicLane, "_listens_to", lambda self, listener, record: False)


def with_a_new_id_for_each_delivery(monkeypatch):
    numbers = count()
    for module in (matching, topic_lanes):
        monkeypatch.setattr(module, "triggered_run_id", lambda *_: f"run-{next(numbers)}")


def without_catching_up(monkeypatch):
    latest = schedules.latest_ticks
    monkeypatch.setattr(schedules, "latest_ticks", lambda plan, first, now, most: latest(plan, first, now, 1))


def with_ticks_ahead_of_time(monkeypatch):
    decide = schedules.decide
    monkeypatch.setattr(schedules, "decide", lambda state, status, now: decide(state, status, now + 1000))


def with_journals_left_behind(monkeypatch):
    monkeypatch.setattr(expiry, "PER_RUN", [name for name in expiry.PER_RUN if name != "journal"])


def with_a_short_retention(monkeypatch):
    remove = expiry.Expiry.remove_runs

    def too_soon(self, runs, **options):
        return remove(self, runs._replace(ended_before=runs.ended_before + 2 * DAY_MS), **options)

    monkeypatch.setattr(expiry.Expiry, "remove_runs", too_soon)


def with_exceptions_trusted(monkeypatch):
    monkeypatch.setattr(attempts, "raised_at", lambda error: error.args[0])


def with_one_context_for_all_runs(monkeypatch):
    shared = Context()
    monkeypatch.setattr(calls, "Context", lambda: shared)


def with_replays_that_do_not_fit(monkeypatch):
    replay = Interpreter.replay

    def misread(self, history):
        first = next((each for each in history if isinstance(each, Failed)), None)
        replay(self, [replace(each, call=CallKey("other#1")) if each is first else each for each in history])

    monkeypatch.setattr(Interpreter, "replay", misread)


def with_a_claim_that_is_not_in_the_table(monkeypatch):
    """It leaves `was_due` behind, which harms no run."""
    unsets = tuple(name for name in transitions.CLAIM.unsets if name != "was_due")
    monkeypatch.setattr(transitions, "CLAIM", dataclasses.replace(transitions.CLAIM, unsets=unsets))


def with_handed_results_trusted(monkeypatch):
    """A child finishes as soon as its parent has the result in memory."""
    hand = ActiveRun.hand

    def hasty(self, letter):
        if (stored := hand(self, letter)) is not None:
            stored.set_result(True)
        return stored

    monkeypatch.setattr(ActiveRun, "hand", hasty)


def with_stored_children_begun_again(monkeypatch):
    insert = Heads.insert

    async def all_new(self, heads):
        return (await insert(self, heads))._replace(repeated=())

    monkeypatch.setattr(Heads, "insert", all_new)


def with_lost_claims_taken_for_rings(monkeypatch):
    claim = DirectRuns.claim

    async def all_won(self, heads, **kinds):
        await claim(self, heads, **kinds)
        return [head.key for head in heads]

    monkeypatch.setattr(DirectRuns, "claim", all_won)


def with_stays_never_counted_off(monkeypatch):
    take = Reservation.take_slot

    def forgetful(self, weight):
        take(self, weight)
        self._capacity.staying += 1

    monkeypatch.setattr(Reservation, "take_slot", forgetful)


def without_refunds(monkeypatch):
    monkeypatch.setattr(Heads, "refund", _nothing)


def with_free_locks_left_unseen(monkeypatch):
    monkeypatch.setattr(locks, "must_be_told", lambda *_: False)


def with_free_holders_overlooked(monkeypatch):
    monkeypatch.setattr(lock_queues, "implied_tickets", lambda *_: [])


def with_every_lock_taken_for_free(monkeypatch):
    replace_all = Locks.replace_all

    async def never_lost(self, changes):
        changes = list(changes)
        return await replace_all(self, changes) - {new.key for _, new in changes if new.version == _first_ticket(new)}

    monkeypatch.setattr(Locks, "replace_all", never_lost)


def _first_ticket(state):
    return state.holders[0].ticket if state.holders else None


def with_waiters_passing_locks_on(monkeypatch):
    """Whoever leaves is taken for the holder."""
    pass_on = KnownLocks.pass_on

    def for_the_holder(self, key, ticket, *more):
        state = self.held_here(key)
        return state and pass_on(self, key, state.holders[0].ticket, *more)

    monkeypatch.setattr(KnownLocks, "pass_on", for_the_holder)


def with_letters_noticed_and_not_read(monkeypatch):
    monkeypatch.setattr(ActiveRun, "notice_letter", lambda self: True)


def with_former_owners_told_of_letters(monkeypatch):
    async def trusting(self, keys):
        return {key for key in keys if self._local.notice_letter(key) is not None}

    monkeypatch.setattr(MailDelivery, "_tell_owned", trusting)


def with_leased_tokens_uncounted(monkeypatch):
    end_lease = Meter.end_lease
    monkeypatch.setattr(Meter, "end_lease", lambda self, at, lease, spent, now: end_lease(self, at, lease, 0, now))


def with_leases_never_recalled(monkeypatch):
    monkeypatch.setattr(Meters, "return_leases", lambda *_, **__: _nothing())


def with_early_reads_trusted(monkeypatch):
    """The inbox that was read beside a head's insert is not read again."""
    begin = OwnedRuns.begin
    monkeypatch.setattr(OwnedRuns, "begin", lambda *given, read_again=False, **more: begin(*given, **more))


def with_failures_unreported(monkeypatch):
    monkeypatch.setattr(execution, "report_failure", lambda catalog, summary: None)


def with_copied_effects_carried_out(monkeypatch):
    stored = ActiveRun._stored

    def overlooking(self, seq, entries):
        stored(self, seq, [each for each in entries if not isinstance(each, Forked)])

    monkeypatch.setattr(ActiveRun, "_stored", overlooking)


def without_tombstones(monkeypatch):
    remove = expiry.Expiry.remove_marked
    monkeypatch.setattr(expiry.Expiry, "remove_marked", lambda self, keys, **_: remove(self, keys, tombstones=False))


def with_erasures_forgotten_on_reopening(monkeypatch):
    monkeypatch.setattr(Control, "erased_until", 0)


def without_resets(monkeypatch):
    monkeypatch.setattr(StreamLog, "add_restart", lambda self, identity: None)


def with_results_ahead_of_their_chunks(monkeypatch):
    finish = StepOutput.finish
    monkeypatch.setattr(StepOutput, "finish", lambda self, succeeded, then: finish(self, succeeded, bool) or True)


def with_checkpoints_not_waited_for(monkeypatch):
    monkeypatch.setattr(StepOutput, "wait", _nothing)


def with_closes_that_count_at_once(monkeypatch):
    monkeypatch.setattr(StreamLog, "add_close", lambda self, identity, stream: self._page.closes.append(stream))


def with_stale_owners_chunks_kept(monkeypatch):
    """A page whose place is taken goes to the end of the log."""
    append = StreamLogs.append

    async def insistent(self, pages):
        outcome = await append(self, pages)
        for key, page in (pages[index] for index in sorted(outcome.fenced)):
            await append(self, [(key, replace(page, seq=(await self.last(key)).seq + 1))])
        return outcome

    monkeypatch.setattr(StreamLogs, "append", insistent)


def with_crashes_uncounted(monkeypatch):
    monkeypatch.setattr(execution, "count_crashes", lambda *_: [])
