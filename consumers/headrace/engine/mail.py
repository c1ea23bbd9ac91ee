"""What a letter means to a running workflow."""

from headrace.engine.tickets import Tickets
from headrace.engine.turn import ChildCall, Recorded
from headrace.model.errors import BadInput, Code
from headrace.model.journal import Done, Failed, Interrupted, LeaveLock, Outcome, Received
from headrace.model.letters import Letter, Reply
from headrace.model.payloads import decode
from headrace.model.runs import CANCELLED, Failure, failure


def outcome_of(letter: Letter, tickets: Tickets, now: int) -> Outcome | None:
    """None if the workflow's code need not hear of it; any answer that it is owed is then in the books."""
    turn = tickets.turn
    books = turn.books
    if letter.kind == "signal":
        return Received(letter, now)
    if letter.kind == "cancel":
        return _interruption(tickets, letter.failure or CANCELLED, now)
    if letter.kind == "lock":
        return _verdict(letter, tickets, now)
    if letter.kind == "update":
        message = f"{books.head.workflow} is not an entity, so it takes no updates"
        books.answer(letter, Reply(failure=failure(Code.UNKNOWN_HANDLER, message)))
    elif (child := turn.children.get(letter.name)) is not None:
        return _child_ended(child, letter, now)
    return None


def _child_ended(call: Recorded, letter: Letter, now: int) -> Outcome:
    if not isinstance(call, ChildCall):
        return Done(call.key, now)
    if letter.failure is not None:
        return Failed(call.key, now, letter.failure, child_retries=letter.retries)
    try:
        call.codec.decode(letter.payload)
    except BadInput as error:
        return Failed(call.key, now, failure(error.code, error.message))
    return Done(call.key, now, letter.payload)


def _verdict(letter: Letter, tickets: Tickets, now: int) -> Outcome | None:
    section, why = tickets.sections.get(letter.name), letter.failure
    if section is None:
        if why is None:
            tickets.turn.books.add(LeaveLock(letter.name, decode(letter.payload)))
    elif not section.grant.done:
        return Failed(section.grant.key, now, why) if why else Done(section.grant.key, now)
    elif why is not None and letter.id.startswith("evict"):
        return _interruption(tickets, why, now)
    return None


def _interruption(tickets: Tickets, why: Failure, now: int) -> Interrupted | None:
    """Once only, so that a second cancel does not cut the clean-up short."""
    return None if tickets.turn.books.interrupted else Interrupted(why, now)
