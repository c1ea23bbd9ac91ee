"""Replaying a run after each step, as a worker would after a crash, to see that its code does the same again."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from itertools import zip_longest
from types import CodeType
from typing import Any

import msgspec
import pydantic

from headrace.engine.replay.calls import Call, Task
from headrace.engine.replay.context import Continue, RunContext
from headrace.engine.replay.execution import Execution
from headrace.engine.replay.generation import Generation, Mismatch
from headrace.engine.replay.hooks import RunHook
from headrace.engine.replay.interface import Begin, Close, Decision, Event, Loaded
from headrace.engine.replay.live import LiveInterpreter
from headrace.engine.replay.mailbox import Mailbox
from headrace.engine.replay.programs import Handled
from headrace.fleet.runs.containment import contained
from headrace.model.errors import BadInput
from headrace.model.flows import FlowVersion
from headrace.model.journal import Entry, Saved
from headrace.model.large_values import Reference
from headrace.model.payloads import types_of, with_types
from headrace.model.runs import Head
from headrace.sdk.app import WorkflowDefinition, definition_of
from headrace.sdk.catalog import Catalog
from headrace.sdk.codec import Codec
from headrace.sdk.steps import StepDefinition, running_step
from headrace.sdk.values.hints import is_bson
from headrace.testing.direct_calls import noticing_steps

# Each replay starts from the top, so past this many outcomes they are spaced out to keep long runs quick.
_EVERY_STEP_UNTIL = 200
_SHOWN = 300
_REMEDY = (
    "A workflow must do the same on every replay. Take the time, chance and ids from ctx.now(), ctx.random() and"
    " ctx.uuid(), read anything else that can change in a step, and let no step change its arguments."
)


class NonDeterminism(AssertionError):
    """A workflow's replay did something other than its first execution."""


