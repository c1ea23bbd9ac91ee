"""What a flow's steps are on the engine: steps, timers, children and locks, and journaled values of expressions."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Raw

from headrace.engine.replay import flow_forms
from headrace.engine.replay.calls import Call
from headrace.engine.replay.context import RunContext
from headrace.engine.replay.flow_actions import action
from headrace.engine.replay.generation import Mismatch
from headrace.engine.replay.recorded import ChildCall
from headrace.engine.replay.tickets import Section
from headrace.flows import limits
from headrace.flows.definition import Flow, Step
from headrace.flows.expressions import ExpressionError, Scope, evaluate_quickly
from headrace.flows.interpreter import Final, Work
from headrace.flows.places import Path, place_of
from headrace.flows.schema import ROW_KINDS
from headrace.flows.values import CODEC, as_value
from headrace.model.call_keys import VALUES
from headrace.model.errors import BadInput, Cancelled, Code, RunFailed
from headrace.model.journal import Fact
from headrace.model.payloads import types_of
from headrace.model.runs import identity_of
from headrace.sdk.catalog import Catalog
from headrace.sdk.locks import Lock
from headrace.sdk.signatures import parameters_of
from headrace.sdk.steps import Retry, StepDefinition

# The `value` of a fact about expressions: they went to the sandbox, or its `state` is their values, or their error.
_SANDBOX, _VALUES, _ERROR = range(3)
_FACT_BYTES = 100_000
# After this many steps or bytes of values with no wait, a run lets others have the worker.
_STEPS_AT_A_STRETCH, _BYTES_AT_A_STRETCH = 10, 200_000
_PAUSE_SECONDS = 0.005
# Sub-processes add to their shared count in blocks.
_STEPS_A_BLOCK = 100
# So that a flow cannot name the locks of the app's own workflows.
_LOCK_PREFIX = "@flows: "
_LOCK_KEY_BYTES = 200
_EVALUATE = action("evaluate", Retry(max_attempts=1))
_COUNT_STEPS = action("count_steps")
_decode_values = msgspec.json.Decoder(tuple[Raw, str]).decode
_with_options = lru_cache(maxsize=1024)(StepDefinition.with_options)


class EngineHost:
    def __init__(self, ctx: RunContext, catalog: Catalog, flow: Flow) -> None:
        self._ctx = ctx
        self._generation = ctx._generation
        self._catalog = catalog
        self._flow = flow
        self._taken = self._counted = 0
        self._has_relatives = ctx._head.tree is not None
        # The drive in which steps were last taken, how many, the bytes before it, and the branches that are pausing.
        self._drive = self._stretch = self._spent_before = self._pausing = 0

    async def evaluate(self, texts: Sequence[str], scope: Scope, path: Path) -> list[Any]:
        generation = self._generation
        # By its text, so that a fork on a newer version computes anew what has been changed.
        key = generation.next_key(f"{VALUES}{zlib.crc32(chr(0).join(texts).encode()):x}", acts=False)
        if (fact := generation.summary.values.get(key)) is None:
            way, state = self._compute(texts, scope)
            generation.summary.add(fact := Fact(key, way, generation.now, Raw(state)))
        if fact.value == _VALUES:
            return list(CODEC.decode(*_decode_values(fact.state)))
        if fact.value == _ERROR:
            raise ExpressionError(*msgspec.json.decode(fact.state))
        place = place_of(path)
        answer = await self._ctx._step(_EVALUATE.with_options(place[:200], None, None), (texts, scope), {})
        if "limit" in answer:
            raise Final(Code.LIMIT_EXCEEDED, f"{place}: {answer['limit']}")
        if "error" in answer:
            raise ExpressionError(*answer["error"])
        return list(answer["values"])

    def _compute(self, texts: Sequence[str], scope: Scope) -> tuple[int, bytes]:
        return _quickly(texts, scope)

    async def begin(self, step: Step, spent_bytes: int) -> bool:
        if self._drive != self._generation.drives:
            self._drive, self._stretch, self._spent_before = self._generation.drives, 0, spent_bytes
        self._stretch += 1
        self._taken += 1
        if self._stretch > _STEPS_AT_A_STRETCH or spent_bytes - self._spent_before > _BYTES_AT_A_STRETCH:
            self._pausing += 1
            try:
                await self._ctx.sleep(_PAUSE_SECONDS * self._pausing)
            finally:
                self._pausing -= 1
        self._has_relatives |= step.kind == "flow"
        if not self._has_relatives or self._taken <= self._counted:
            return True
        block = max(
            self._taken - self._counted, _STEPS_A_BLOCK if self._counted else min(self._flow.size, _STEPS_A_BLOCK)
        )
        self._counted += block
        head = self._ctx._head
        total: int = await self._ctx._step(_COUNT_STEPS, (head.tree or identity_of(head), block), {})
        return total - block < limits.STEPS_A_RUN

    async def act(self, step: Step, arguments: dict[str, Any]) -> Any:
        if step.kind != "call":
            definition = _with_options(action(step.kind), step.label, step.retry, step.timeout_seconds)
            # A row step tells the document's operators from values by the options as they were written.
            written = (step.options,) if step.kind in ROW_KINDS else ()
            return await self._ctx._step(definition, ({**step.options, **arguments}, *written), {})
        if (offered := self._catalog.offered_steps.get(name := step.options["step"])) is None:
            raise Mismatch(f"a worker whose app offers the step {name}")
        # A flow may shorten the step's own timeout, and not lengthen it.
        timeout = min(filter(None, (step.timeout_seconds, offered.timeout_seconds)), default=None)
        definition = _with_options(offered, step.label, step.retry, timeout)
        try:
            call = self._ctx._step(definition, *_arguments_for(offered, as_value(arguments.get("input"))))
        except BadInput as error:
            raise RunFailed(error.code, f"{step.place}.call.input: {error.message}") from None
        return as_value(await call)

    async def sub_process(self, step: Step, input: Any) -> Any:
        if self._ctx._head.depth >= limits.SUB_PROCESS_DEPTH and self._ctx._head.tree:
            raise Final(
                Code.LIMIT_EXCEEDED, f"{step.place}: sub-processes may be nested {limits.SUB_PROCESS_DEPTH} deep"
            )
        call = self._ctx.child(step.options["name"], input, detached=not step.options.get("wait", True))
        if isinstance(call, ChildCall):
            call.codec = CODEC
        return as_value(await call)

    async def form(self, step: Step, arguments: dict[str, Any], notify: Callable[[str], Work]) -> Any:
        return await flow_forms.ask(self._ctx, step, arguments, notify)

    async def sleep(self, until: float | datetime) -> None:
        # The timer's end is journaled, so the clock that a replay reads here does not matter.
        await self._ctx.sleep(until.timestamp() - self._generation.now / 1000 if isinstance(until, datetime) else until)

    async def all(self, branches: Sequence[Work]) -> list[Any]:
        group = self._ctx.all(*branches)
        group.listen(_cancel_the_rest)
        return list(await group)

    async def within(self, seconds: float, work: Work) -> tuple[bool, Any]:
        winner, value = await self._ctx.race(work, self._ctx.sleep(seconds))
        return winner == 0, value

    def locked(self, key: str, lock: Lock) -> AbstractAsyncContextManager[None]:
        if len(data := key.encode(errors="replace")) > _LOCK_KEY_BYTES:
            key = blake2b(data, digest_size=16).hexdigest()
        return Section(self._ctx._tickets, _LOCK_PREFIX + key, lock, whole_run=True)

    def tag(self, tags: dict[str, str]) -> None:
        self._ctx.tag(**tags)


def _quickly(texts: Sequence[str], scope: Scope) -> tuple[int, bytes]:
    try:
        if (values := evaluate_quickly(texts, scope)) is not None and len(data := CODEC.encode(values)) <= _FACT_BYTES:
            return _VALUES, msgspec.json.encode((Raw(data), types_of(data)))
    except ExpressionError as error:
        return _ERROR, msgspec.json.encode(error.args)
    except BadInput as error:
        return _ERROR, msgspec.json.encode((0, error.message))
    return _SANDBOX, b"null"


def _cancel_the_rest(group: Call) -> None:
    if group.error is not None:
        group.cancel(Cancelled("Another branch has ended the step"))


@lru_cache(maxsize=1024)
def _parameters_of(step: StepDefinition) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all, and of those with no default."""
    named = [each for each in parameters_of(step.target) if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return tuple(each.name for each in named), tuple(each.name for each in named if each.default is each.empty)


def _arguments_for(step: StepDefinition, input: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A step with one parameter is given the input. One with several is given a map's entries by name."""
    names, needed = _parameters_of(step)
    if len(names) <= 1:
        return ((input,) if names and (needed or input is not None) else ()), {}
    given = {} if input is None else input
    if not isinstance(given, dict) or not set(needed) <= given.keys() <= set(names):
        listed = ", ".join(name if name in needed else f"{name} (optional)" for name in names)
        raise BadInput(Code.INVALID_INPUT, f"the step {step.name} takes a map of {listed}")
    return (), given
