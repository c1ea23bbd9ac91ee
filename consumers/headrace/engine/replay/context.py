"""The `ctx` that workflows are given."""

import inspect
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from msgspec import Raw

from headrace.engine.failures import describe
from headrace.engine.replay.calls import Call, Task
from headrace.engine.replay.generation import Generation, too_large_for_now
from headrace.engine.replay.groups import All, Race, Window
from headrace.engine.replay.hooks import RunHook, open_hook
from headrace.engine.replay.recorded import UNTYPED, ChildCall, StepCall, Timer
from headrace.engine.replay.signals import SignalWait
from headrace.engine.replay.tickets import Section, Tickets
from headrace.model import payloads
from headrace.model.call_keys import CallKind
from headrace.model.durations import Duration, to_datetime, to_ms, to_seconds
from headrace.model.errors import BadInput, Code, HeadraceError, RunFailed
from headrace.model.features import Feature
from headrace.model.journal import COMPENSATED, OnConflict, Phase, Send, StartChild
from headrace.model.letters import Letter
from headrace.model.runs import MAX_CHILD_DEPTH
from headrace.model.tags import MAX_TAGS, check_tags, from_stored, to_stored
from headrace.sdk.app import WorkflowDefinition, definition_of, step_of, workflow_name
from headrace.sdk.codec import UNHINTED, Codec, encode
from headrace.sdk.locks import Lock
from headrace.sdk.steps import Retry, StepDefinition


class Continue(BaseException):
    """Unwinds a workflow that continues as new."""

    def __init__(self, input: bytes) -> None:
        self.input = input


