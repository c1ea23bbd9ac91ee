"""Steps: the functions that do a workflow's real work."""

import asyncio
import copy
import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol

from headrace.model.durations import Duration, to_seconds
from headrace.model.errors import Code, ConfigError, HeadraceError
from headrace.sdk.codec import UNHINTED, Codec
from headrace.sdk.signatures import function_behind, hints_of, parameters_of
from headrace.sdk.step_limits import Limit
from headrace.sdk.streams import StreamWriter

_ANYTHING = Codec(Any, "the argument")


@dataclass(frozen=True)
class Retry:
    """How a failed step is tried again.

    The delay starts at `delay`, grows by `backoff` up to `max_delay`, and varies by the share `jitter`.
    """

    max_attempts: int = 3
    delay: Duration = 0.5
    backoff: float = 2.0
    max_delay: Duration = 300.0
    jitter: float = 0.2

    def __post_init__(self) -> None:
        if self.max_attempts < 1 or self.backoff < 1 or not 0 <= self.jitter <= 1:
            raise ConfigError("Retry needs max_attempts and backoff of at least 1, and jitter from 0 to 1")
        to_seconds(self.delay)
        to_seconds(self.max_delay)

    def seconds_after(self, attempt: int, chance: float) -> float:
        """Work out the delay after a failed attempt. `chance`, from 0 to 1, picks the jitter."""
        longest = to_seconds(self.max_delay)
        try:
            seconds = min(to_seconds(self.delay) * float(self.backoff) ** (attempt - 1), longest)
        except OverflowError:
            seconds = longest
        return min(seconds * (1 + self.jitter * (2 * chance - 1)), longest)


class OwnResources(dict[Any, Any]):
    """What each app's lifespan has yielded, where included apps have lifespans too. The outermost app is first."""


