"""What users' exceptions mean for a run. They may be of any class, so nothing is set on them or assumed of them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from headrace.engine.tracebacks import chained, traceback_of
from headrace.model.call_keys import CallKind
from headrace.model.errors import Cancelled, Code, CodedError, ConfigError, Rejected, RunFailed, StepFailed
from headrace.model.journal import Ended, Failed
from headrace.model.runs import Failure, Status, failure

USE_CTX = (
    "Use ctx.sleep for asyncio.sleep, ctx.all for asyncio.gather, create_task or TaskGroup, ctx.race with ctx.sleep or "
    "a step's timeout= for asyncio.timeout, wait or wait_for, and ctx.lock for asyncio.Lock; move I/O into a step "
    "called with ctx.step."
)
CLEANED_UP = "its clean-up has run, so it cannot go on from the failure; start a new run"
_REMEMBERED = 64
_LEAVES_NAMED = 5
_ENGINES_OWN = (StepFailed, RunFailed, ConfigError)


class Runaway(BaseException):
    """Workflow code that cannot be allowed to go on, and cannot be relied on to clean up."""

    def __init__(self, why: Failure, cause: BaseException | None = None) -> None:
        self.failure = why
        self.cause = cause

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(describe(error), error)


class Stall(Runaway):
    """Raised in code that has held the event loop for too long."""


class AwaitsUpgrade(Runaway):
    """The code has made a call that an older worker could not replay. It is replayed when that worker has gone."""

    def __init__(self, feature: str) -> None:
        waiting_for = f"the upgrade of a worker of an earlier release, which does not understand `{feature}`"
        super().__init__(failure(Code.UNSUPPORTED_VERSION, waiting_for))


@dataclass(slots=True)
class _Origin:
    entry: Failed
    # The driver's count of actions when the workflow first met the error.
    actions: int | None = None


@dataclass(slots=True)
class _Handled:
    # Held, so that its id is not used again.
    error: BaseException
    # The latest call whose await raised it.
    call: Any = None
    cleaned: bool = False


class Handling:
    """The latest exceptions that a run's code has met, and whether it made calls while handling them."""

    __slots__ = ("_by_id", "_origins")

    def __init__(self) -> None:
        self._by_id: dict[int, _Handled] = {}
        # Made on first use, since most runs meet no failure.
        self._origins: WeakKeyDictionary[BaseException, _Origin] | None = None

    def note_origin(self, error: BaseException, entry: Failed) -> None:
        """Remember which journal entry an error that the engine has made stands for."""
        if self._origins is None:
            self._origins = WeakKeyDictionary()
        self._origins[error] = _Origin(entry)

    def origin_of(self, error: BaseException) -> _Origin | None:
        # A user's own class may not be hashable.
        return self._origins.get(error) if self._origins and type(error) in _ENGINES_OWN else None

    def first_origin(self, error: BaseException) -> _Origin | None:
        """That of the error, or else of the nearest of its causes that has one."""
        return next(filter(None, map(self.origin_of, _chain(error))), None)

    def raised_by(self, error: BaseException, call: object, actions: int) -> None:
        self._touch(error).call = call
        if (origin := self.origin_of(error)) is not None and origin.actions is None:
            origin.actions = actions

    def clean_up_after(self, error: BaseException) -> list[Any]:
        """Note a call made while handling `error`. Returns the calls that it and its causes came from."""
        chain = [self._touch(each) for each in _chain(error)]
        chain[0].cleaned = True
        return [each.call for each in chain if each.call is not None]

    def was_cleaned(self, error: BaseException) -> bool:
        return any(id(each) in self._by_id and self._by_id[id(each)].cleaned for each in _chain(error))

    def _touch(self, error: BaseException) -> _Handled:
        handled = self._by_id[id(error)] = self._by_id.pop(id(error), _Handled(error))
        if len(self._by_id) > _REMEMBERED:
            del self._by_id[next(iter(self._by_id))]
        return handled


def describe(error: BaseException, code: str = Code.WORKFLOW_ERROR) -> Failure:
    name = type(error).__name__
    if not isinstance(error, CodedError | Cancelled):
        text = _text(lambda: error)
        if isinstance(error, BaseExceptionGroup):
            text += ": " + "; ".join(describe(each).message for each in islice(leaves(error), _LEAVES_NAMED))
        return failure(code, f"{name}: {text}" if text else name, name)
    # A subclass may have skipped its base's __init__, as a dataclass does.
    rejected = isinstance(error, Rejected)
    usual = Code.REJECTED if rejected else Code.CANCELLED if isinstance(error, Cancelled) else code
    message = _text(lambda: error.message, lambda: repr(error), lambda: name)
    kind = "Rejected" if rejected else _text(lambda: getattr(error, "type", ""))
    return failure(_text(lambda: error.code) or usual, message, kind)


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exceptions in a group, such as a TaskGroup's, however deep; or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from leaves(each)
    else:
        yield error


def describe_in_workflow(error: BaseException) -> Failure:
    """Describe an error, and if it came from asyncio, add what to use in its place."""
    why = describe(error)
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if USE_CTX in why.message or not any(module.startswith("asyncio.") for module in modules):
        return why
    return failure(why.code, f"{why.message[:1000].rstrip('.')}. A workflow cannot use asyncio. {USE_CTX}", why.type)


def with_traceback(why: Failure, error: BaseException, handling: Handling | None = None) -> Failure:
    """The failure with the error's traceback, after that of the step or child that the error came from."""
    text = traceback_of(error)
    if handling is not None and (origin := handling.first_origin(error)) is not None:
        call = origin.entry.call
        text = chained(origin.entry.failure.traceback, f"That failed {call}, which raised in the workflow:", text)
    return replace(why, traceback=text)


def _text(*sources: Callable[[], object]) -> str:
    for source in sources:
        with suppress(BaseException):
            return str(source())
    return ""


def ending(error: BaseException, handling: Handling, actions: int, now: int) -> Ended:
    """How a run ends when its code raises, and whether an operator can take it up from there."""
    if isinstance(error, Cancelled):
        return stopped(describe(error), now)
    origin = handling.first_origin(error)
    entry = origin.entry if origin else None
    no_retry = None
    if handling.was_cleaned(error) or (origin and origin.actions not in (None, actions)):
        no_retry = CLEANED_UP
    elif entry and entry.call.kind == CallKind.CHILD and entry.child_retries is None:
        no_retry = "the child that it waited for cannot be retried"
    why = with_traceback(describe_in_workflow(error), error, handling)
    return Ended(Status.FAILED, now, failure=why, culprit=entry.call if entry else None, no_retry=no_retry)


def stopped(why: Failure, now: int) -> Ended:
    if why.code == Code.DEADLINE_EXCEEDED:
        return Ended(Status.FAILED, now, failure=why, no_retry="its deadline has passed")
    return Ended(Status.CANCELLED, now, failure=why)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__
