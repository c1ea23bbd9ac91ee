"""All that passes between a run's owner and its `Execution`: events go in, and each is answered with a decision."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from headrace.engine.failures import Runaway
from headrace.engine.replay.mailbox import MailRequest
from headrace.engine.replay.recorded import StepCall
from headrace.model.flows import FlowVersion
from headrace.model.journal import Ended, Entry
from headrace.model.large_values import Reference
from headrace.model.letters import Letter, Unread
from headrace.model.runs import Failure, Head


class StepError(NamedTuple):
    failure: Failure
    fatal: bool = False
    retry_after_seconds: float | None = None


class Begin(Struct, gc=False):
    """The first event: what is stored of the run."""

    journal: Sequence[Entry] = ()
    mail: Unread | None = None
    # When each death of an owner since the journal's last entry was noticed.
    crashes: Sequence[int] = ()


class Loaded(Struct, gc=False):
    """The large value that the last decision needs, or None if it is gone."""

    data: bytes | None


class Resume(Struct, gc=False):
    """The owner that suspended the run has claimed it again, and nobody else has had it."""

    head: Head
    mail: Unread


class Tick(Struct, gc=False):
    """The time that the last decision asked for has come."""


class InboxRead(Struct, gc=False):
    """The first page of the inbox. It takes the place of the one before."""

    mail: Unread


class AsideRead(Struct, gc=False):
    """The answer to a ReadAside."""

    names: Sequence[str]
    letters: Sequence[Letter]


class Handed(Struct, gc=False):
    """A child's result or a lock's grant that is in no inbox. If the decision has no `Done`, it was not taken."""

    letter: Letter


class StepStarting(Struct, gc=False):
    """Asks for the start of this step to be journaled, so that a crash can be blamed on it."""

    call: StepCall


class StepEnded(Struct, gc=False):
    """An attempt has given its result, as JSON, or has failed."""

    call: StepCall
    outcome: bytes | StepError
    started: int
    # It timed out, and its code goes on until a StepGone.
    lingers: bool = False


class StepGone(Struct, gc=False):
    """No code is executing for this step any more. One that never started is handed out again, if it is wanted."""

    call: StepCall
    started: bool
    # A drain has stopped it. It is handed out again, with no attempt spent.
    suspended: bool = False


class Park(Struct, gc=False):
    """The owner cannot go on with the run."""

    reason: str


class GiveUp(Struct, gc=False):
    """Fail the run with no more of its code. It can be retried once the code is mended."""

    runaway: Runaway


class Close(Struct, gc=False):
    """Unwind the code, and record nothing of that."""


_Mail = InboxRead | AsideRead | Handed
Event = Begin | Loaded | Resume | Tick | _Mail | StepStarting | StepEnded | StepGone | Park | GiveUp | Close


class Waits(Struct, gc=False):
    """What a run's code waits for, besides steps, timers and signals."""

    # Their run ids.
    children: Collection[str] = ()
    # Their keys.
    locks: Collection[str] = ()
    # It is an entity between two messages.
    message: bool = False
    # A step has failed, so one may start with no new entry in the journal.
    retry: bool = False


class Decision(Struct, gc=False):
    """What the owner must do after an event.

    The first three fields are new work, given once. The rest describe the run, and replace the last decision's.
    """

    # To append to the journal, in order.
    entries: Sequence[Entry] = ()
    # To start once these entries, and all before them, are stored.
    steps: Sequence[StepCall] = ()
    # Steps whose results are no longer wanted. Each is owed a StepGone, since clean-up waits for it.
    abandoned: Sequence[StepCall] = ()
    # When to send a Tick.
    wake_at: int | None = None
    # What to do next about the inbox.
    mail: MailRequest | None = None
    ended: Ended | None = None
    awaits_signal: bool = False
    # The code had to be stopped. The owner gives the run up, or sends it where it can do no harm.
    runaway: Runaway | None = None
    # The replay has paused for this large value or flow. Until it is Loaded, only Park, GiveUp and Close may be sent.
    needs: Reference | FlowVersion | None = None