class StepDefinition:
    """`app` is None for a callable that was given to `ctx.step` with no decorator."""

    def __init__(
        self,
        declared: Callable[..., Any],
        name: str,
        retry: Retry,
        timeout: Duration | None,
        app: object = None,
        heartbeat_timeout: Duration | None = None,
        limit: Limit | None = None,
    ) -> None:
        self.name = name
        self.limit = limit
        self.retry = retry
        self.timeout_seconds = None if timeout is None else to_seconds(timeout)
        self.heartbeat_seconds = None if heartbeat_timeout is None else to_seconds(heartbeat_timeout)
        if self.heartbeat_seconds is not None and self.heartbeat_seconds <= 0:
            raise ConfigError(f"the heartbeat_timeout of step {name} must be more than 0")
        self.has_timer = timeout is not None or heartbeat_timeout is not None
        self.label = ""
        self.app = app
        self.declared = declared
        # The origins of the app's steps of this name, if there are several.
        self.namesakes: set[str] = set()
        self._take(declared)

    def _take(self, target: Callable[..., Any]) -> None:
        self.target = self.function = target
        self.is_async = inspect.iscoroutinefunction(target)
        behind = function_behind(target)
        is_lambda = self.app is None and getattr(behind, "__name__", "") == "<lambda>"
        if not self.is_async and (is_lambda or inspect.iscoroutinefunction(behind)):
            self.function, self.is_async = partial(_call_either_kind, target), True

    def calling(self, target: Callable[..., Any]) -> "StepDefinition":
        """The same step, reached through a decorator, an instance or a partial."""
        variant = copy.copy(self)
        variant._take(target)
        for cached in ("_parameters", "_validators"):
            vars(variant).pop(cached, None)
        return variant

    def with_options(self, label: str | None, retry: Retry | None, timeout_seconds: float | None) -> "StepDefinition":
        self.prepare()
        variant = copy.copy(self)
        variant.label, variant.retry = label or "", retry or self.retry
        if timeout_seconds is not None:
            variant.timeout_seconds, variant.has_timer = timeout_seconds, True
        return variant

    @property
    def origin(self) -> str:
        behind = function_behind(self.declared)
        return f"{getattr(behind, '__module__', '')}.{getattr(behind, '__qualname__', self.name)}"

    def resources_in(self, resources: Any) -> Any:
        if type(resources) is not OwnResources:
            return resources
        return resources[self.app] if self.app in resources else next(iter(resources.values()))

    # Hints are read late, because they may name types that are defined further down the module.
    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        behind = function_behind(self.declared)
        hints = hints_of(behind, ("return",) if self.app is not None else ())
        hints = {"return": behind} if inspect.isclass(behind) else {"return": UNHINTED} | hints
        return {name: _codec(hint, name, self.name) for name, hint in hints.items()}

    @cached_property
    def result(self) -> Codec:
        return self._codecs["return"]

    @cached_property
    def _parameters(self) -> list[Codec]:
        try:
            parameters = parameters_of(self.target)
        except (TypeError, ValueError):
            return []
        positional = (each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
        return [self._codecs.get(each.name, _ANYTHING) for each in positional]

    @cached_property
    def _validators(self) -> list[Callable[[Any], Any]]:
        return [each.validate for each in self._parameters]

    def check_arguments(self, arguments: tuple[Any, ...]) -> list[Any]:
        try:
            checked = list(map(operator.call, self._validators, arguments))
        except Exception:
            # The slower way, which names the argument.
            checked = list(map(Codec.check, self._parameters, arguments))
        checked += arguments[len(checked) :]
        return checked

    def check_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {name: self._codecs.get(name, _ANYTHING).check(value) for name, value in keywords.items()}

    def prepare(self) -> None:
        _ = self.result, self._validators


def _codec(hint: Any, parameter: str, step: str) -> Codec:
    """A lambda or a partial is a new step at every call, and must not cost new validators."""
    make = _make_codec if _is_hashable(hint) else _make_codec.__wrapped__
    return make(hint, repr(hint), parameter, step)


def _is_hashable(hint: Any) -> bool:
    with suppress(TypeError):
        return hash(hint) is not None
    return False


@lru_cache(maxsize=2048)
def _make_codec(hint: Any, spelling: str, parameter: str, step: str) -> Codec:
    """`spelling` keeps apart unions that are equal but for their order."""
    if parameter == "return":
        return Codec(hint, f"the result of step {step}", Code.INVALID_RESULT).for_storing()
    return Codec(hint, f"the argument {parameter} of step {step}")


async def _call_either_kind(target: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """For a callable that may block, or may only return something to await: there is no telling before the call."""
    is_wrapped = not inspect.iscoroutinefunction(type(target).__call__)
    call = partial(target, *arguments, **keywords)
    value = await asyncio.to_thread(call) if is_wrapped else call()
    return await value if inspect.isawaitable(value) else value


class StepInfo(Protocol):
    """What `current_step()` gives."""

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt of this call, and different for every other call."""

    @property
    def name(self) -> str:
        """The step's name."""

    @property
    def attempt(self) -> int:
        """It counts from 1."""

    @property
    def workflow(self) -> str: ...

    @property
    def run_id(self) -> str: ...

    @property
    def workspace(self) -> str: ...

    @property
    def resources(self) -> Any:
        """What the app's lifespan yielded."""

    @property
    def cancelled(self) -> bool:
        """True once the result is no longer wanted. A long `def` step should look, and return."""

    @property
    def cause(self) -> list[str]:
        """The workflows that led here, this one last, and then a `#` marker that is new on every read."""

    @property
    def execution(self) -> int:
        """It counts this call's starts from 1: attempts, and also those that a crash or a drain cut short."""

    @property
    def stopping(self) -> bool:
        """True once the worker has begun to drain. A long step should checkpoint, and raise `Suspend`."""

    @property
    def last_checkpoint(self) -> Any:
        """What this call last gave to `checkpoint`, in this execution or an earlier one. None if nothing."""

    def stream(self, name: str) -> StreamWriter:
        """Open one of the run's streams, which `run.stream(name)` reads."""

    def checkpoint(self, value: Any) -> None:
        """Store a value for this call's next execution. It blocks until that and all earlier chunks are durable."""

    async def acheckpoint(self, value: Any) -> None:
        """As `checkpoint`, for a coroutine."""

    def heartbeat(self, progress: Any = None) -> None:
        """Show that the step is alive. `progress`, a small JSON value, is shown on the run. It never blocks."""


running_step: ContextVar[StepInfo | None] = ContextVar("headrace_step", default=None)


def current_step() -> StepInfo:
    step = running_step.get()
    if step is None:
        raise HeadraceError("current_step() works only inside a step; call the function through ctx.step")
    return step


def note_stream_reader(run_key: str) -> None:
    """Tell the worker, if a step of its is the caller, that the step is about to wait for that run's stream."""
    if (note := getattr(running_step.get(), "note_reading", None)) is not None:
        note(run_key)


def current_chain() -> tuple[str, ...]:
    """The cause of whatever the running step starts; empty outside a step."""
    step = running_step.get()
    return () if step is None else chain_of(step.cause)


def chain_of(cause: Sequence[str]) -> tuple[str, ...]:
    """The latest workflows of a cause, without markers."""
    return tuple(name for name in cause if not name.startswith("#"))[-60:]