class _TracingContext(RunContext):
    """Notes each call with its arguments as they are at that moment."""

    def __init__(self, generation: Generation, definition: WorkflowDefinition, trace: list[str]) -> None:
        super().__init__(generation, definition)
        self._trace = trace

    def _step(self, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._note("step", step, *args, **kwargs)
        return super()._step(step, args, kwargs)

    def _compensate(self, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._note("compensate", step, *args, **kwargs)
        super()._compensate(step, args, kwargs)

    def child(self, workflow: Any, input: Any = None, /, *, detached: bool = False, run_id: str | None = None) -> Call:
        self._note("child", workflow, input, *([] if run_id is None else [run_id]))
        return super().child(workflow, input, detached=detached, run_id=run_id)

    def signal(self, run_id: str, name: str, payload: Any = None, **options: Any) -> Call:
        self._note("signal", run_id, name, payload)
        return super().signal(run_id, name, payload, **options)

    def wait_for_signal(self, name: str, **options: Any) -> Call:
        self._note("wait_for_signal", name)
        return super().wait_for_signal(name, **options)

    def hook(self, **options: Any) -> RunHook:
        self._note("hook", name=options.get("name"))
        return super().hook(**options)

    def set_state(self, value: Any) -> None:
        self._note("set_state", value)
        super().set_state(value)

    def tag(self, /, **tags: str) -> None:
        self._note("tag", **tags)
        super().tag(**tags)

    def sleep(self, duration: Any) -> Call:
        # A timer's end is recorded, so its length may differ without harm.
        self._note("sleep", ...)
        return super().sleep(duration)

    def _note(self, method: str, /, *arguments: Any, **keywords: Any) -> None:
        # A call from inside a step is refused, and so is no part of what the workflow did.
        if running_step.get() is None:
            shown = [*map(_shown, arguments), *(f"{name}={_shown(value)}" for name, value in keywords.items())]
            self._trace.append(f"calls ctx.{method}({', '.join(shown)})")


class _Traced(LiveInterpreter):
    """Keeps a `trace` of what its generation's code has done, and calls `at_end` when that is over."""

    def __init__(
        self,
        definition: WorkflowDefinition,
        generation: Generation,
        mailbox: Mailbox,
        at_end: Callable[[], None] | None,
    ) -> None:
        self.trace: list[str] = []
        self._at_end = at_end
        super().__init__(definition, generation, mailbox)

    def _make_context(self) -> RunContext:
        return _TracingContext(self.generation, self._definition, self.trace)

    def _conclude(self, main: Task) -> None:
        if not isinstance(main.error, Mismatch):
            self._note_ending(main)
            if self._at_end is None:
                return
            self._at_end()
        super()._conclude(main)

    def _note_ending(self, main: Task) -> None:
        definition = self._definition
        input, result = definition.codecs
        if isinstance(main.error, Continue):
            self.trace.append(f"continues as new with {_stored(main.error.input, input)}")
        elif main.error is not None:
            self.trace.append(f"raises {type(main.error).__name__}")
        elif isinstance(main.value, Handled):
            if (answered := main.value.answered) and answered[0].kind == "update" and answered[1].failure is None:
                codec = definition.shape.handler("update", answered[0].name).signature.result
                self.trace.append(f"answers {_stored(with_types(answered[1].result, answered[1].types), codec)}")
            with suppress(BadInput):
                self.trace.append(f"leaves the state {_shown(definition.shape.fields(main.value.state))}")
            if main.value.result is not None:
                self.trace.append(f"finishes with {_stored(main.value.result, result)}")
        else:
            self.trace.append(f"returns {_stored(main.value, result)}")


class _Replay(Execution):
    """Stops at the end of the code, so that it never goes on to a later generation."""

    trace: Sequence[str] = ()

    def _interpret(self, definition: WorkflowDefinition, generation: Generation) -> LiveInterpreter:
        code = _Traced(definition, generation, self._mailbox, None)
        self.trace = code.trace
        return code


class CheckedExecution(Execution):
    """Replays the run after each event, and tells `report` of any difference. With no `report`, it checks nothing.

    `stand_in` gives the step to execute in place of each.
    """

    def __init__(
        self,
        catalog: Catalog,
        max_attempts: int,
        head: Head,
        features: Container[str],
        *,
        public_url: str | None,
        stand_in: Callable[[StepDefinition], StepDefinition],
        steps: dict[CodeType, str],
        report: Callable[[NonDeterminism], None] | None,
    ) -> None:
        self._steps = steps
        super().__init__(catalog, max_attempts, head, features, public_url=public_url)
        self._stand_in = stand_in
        self._report = report
        self._journal: list[Entry] = []
        self._needs: Reference | FlowVersion | None = None
        self._loaded: dict[Reference | FlowVersion, bytes | None] = {}
        self._checked: tuple[object, int] = (None, 0)

    def handle(self, event: Event, now: int) -> Decision:
        if isinstance(event, Begin):
            self._journal = list(event.journal)
        elif isinstance(event, Loaded) and self._needs is not None:
            self._loaded[self._needs] = event.data
        with noticing_steps(self._steps):
            decision = super().handle(event, now)
        self._needs = decision.needs
        for call in decision.steps:
            call.step = self._stand_in(call.step)
        for entry in decision.entries:
            if isinstance(entry, Saved):
                self._journal.clear()
            self._journal.append(entry)
        code, (checked_code, checked) = self._code, self._checked
        spaced_out = code is checked_code and checked > _EVERY_STEP_UNTIL and self._summary.outcomes < 2 * checked
        if decision.entries and code is not None and code.main is not None and not spaced_out:
            self._check()
        return decision

    def _interpret(self, definition: WorkflowDefinition, generation: Generation) -> LiveInterpreter:
        return _Traced(definition, generation, self._mailbox, self._check)

    def _check(self) -> None:
        code = self._code
        if self._report is None or not isinstance(code, _Traced):
            return
        self._checked = (code, self._summary.outcomes)
        replay = _Replay(self._catalog, self.max_attempts, self.head, self._features, muted=True)
        now = code.generation.now
        decision = contained(replay, Begin([*self._journal, *self._summary.pending]), now)
        while decision.needs is not None:
            decision = contained(replay, Loaded(self._loaded[decision.needs]), now)
        again, parked = list(replay.trace), replay._parked
        contained(replay, Close(), now)
        if again == code.trace and parked is None:
            return
        differences = (pair for pair in zip_longest(code.trace, again, fillvalue="does nothing") if pair[0] != pair[1])
        if (difference := next(differences, None)) is None:
            what = f"  {parked}"
        else:
            live, replayed = _around_difference(*difference)
            what = f"  at first it  {live}\n  on replay it {replayed}"
        head = self.head
        self._report(NonDeterminism(f"{head.workflow} (run {head.run_id}) is not deterministic:\n{what}\n{_REMEDY}"))


def _stored(data: bytes, codec: Codec | None) -> str:
    """As it is read back, since a serializer that encrypts never writes the same twice."""
    with suppress(BadInput):
        if codec is not None:
            return _shown(codec.decode(data, types_of(data)))
    return data.decode()


def _shown(value: Any) -> str:
    if isinstance(value, StepDefinition):
        return value.name
    if value is ...:
        return "..."
    if (definition := definition_of(value)) is not None:
        return definition.name
    try:
        return msgspec.json.encode(value, enc_hook=_plain).decode()
    except (TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def _plain(value: object) -> object:
    """An object with no JSON form is compared by its type alone, because its repr may hold its address."""
    if is_bson(type(value)):
        return str(value)
    return dict(value) if isinstance(value, pydantic.BaseModel) else f"<{type(value).__name__}>"


def _around_difference(*texts: str) -> list[str]:
    first = next((index for index, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), 0)
    start = 0 if first < _SHOWN - 50 else first - 50
    return ["..." * bool(start) + text[start : start + _SHOWN] + "..." * (len(text) > start + _SHOWN) for text in texts]