class RunContext:
    def __init__(self, generation: Generation, definition: WorkflowDefinition) -> None:
        self._generation = generation
        self._definition = definition
        self._is_entity = definition.is_entity
        self._head = generation.summary.head
        self._tickets = Tickets(generation)
        self._compensations: list[tuple[StepDefinition, list[Any], dict[str, Any], str]] = []
        self._finished_with: bytes | None = None

    @property
    def run_id(self) -> str:
        return self._head.run_id

    @property
    def workspace(self) -> str:
        return self._head.workspace

    @property
    def parent_id(self) -> str | None:
        return self._head.parent

    def step(self, step: Any, /, *args: Any, **kwargs: Any) -> Call:
        return self._step(step_of(step), args, kwargs)

    def options(
        self, *, label: str | None = None, retry: Retry | None = None, timeout: Duration | None = None
    ) -> "_Options":
        if not isinstance(retry, Retry | None):
            raise TypeError("retry takes a headrace.Retry, such as Retry(max_attempts=5)")
        label = label if label is None else payloads.check_name(label, "the label")
        return _Options(self, label, retry, None if timeout is None else to_seconds(timeout))

    def patched(self, name: str) -> bool:
        return self._generation.is_patched(payloads.check_name(name, "the patch's name"))

    def _step(self, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return StepCall(self._generation, step, step.check_arguments(args), kwargs and step.check_keywords(kwargs))

    def _compensate(self, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        after = str(self._generation.last_ended)
        self._compensations.append((step, step.check_arguments(args), step.check_keywords(kwargs), after))

    def child(self, workflow: Any, input: Any = None, /, *, detached: bool = False, run_id: str | None = None) -> Call:
        generation, head = self._generation, self._head
        name = workflow_name(workflow)
        if head.depth >= MAX_CHILD_DEPTH:
            raise BadInput(Code.LIMIT_EXCEEDED, f"children may be nested {MAX_CHILD_DEPTH} levels deep")
        if run_id is not None and payloads.check_name(run_id, "run_id") in generation.children:
            raise BadInput(Code.INVALID_INPUT, f"this run already waits for a child with the id {run_id}")
        definition = definition_of(workflow)
        input_codec, codec = definition.codecs if isinstance(definition, WorkflowDefinition) else (None, UNTYPED)
        codec = UNTYPED if input_codec is None else codec
        data = self._encode(input, f"the input of workflow {name}", input_codec)
        types = payloads.types_of(data)
        key = generation.next_key(CallKind.CHILD.named(name))
        # Children that different generations start under one id must differ in their times, to be told apart.
        at = generation.now if run_id is None else max(generation.now, generation.summary.children_from)
        run_id = generation.summary.child_ids.get(key, run_id) or f"{name[:40]}-{generation.unique(key)[:24]}"
        if detached:
            generation.summary.add_once(key, StartChild(key, at, run_id, name, Raw(data), False, types=types))
            return self._sent(run_id)
        sections = self._tickets.around()
        locks = (*head.ancestor_locks, *(each.key for each in sections), *[COMPENSATED] * bool(self._compensations))
        entry = StartChild(key, at, run_id, name, Raw(data), True, locks, types)
        return ChildCall(generation, entry, codec, any(not each.exited for each in sections))

    def sleep(self, duration: Duration) -> Call:
        return Timer(self._generation, to_ms(duration))

    def all(self, *calls: Any) -> Call:
        return All(self._generation, [self._as_call(each, "all") for each in calls])

    def race(self, *calls: Any) -> Call:
        if not calls:
            raise ValueError("ctx.race needs at least one call")
        return Race(self._generation, [self._as_call(each, "race") for each in calls])

    def map(self, target: Any, items: Iterable[Any], *, concurrency: int = 10, on_error: str = "fail") -> Call:
        if concurrency < 1 or on_error not in ("fail", "collect"):
            raise ValueError('ctx.map needs a concurrency of at least 1, and on_error "fail" or "collect"')
        is_child = isinstance(target, str) or isinstance(definition_of(target), WorkflowDefinition)
        call = self.child if is_child else self.step
        return Window(
            self._generation, (call(target, item) for item in list(items)), concurrency, on_error == "collect"
        )

    def wait_for_signal(self, name: str, *, timeout: Duration | None = None, type: Any = UNHINTED) -> Call:
        if self._is_entity:
            raise HeadraceError("An entity takes one message at a time: handle the signal with @headrace.signal")
        payloads.check_name(name, "the signal's name")
        self._generation.next_key(CallKind.WAIT.named())
        return SignalWait(self._generation, name, _signal_codec(type), None if timeout is None else to_ms(timeout))

    def hook(self, *, type: Any = UNHINTED, name: str | None = None) -> RunHook:
        return open_hook(self._generation, type, name, self._is_entity)

    def signal(self, run_id: str, name: str, payload: Any = None, *, delay: Duration | None = None) -> Call:
        generation = self._generation
        payloads.check_name(run_id, "run_id")
        payloads.check_name(name, "the signal's name")
        data = self._encode(payload, f"the payload of signal {name}")
        not_before = generation.now + to_ms(delay) if delay else None
        key = generation.next_key(CallKind.SIGNAL.named())
        letter = Letter(
            "signal",
            generation.unique(key),
            name,
            Raw(data),
            reminder=run_id == self.run_id,
            types=payloads.types_of(data),
        )
        generation.summary.add_once(key, Send(key, run_id, letter, not_before))
        return self._sent(None)

    def lock(
        self, key: str, *, on_conflict: OnConflict = "queue", limit: int = 1, max_hold: Duration | None = None
    ) -> Section:
        return Section(self._tickets, lock_key(key), Lock(key, on_conflict, limit, max_hold), whole_run=False)

    def compensate(self, step: Any, /, *args: Any, **kwargs: Any) -> None:
        self._compensate(step_of(step), args, kwargs)

    def set_phase(self, phase: str) -> None:
        payloads.check_name(phase, "the phase")
        key = self._generation.next_key(CallKind.PHASE.named(), acts=False)
        self._generation.summary.add_once(key, Phase(key, phase, self._generation.now))

    def set_state(self, value: Any) -> None:
        if self._is_entity:
            raise HeadraceError("ctx.set_state is for workflows; an entity's fields are its state")
        if self._generation.may_note():
            self._generation.state = payloads.encode(value, "the state")

    def tag(self, /, **tags: str) -> None:
        if self._generation.may_note():
            self._add_tags(check_tags(tags))

    def _tag_by_function(self, input: Any) -> None:
        """The start's own tags stand, except on a rerun, whose origin may have had another input."""
        function, summary = self._definition.tags, self._generation.summary
        if function is None or summary.generation_number:
            return
        try:
            tags = check_tags(function(input))
            self._add_tags(tags if self._head.origin else tags | from_stored(summary.tags))
        except Exception as error:
            why = describe(error)
            message = f"The tags function of {self._definition.name} failed: {why.message}"
            raise RunFailed(why.code, message) from error

    def _add_tags(self, tags: dict[str, str]) -> None:
        summary = self._generation.summary
        merged = from_stored(summary.tags) | tags
        summary.tags = to_stored(check_tags(merged) if len(merged) > MAX_TAGS else merged)

    def now(self) -> datetime:
        generation = self._generation
        return to_datetime(generation.fact(generation.next_key(CallKind.NOW.named(), acts=False), generation.now))

    def random(self) -> float:
        return self._generation.chance.random()

    def uuid(self) -> UUID:
        return UUID(int=self._generation.chance.getrandbits(128), version=4)

    def finish(self, result: Any = None) -> None:
        if not self._is_entity:
            raise HeadraceError("ctx.finish is for entities; a workflow ends by returning")
        self._finished_with = self._encode(result, f"the result of {self._definition.name}")

    def continue_as_new(self, input: Any = None) -> NoReturn:
        if self._is_entity:
            raise HeadraceError("An entity has no history limit, so it never needs ctx.continue_as_new")
        raise Continue(
            self._encode(input, f"the input of workflow {self._definition.name}", self._definition.codecs[0])
        )

    def _encode(self, value: Any, what: str, codec: Codec | None = None) -> bytes:
        if len(data := encode(value, what, codec)) > payloads.MAX_BYTES and not self._generation.uses(
            Feature.LARGE_VALUES
        ):
            raise too_large_for_now(data, what)
        return data

    def _sent(self, value: Any) -> Call:
        """A call that has ended already, for an effect that is not waited for."""
        generation = self._generation
        if generation.current is not None:
            generation.current.act_on_signals(by_step=False)
        call = Call(generation)
        if not generation.closed:
            call.end(value)
        return call

    def _as_call(self, awaitable: Any, method: str) -> Call:
        if isinstance(awaitable, Call) and awaitable.driver is self._generation:
            return awaitable
        if not inspect.iscoroutine(awaitable):
            raise TypeError(f"ctx.{method} takes ctx calls or coroutines, one per argument: ctx.{method}(*calls)")
        if self._generation.closed:
            awaitable.close()
            return Call(self._generation)
        task = Task(self._generation, awaitable)
        task.advance()
        return task


def lock_key(value: object) -> str:
    """A lock's key as text. Numbers and UUIDs name the same lock as their text."""
    is_id = isinstance(value, int | UUID) and not isinstance(value, bool)
    return payloads.check_name(str(value) if is_id else value, "a lock's key")


class _Options(NamedTuple):
    context: RunContext
    label: str | None
    retry: Retry | None
    timeout_seconds: float | None

    def step(self, step: Any, /, *args: Any, **kwargs: Any) -> Call:
        return self.context._step(step_of(step).with_options(*self[1:]), args, kwargs)

    def compensate(self, step: Any, /, *args: Any, **kwargs: Any) -> None:
        self.context._compensate(step_of(step).with_options(*self[1:]), args, kwargs)


@lru_cache(maxsize=256)
def _signal_codec(hint: Any) -> Codec:
    return Codec(hint, "the signal's payload").for_storing()
