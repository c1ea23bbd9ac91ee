"""Mail as it lies in a run's inbox."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Raw, Struct

from headrace.model.errors import Code
from headrace.model.payloads import NULL, types_of
from headrace.model.runs import Failure

Kind = Literal["signal", "update", "cancel", "child", "lock"]
# Timelines show only the start of a larger value.
SHOWN_BYTES = 2000
RUN_FINISHED = Failure(Code.RUN_FINISHED.value, "The run has ended")


class Request(Struct, frozen=True, omit_defaults=True):
    """How a callback was sent to its hook."""

    # The sender's own id for it.
    id: str
    headers: dict[str, str] = {}
    # None if it is the payload's very bytes.
    body: bytes | None = None
    # On a form's answer: when it was given, and by what: `link`, `key ID` or `client`.
    at: int = 0
    by: str | None = None


class Letter(Struct, frozen=True, omit_defaults=True):
    """One piece of mail for a run. `name` is the signal or update, the child's run id, or the lock ticket."""

    kind: Kind
    id: str
    name: str = ""
    payload: Raw = Raw(NULL)
    failure: Failure | None = None
    # A cancel that skips the clean-up.
    force: bool = False
    # On a child's failure: its retry count, if an operator may retry it.
    retries: int | None = None
    # A run's reminder to itself, which is dropped without a dead letter if the run has ended.
    reminder: bool = False
    # Those of the payload; see `Typed`.
    types: str = ""
    # On a signal that came through a hook. No message has this field, so only a token's holder can set it.
    request: Request | None = None

    @property
    def dedupe_id(self) -> str:
        return f"{self.kind}:{self.id}"

    @property
    def is_message(self) -> bool:
        """Whether it is a signal or an update. Other mail concerns the work in hand, and is read before these."""
        return self.kind in ("signal", "update")


class Unread(NamedTuple):
    """The first page of an inbox."""

    letters: Sequence[Letter] = ()
    more: bool = False
    # Whether it also has signals that were set aside.
    has_aside: bool = False
    # The size of a page that was not read, because there was no room for it.
    refused_bytes: int = 0
    # Whether it has a letter that this worker has no key for.
    encrypted: bool = False


class Delivery(NamedTuple):
    key: str
    letter: Letter
    not_before: int | None = None
    # The rest of the letter, from a message that this worker has no key for.
    encrypted: bytes = b""


class Reply(Struct, frozen=True, omit_defaults=True):
    """The answer to an update or query."""

    result: Raw = Raw(NULL)
    failure: Failure | None = None
    types: str = ""


class Glance(Struct, frozen=True, omit_defaults=True):
    """A letter as people are shown it, with no more of its payload than that takes."""

    kind: Kind
    id: str
    name: str
    # One byte more than is shown tells that there is more.
    payload: bytes
    # When and why it was turned away, if it was.
    at: int = 0
    failure: Failure | None = None


def glance_at(letter: Letter, at: int = 0, why: Failure | None = None) -> Glance:
    return Glance(letter.kind, letter.id, letter.name, bytes(memoryview(letter.payload)[: SHOWN_BYTES + 1]), at, why)


def reply_of(result: bytes) -> Reply:
    return Reply(Raw(result), types=types_of(result))
