"""What a run's journal records. Entries are stored as JSON arrays, so fields are only ever added at the end."""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from headrace.model.call_keys import CallKey
from headrace.model.forms import Form
from headrace.model.letters import Letter, Reply
from headrace.model.payloads import NULL
from headrace.model.runs import Failure, Head, Status, child_mark, order_at

OnConflict = Literal["reject", "queue", "latest", "replace"]
# No lock has an empty key.
COMPENSATED = ""


class Entry(Struct, array_like=True, gc=False):
    pass


class Outcome(Entry):
    """Something that reached the workflow. Replay repeats these, in order."""


class Notes(Struct, frozen=True, omit_defaults=True):
    """What few outcomes have."""

    # As in `Typed`, here and in the entries that hold a value.
    types: str = ""
    # What to show in place of the step's name.
    label: str = ""
    # The step's module and function, if the app has another of its name.
    origin: str = ""
    # On a compensation: the generation's `last_ended` when the workflow registered it.
    registered_after: str | None = None


class Done(Outcome, tag="done"):
    call: CallKey
    at: int
    result: Raw = Raw(NULL)
    started: int = 0
    attempt: int = 1
    notes: Notes | None = None


class Failed(Outcome, tag="failed"):
    call: CallKey
    at: int
    failure: Failure
    started: int = 0
    attempt: int = 1
    child_retries: int | None = None
    notes: Notes | None = None


class Received(Outcome, tag="received"):
    letter: Letter
    at: int


class Interrupted(Outcome, tag="interrupted"):
    """A cancel, a lapsed deadline or a lost lock."""

    failure: Failure
    at: int


class Retried(Outcome, tag="retried"):
    """An operator's retry. It voids the ending before it, and the failure of `call`."""

    count: int
    at: int
    call: CallKey | None = None


class Forked(Outcome, tag="forked"):
    """The entries before it are copies from another run. Their effects have been carried out, and not for this run."""

    origin: str
    at: int
    # The `identity` of the run that recorded them, which its random numbers came from.
    identity: str


class AttemptFailed(Entry, tag="attempt"):
    call: CallKey
    at: int
    failure: Failure
    started: int
    attempt: int
    next_at: int
    notes: Notes | None = None


class Started(Entry, tag="started"):
    """A step has begun. It is written only in quarantine, to tell which step was in flight at a crash."""

    call: CallKey
    at: int


class Fact(Entry, tag="fact"):
    """A time that the workflow read, a timer's deadline, or that it took a patch; or the state that it set."""

    call: CallKey
    value: int
    at: int
    # It is no entry of its own, because the first release's clients could not then read the result on its page.
    state: Raw = Raw(NULL)


class Adopted(Entry, tag="version"):
    version: int


class Capped(Entry, tag="capped"):
    attempt: int


class Phase(Entry, tag="phase"):
    call: CallKey
    phase: str
    at: int


class OpenHook(Entry, tag="hook"):
    """The store makes the hook findable before it writes the page, so no caller can have the token too early."""

    call: CallKey
    at: int
    token: str
    # The setting, as it was then.
    public_url: str | None = None
    # As in `StoredHook`.
    schema: str = ""
    of_entity: bool = False
    # It is a fork's copy, and the hook is its origin's.
    reused: bool = False
    form: Form | None = None


class HookAddress(Entry, tag="hook-address"):
    """The `public_url` when the code first asked for the address of a hook that was opened without one."""

    call: CallKey
    public_url: str | None


class Saved(Entry, tag="saved"):
    """An entity's state or a continuation's input. Replay starts here; what came before may be deleted."""

    generation: int
    version: int
    retries: int
    data: Raw
    at: int
    entity: bool
    signals: tuple[Letter, ...] = ()
    types: str = ""
    # The run's tags. Its head may not have them yet, and no replay will set them again.
    tags: tuple[str, ...] = ()


class Ended(Entry, tag="ended"):
    status: Status
    at: int
    result: Raw = Raw(NULL)
    failure: Failure | None = None
    # The call whose failure ended the run.
    culprit: CallKey | None = None
    # Why an operator cannot retry it.
    no_retry: str | None = None
    types: str = ""
    # As in `Saved`.
    tags: tuple[str, ...] = ()
    # The ids of the signals that it keeps for a retry, and has not read.
    unread: tuple[str, ...] = ()

    @property
    def retryable(self) -> bool:
        return self.status is Status.FAILED and self.no_retry is None


class Effect(Entry):
    """What the run causes elsewhere: its outbox. Each can be carried out twice without harm."""


class StartChild(Effect, tag="child"):
    call: CallKey
    at: int
    run_id: str
    workflow: str
    input: Raw
    awaited: bool
    # The locks that it works under, and COMPENSATED if a compensation depends on its end.
    ancestor_locks: tuple[str, ...] = ()
    types: str = ""

    def order(self, parent: Head) -> str:
        """The child's `order`, which tells it from any other run of its id. It is derived, so any owner knows it."""
        return f"{order_at(self.at)}{self.call.number:08x}{child_mark(parent, self.run_id)}"


class RetryChild(Effect, tag="retry-child"):
    # An id for this retry of that call. The child's answer carries it.
    call: str
    run_id: str
    retries: int


class Send(Effect, tag="send"):
    call: CallKey
    run_id: str
    letter: Letter
    not_before: int | None = None


class JoinLock(Effect, tag="join"):
    ticket: str
    lock: str
    # None for a workflow's own lock: the run then keeps its place of arrival.
    at: int | None
    on_conflict: OnConflict
    limit: int
    max_hold_ms: int | None


class LeaveLock(Effect, tag="leave"):
    ticket: str
    lock: str


class Consume(Effect, tag="consume"):
    dedupe_id: str


class Answer(Effect, tag="answer"):
    dedupe_id: str
    reply: Reply


class CloseHook(Effect, tag="close-hook"):
    call: CallKey
    at: int
    digest: str


class ListForm(Effect, tag="list-form"):
    """A hook is stored before its page. If that page is lost, no list may show the form."""

    call: CallKey
    digest: str


class WriteDeadLetter(Effect, tag="bury"):
    """A dead letter: of a signal, or else of the run itself."""

    failure: Failure
    letter: Letter | None = None


AnyEntry = (
    Done
    | Failed
    | Received
    | Interrupted
    | Retried
    | Forked
    | AttemptFailed
    | Started
    | Fact
    | Adopted
    | Capped
    | Phase
    | Saved
    | Ended
    | StartChild
    | RetryChild
    | Send
    | JoinLock
    | LeaveLock
    | Consume
    | Answer
    | WriteDeadLetter
    | OpenHook
    | HookAddress
    | CloseHook
    | ListForm
)


def _call_key(kind: type, text: object) -> CallKey:
    if not isinstance(text, str):
        raise TypeError("a call's key must be text")
    return CallKey(text)


encode_entries = msgspec.json.Encoder(enc_hook=str.__str__).encode
decode_entries = msgspec.json.Decoder(list[AnyEntry], dec_hook=_call_key).decode


class Crash(NamedTuple):
    """The death of a run's owner, as the next one found it."""

    noticed: int
    # The delivery that follows.
    delivery: int
    # A call that was executing, if one is known.
    call: str


class Page(NamedTuple):
    """One journal document. A page with no entries is a claim."""

    seq: int
    epoch: int
    entries: list[Entry]
    saves: bool = False
    size_bytes: int = 0
    # On an owner's first page: from when and until when the run had waited for a worker, if that was long.
    queued: tuple[int, int] | None = None
    # On a claim.
    crash: Crash | None = None
