"""What the journal says, kept up to date with no workflow code: enough to end any run properly."""

from msgspec import Raw

from headrace.model.errors import Code
from headrace.model.journal import (
    Adopted,
    Answer,
    AttemptFailed,
    Bury,
    Capped,
    Done,
    Ended,
    Entry,
    Fact,
    Failed,
    Interrupted,
    JoinLock,
    LeaveLock,
    Outcome,
    Phase,
    Received,
    Retried,
    RetryChild,
    Saved,
    Send,
    StartChild,
    Started,
)
from headrace.model.letters import Letter, Reply
from headrace.model.runs import Failure, Head, Status

_PARENT_ENDED = Failure(Code.CANCELLED.value, "Its parent no longer waits for it")


class Books:
    """One generation: from the run's start, or its last save, to its next save or its end."""

    def __init__(self, head: Head, pending: list[Entry]) -> None:
        self.head = head
        # Entries that are not yet in the journal; shared by all generations.
        self.pending = pending
        self.saved: Saved | None = None
        self.generation = 0
        self.version = head.version
        self.retries = 0
        self.outcomes = 0
        self.facts: dict[str, int] = {}
        self.attempts: dict[str, AttemptFailed] = {}
        # The effects that are already recorded, by call or ticket, so that a replay does not repeat them.
        self.recorded: set[str] = set()
        self.children: dict[str, StartChild] = {}
        self.tickets: dict[str, str] = {}
        # The update being handled, until it is answered.
        self.asking: Letter | None = None
        self.in_flight: str | None = None
        self.capped: int | None = None
        self.interrupted: Failure | None = None
        self.phase: str | None = None
        self.ended: Ended | None = None

    def add(self, entry: Entry) -> None:
        self.pending.append(entry)
        self.observe(entry)

    def add_step(self, entry: Done) -> None:
        """`add`, for the commonest entry."""
        self.pending.append(entry)
        self.outcomes += 1
        if self.in_flight == entry.call:
            self.in_flight = None

    def add_once(self, name: str, entry: Entry) -> None:
        if name not in self.recorded:
            self.add(entry)

    def observe(self, entry: Entry) -> None:
        if isinstance(entry, (Done, Failed)):
            self.outcomes += 1
            self.children.pop(entry.call, None)
            if self.in_flight == entry.call:
                self.in_flight = None
        elif isinstance(entry, Ended):
            self.ended = entry
        elif isinstance(entry, Outcome):
            self._observe_outcome(entry)
        else:
            self._observe_note(entry)

    def _observe_outcome(self, entry: Outcome) -> None:
        self.outcomes += 1
        match entry:
            case Received(letter=letter) if letter.kind == "update":
                self.asking = letter
            case Interrupted():
                self.interrupted = entry.failure
            case Retried():
                self.retries = entry.count

    def _observe_note(self, entry: Entry) -> None:
        match entry:
            case Fact():
                self.facts[entry.call] = entry.value
            case StartChild():
                self.recorded.add(entry.call)
                if entry.awaited:
                    self.children[entry.call] = entry
            case Send() | RetryChild():
                self.recorded.add(entry.call)
                self.children.pop(entry.call.removeprefix("cancel:"), None)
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
                self.generation, self.version, self.retries = entry.generation, entry.version, entry.retries

    def leave(self, ticket: str) -> None:
        if ticket in self.tickets:
            self.add(LeaveLock(ticket, self.tickets[ticket]))

    def cancel_child(self, call: str, force: bool = False) -> None:
        if (child := self.children.get(call)) is not None:
            letter = Letter("cancel", f"parent:{self.head.order}:{force}", failure=_PARENT_ENDED, force=force)
            self.add(Send(f"cancel:{call}", child.run_id, letter))

    def answer(self, letter: Letter, reply: Reply) -> None:
        """An update's caller gets the reply. A signal has no caller, so its failure is a dead letter."""
        if letter.kind == "update":
            self.add(Answer(letter.dedupe_id, reply))
        elif reply.failure is not None:
            self.add(Bury(reply.failure, letter))

    def settle(self, *, keep_children: bool = False, force: bool = False) -> None:
        """Give up the generation's locks and children."""
        for ticket in list(self.tickets):
            self.leave(ticket)
        if not keep_children:
            for call in list(self.children):
                self.cancel_child(call, force)

    def end(self, ended: Ended, *, force: bool = False) -> None:
        """Every ending comes here. A run that may be retried leaves its children running for that retry."""
        head = self.head
        retryable = ended.status is Status.FAILED and ended.no_retry is None
        if self.tickets or self.children:
            self.settle(keep_children=retryable, force=force)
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
            )
            self.add(Send("parent", head.parent, letter))
        self.add(ended)
