"""What the journal says, kept up to date with no workflow code: enough to end any run properly."""

from collections.abc import Mapping
from itertools import chain
from types import MappingProxyType
from typing import Any

from msgspec import Raw

from headrace.model.call_keys import EXECUTIONS, REPORT_TO_PARENT, STATE, VALUES, CallKey
from headrace.model.errors import Code
from headrace.model.hooks import digest_of
from headrace.model.journal import (
    Adopted,
    Answer,
    AttemptFailed,
    Capped,
    CloseHook,
    Consume,
    Done,
    Ended,
    Entry,
    Fact,
    Failed,
    Forked,
    HookAddress,
    Interrupted,
    JoinLock,
    LeaveLock,
    ListForm,
    OpenHook,
    Outcome,
    Phase,
    Received,
    Retried,
    RetryChild,
    Saved,
    Send,
    StartChild,
    Started,
    WriteDeadLetter,
)
from headrace.model.letters import Letter, Reply
from headrace.model.runs import Failure, Head

_PARENT_ENDED = Failure(Code.CANCELLED.value, "Its parent no longer waits for it")
# In place of a table that most runs never write to. Making one for each run shows in the rate of runs.
EMPTY: Any = MappingProxyType({})
_LOST_LOCK = (Code.LOCK_OVERDUE, Code.SUPERSEDED)


