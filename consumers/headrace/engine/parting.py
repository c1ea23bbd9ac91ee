"""What a head becomes when its owner lets go of the run."""

from headrace.engine.delivery import is_suspect
from headrace.engine.execution import UNKNOWN_WORKFLOW_AFTER_MS, Execution
from headrace.model.runs import Parked, Release, Status
from headrace.model.topics import ROUTER

_PARKERS_KEPT = 200


def parting(
    execution: Execution,
    *,
    mail: int,
    unfinished: bool,
    saved: bool,
    slow: bool,
    worker: str,
    now: int,
    last: int | None,
) -> Release:
    """`unfinished` says that it has work to do now; `saved` that its state was saved while it was owned.

    `last` is the page of its ending.
    """
    head, books = execution.head, execution.books
    version = books.version if books.version != head.version else None
    capped = books.capped is not None or (books.ended is not None and head.attempt > execution.max_attempts)
    reset = 1 if head.attempt > 1 and not capped else None
    if unfinished:
        return Release(Status.ENQUEUED, head.epoch, None, due=now, version=version, attempt=reset if saved else None)
    if books.ended is not None:
        status, error = books.ended.status, books.ended.failure
        return Release(
            status, head.epoch, mail, attempt=reset, version=version, error=error, last=None if error else last
        )
    if execution.parked is not None:
        # Whole seconds, so that runs parked together share an update.
        old = head.parked or Parked(now - now % 1000, ())
        parked = Parked(old.since, (*(each for each in old.by if each != worker), worker)[-_PARKERS_KEPT:])
        due = old.since + UNKNOWN_WORKFLOW_AFTER_MS if books.version is None else None
        return Release(
            Status.WAITING,
            head.epoch,
            mail,
            due=due,
            waiting_for=execution.parked,
            parked=parked,
            version=version if saved else None,
        )
    lane = ROUTER if slow or is_suspect(reset or head.attempt) else head.home
    return Release(
        Status.WAITING,
        head.epoch,
        mail,
        due=execution.wake_at(),
        lane=lane if lane != head.lane else None,
        attempt=reset,
        version=version,
        waiting_for=execution.waiting_for(),
    )
