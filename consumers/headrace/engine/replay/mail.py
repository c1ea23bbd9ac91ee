"""What a letter means to a running workflow."""

from headrace.engine.replay.hooks import takes
from headrace.engine.replay.recorded import UNTYPED, ChildCall
from headrace.engine.replay.tickets import Tickets
from headrace.model.call_keys import CallKey
from headrace.model.errors import BadInput, Code
from headrace.model.journal import Done, Failed, Interrupted, LeaveLock, Notes, Outcome, Received
from headrace.model.letters import Letter, Reply
from headrace.model.payloads import decode
from headrace.model.runs import CANCELLED, Failure, failure
from headrace.sdk.codec import Codec


def outcome_of(letter: Letter, tickets: Tickets, now: int) -> Outcome | None:
    """The outcome that a letter brings. None if the code need not hear of it; any answer is then journaled."""
    generation = tickets.generation
    summary = generation.summary
    if letter.kind == "signal":
        return Received(letter, now) if letter.request is None or takes(generation, letter) else None
    if letter.kind == "cancel":
        return _interruption(tickets, letter.failure or CANCELLED, now)
    if letter.kind == "lock":
        return _verdict(letter, tickets, now)
    if letter.kind == "update":
        message = f"{summary.head.workflow} is not an entity, so it takes no updates"
        summary.answer(letter, Reply(failure=failure(Code.UNKNOWN_HANDLER, message)))
    elif (child := generation.children.get(letter.name)) is not None:
        if isinstance(child, ChildCall):
            return child_ended(child.key, letter, now, child.codec) if summary.reports_on(letter, child.key) else None
        return Done(child.key, now) if summary.reports_on(letter, child.child_key) else None
    return None


def child_ended(call: CallKey, letter: Letter, now: int, codec: Codec = UNTYPED) -> Outcome:
    if letter.failure is not None:
        return Failed(call, now, letter.failure, child_retries=letter.retries)
    try:
        codec.decode(letter.payload, letter.types)
    except BadInput as error:
        return Failed(call, now, failure(error.code, error.message))
    return Done(call, now, letter.payload, notes=Notes(letter.types) if letter.types else None)


def is_eviction(letter: Letter) -> bool:
    return letter.kind == "lock" and letter.id.startswith("evict")


def _verdict(letter: Letter, tickets: Tickets, now: int) -> Outcome | None:
    section, why = tickets.sections.get(letter.name), letter.failure
    if section is None:
        if why is None:
            tickets.generation.summary.add(LeaveLock(letter.name, decode(letter.payload)))
    elif not section.grant.done:
        return Failed(section.grant.key, now, why) if why else Done(section.grant.key, now)
    elif why is not None and is_eviction(letter):
        return _interruption(tickets, why, now)
    return None


def _interruption(tickets: Tickets, why: Failure, now: int) -> Interrupted | None:
    return Interrupted(why, now) if tickets.generation.summary.is_news(why) else None