class JournalSummary:
    """One generation: from the run's start, or its last save, to its next save or its end."""

    # Most runs journal only results and an end. So these tables are made when another entry first comes.
    facts: dict[CallKey, int] = EMPTY
    values: dict[CallKey, Fact] = EMPTY
    attempts: dict[CallKey, AttemptFailed] = EMPTY
    # By call: the starts that had no outcome, and the attempts that operators' retries have voided.
    unfinished: dict[str, int] = EMPTY
    voided: Mapping[CallKey, int] = EMPTY
    # The effects that are already recorded, by call or ticket, so that a replay does not repeat them.
    recorded: set[str] = EMPTY
    # Awaited children, by call: those that are wanted, and those that were cancelled and have yet to report.
    children: dict[CallKey, StartChild] = EMPTY
    cancelled: dict[CallKey, StartChild] = EMPTY
    _cancelled_orders: dict[str, CallKey] = EMPTY
    _forced: set[CallKey] = EMPTY
    tickets: dict[str, str] = EMPTY
    # For a fork: its children's ids.
    child_ids: dict[CallKey, str] = EMPTY
    hooks: dict[CallKey, OpenHook] = EMPTY
    hook_addresses: dict[CallKey, str | None] = EMPTY
    # For a hook that a fork has copied: which of `origins` opened it.
    hook_origins: dict[CallKey, int] = EMPTY

    def __init__(self, head: Head, pending: list[Entry]) -> None:
        self.head = head
        # Entries that no decision has yet given to the owner.
        self.pending = pending
        self.saved: Saved | None = None
        self.generation_number = 0
        self.version = head.version
        self.retries = 0
        self.outcomes = 0
        # No child of this generation starts before this time, and none of the next before `children_until`.
        self.children_from = self.children_until = 0
        # The update being handled, until it is answered.
        self.asking: Letter | None = None
        self.in_flight: CallKey | None = None
        self.capped: int | None = None
        self.interrupted: Failure | None = None
        # Why the whole run must stop. To an entity, a lost lock is the failure of one handler and no more.
        self.stopped: Failure | None = None
        self.phase: str | None = None
        self.ended: Ended | None = None
        self.state: bytes | None = None
        # They are not journaled, since a replay sets them again. The owner puts them on the head.
        self.tags = head.tags
        # For a fork: the identities of the runs that its first entries come from.
        self.origins: tuple[str, ...] = ()

    def _make_tables(self) -> None:
        self.facts, self.values, self.attempts, self.unfinished, self.recorded = {}, {}, {}, {}, set()
        self.children, self.cancelled, self._cancelled_orders, self._forced = {}, {}, {}, set()
        self.tickets, self.child_ids, self.hooks, self.hook_addresses, self.hook_origins = {}, {}, {}, {}, {}

    def add(self, entry: Entry) -> None:
        self.pending.append(entry)
        self.observe(entry)

    def add_once(self, name: str, entry: Entry) -> None:
        if name not in self.recorded:
            self.add(entry)

    def set_state(self, state: bytes, now: int) -> None:
        if state != self.state:
            self.add(Fact(STATE, 0, now, Raw(state)))

    def observe(self, entry: Entry) -> None:
        if isinstance(entry, (Done, Failed)):
            self.outcomes += 1
            if self.children:
                self.children.pop(entry.call, None)
            if self.in_flight == entry.call:
                self.in_flight = None
        elif isinstance(entry, Ended):
            self.ended, self.tags = entry, entry.tags or self.tags
        else:
            if self.facts is EMPTY:
                self._make_tables()
            if isinstance(entry, Outcome):
                self._observe_outcome(entry)
            else:
                self._observe_note(entry)

    def _observe_outcome(self, entry: Outcome) -> None:
        self.outcomes += 1
        match entry:
            case Received(letter=letter) if letter.kind == "update":
                self.asking = letter
            case Interrupted():
                self.interrupted = self.interrupted or entry.failure
                if self.stops_the_run(entry.failure):
                    self.stopped = self.stopped or entry.failure
            case Retried():
                self.retries = entry.count
            case Forked():
                self.origins += (entry.identity,)
                # The origin's children are not this run's to wait for, and its version is not this run's either.
                self.cancelled.clear()
                self.unfinished.clear()
                self.version = self.head.version

    def _observe_note(self, entry: Entry) -> None:
        match entry:
            case Fact() if entry.call == STATE:
                self.state = bytes(entry.state)
            case Fact() if entry.call.startswith(EXECUTIONS):
                self.unfinished[entry.call.removeprefix(EXECUTIONS)] = entry.value
            case Fact() if entry.call.startswith(VALUES):
                self.values[entry.call] = entry
            case Fact():
                self.facts[entry.call] = entry.value
            case StartChild():
                self.recorded.add(entry.call)
                self.children_until = max(self.children_until, entry.at + 1)
                if self.head.origin_step:
                    self.child_ids[entry.call] = entry.run_id
                if entry.awaited:
                    self.children[entry.call] = entry
            case Send(letter=Letter(kind="cancel")):
                self._observe_cancel(entry.call.cancelled, entry.letter.force)
            case Send() | RetryChild():
                self.recorded.add(entry.call)
            case Consume() if self.cancelled and entry.dedupe_id.startswith("child:"):
                self._observe_report(entry.dedupe_id.removeprefix("child:"))
            case JoinLock():
                self.recorded.add(entry.ticket)
                self.tickets[entry.ticket] = entry.lock
            case LeaveLock():
                self.tickets.pop(entry.ticket, None)
            case Answer() if self.asking and self.asking.dedupe_id == entry.dedupe_id:
                self.asking = None
            case AttemptFailed():
                self.attempts[entry.call] = entry
                self.in_flight = None
            case Started():
                self.in_flight = entry.call
            case Phase():
                self.recorded.add(entry.call)
                self.phase = entry.phase
            case Adopted():
                self.version = entry.version
            case Capped():
                self.capped = entry.attempt
            case Saved():
                self.saved = entry
                self.generation_number, self.version, self.retries = entry.generation, entry.version, entry.retries
                self.children_from = self.children_until = entry.at
            case OpenHook():
                self.hooks[entry.call], self.hook_origins[entry.call] = entry, len(self.origins)
            case HookAddress():
                self.hook_addresses[entry.call] = entry.public_url
            case CloseHook() | ListForm():
                self.recorded.add(entry.call)

    def _observe_cancel(self, call: CallKey, force: bool) -> None:
        if (child := self.children.pop(call, None)) is not None:
            self.cancelled[call] = child
            self._cancelled_orders[child.order(self.head)] = call
        if force:
            self._forced.add(call)

    def _observe_report(self, letter_id: str) -> None:
        order, _, retried_call = letter_id.partition(":")
        self.cancelled.pop(self._cancelled_orders.pop(order, CallKey(retried_call)), None)

    def reports_on(self, letter: Letter, call: CallKey) -> bool:
        """Whether a child's letter is from that call's child, and not from another run that had its id."""
        child = self.children.get(call) or self.cancelled.get(call)
        order, _, retried_call = letter.id.partition(":")
        return child is not None and (retried_call == call or order == child.order(self.head))

    def stops_the_run(self, why: Failure) -> bool:
        return not (self.saved is not None and self.saved.entity and why.code in _LOST_LOCK)

    def is_news(self, why: Failure) -> bool:
        """Whether an interruption adds anything to those before it."""
        return self.interrupted is None or (self.stopped is None and self.stops_the_run(why))

    def leave(self, ticket: str) -> None:
        if ticket in self.tickets:
            self.add(LeaveLock(ticket, self.tickets[ticket]))

    def close_hook(self, hook: OpenHook, now: int) -> None:
        if not hook.reused:
            self.add_once(hook.call, CloseHook(hook.call, now, digest_of(hook.token)))

    def cancel_child(self, call: CallKey, force: bool = False) -> None:
        child = self.children.get(call) or (self.cancelled.get(call) if force and call not in self._forced else None)
        if child is not None:
            identity = f"parent:{self.head.order}:{force}"
            letter = Letter("cancel", identity, child.order(self.head), failure=_PARENT_ENDED, force=force)
            self.add(Send(call.cancel(), child.run_id, letter))

    def answer(self, letter: Letter, reply: Reply) -> None:
        """Reply to an update's caller. A signal has no caller, so its failure is a dead letter."""
        if letter.kind == "update":
            self.add(Answer(letter.dedupe_id, reply))
        elif reply.failure is not None:
            self.add(WriteDeadLetter(reply.failure, letter))

    def wind_down(self, ended: Ended | None, force: bool) -> StartChild | None:
        """Cancel the children, unless a retry may want them. Returns one that must end before this generation does.

        That is so if it works under a lock or compensation, or if this run's parent may clean up after it.
        """
        if not (self.children or self.cancelled):
            return None
        retryable = ended is not None and ended.retryable
        for call in [] if retryable else [*self.children, *(self.cancelled if force else ())]:
            self.cancel_child(call, force)
        awaited = is_awaited(self.head, ended)
        for child in chain(self.children.values(), self.cancelled.values()):
            if awaited or (self.tickets and any(child.ancestor_locks)):
                return child
        return None

    def leave_all(self) -> None:
        for ticket in list(self.tickets):
            self.leave(ticket)

    def end(self, ended: Ended) -> None:
        """Every ending comes here, once its children have been wound down."""
        head, retryable = self.head, ended.retryable
        if self.tickets:
            self.leave_all()
        if self.asking is not None:
            self.answer(self.asking, Reply(failure=ended.failure))
        if head.awaited and head.parent is not None:
            letter = Letter(
                "child",
                f"{head.order}:{head.retries}",
                head.run_id,
                Raw(ended.result),
                ended.failure,
                retries=head.retries if retryable else None,
                types=ended.types,
            )
            self.add(Send(REPORT_TO_PARENT, head.parent, letter))
        if self.tags != head.tags:
            ended.tags = self.tags
        self.add(ended)


def is_awaited(head: Head, ended: Ended | None) -> bool:
    """Whether a lock, or a parent's clean-up, may depend on this end of the run."""
    stopped = ended is not None and ended.failure is not None and not ended.retryable
    return bool(head.ancestor_locks) or (head.awaited and stopped)
