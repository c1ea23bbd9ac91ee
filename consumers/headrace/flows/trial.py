"""A trial: a draft runs on sample values, with stand-ins for all that acts or waits.

Expressions are evaluated on the spot, so it belongs in a process whose time and memory are limited.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from headrace.flows import expressions
from headrace.flows.checking import Surroundings, check
from headrace.flows.definition import Flow, Step
from headrace.flows.fields import fit_field, misfits
from headrace.flows.interpreter import FlowRun, Visit, Work
from headrace.flows.paths import ACTING, ShownValue, StepPath, path_of, shown_value
from headrace.flows.places import Path
from headrace.flows.reading import Source, read
from headrace.flows.values import as_text
from headrace.model.errors import BadInput, Code, CodedError, StepFailed
from headrace.model.flows import InvalidFlow
from headrace.model.runs import Failure
from headrace.model.setting_sources import nearest
from headrace.sdk.locks import Lock

_ID = "trial"
_FORM_URL = "https://trial.invalid/form"
_TYPES = {"$date": "datetime", "$numberDecimal": "decimal"}
_ANSWERS = {"text": "text", "boolean": True, "list": [], "object": {}}


class Samples(Struct):
    """`steps` has values and `errors` has messages, each by a step's id or, if it has none, its place."""

    input: Any = None
    steps: dict[str, Any] = {}
    errors: dict[str, str] = {}


class Trial(Struct):
    """What a draft did. `assumed` names the steps whose value was made up, for want of a sample."""

    status: Literal["COMPLETED", "FAILED"]
    result: ShownValue | None
    error: Failure | None
    steps: list[StepPath]
    assumed: list[str]
    document: dict[str, Any]


def try_flow(source: Source, samples: Samples, workspace: str, now: datetime) -> Trial:
    """Raises InvalidFlow, and BadInput for samples that do not fit. What the draft names need not exist yet."""
    document = read(source)
    if mistakes := check(document, Surroundings()):
        raise InvalidFlow(mistakes)
    flow = Flow(document.content)
    samples = Samples(
        _typed(samples.input), {label: _typed(each) for label, each in samples.steps.items()}, samples.errors
    )
    _check_samples(flow, samples, now)
    host = _StandIns(samples, now)
    visits: list[Visit] = []
    result = error = None
    try:
        FlowRun(flow, host, {"id": _ID, "workspace": workspace, "started": now}, visits)(samples.input).send(None)
    except StopIteration as end:
        result = shown_value(end.value)
    except CodedError as failure:
        error = Failure(failure.code, failure.message)
    status: Literal["COMPLETED", "FAILED"] = "FAILED" if error else "COMPLETED"
    return Trial(status, result, error, path_of(visits), list(host.assumed), document.content)


def _typed(value: Any) -> Any:
    """JSON has no dates or decimals, so a sample writes them as MongoDB's Extended JSON does."""
    if not isinstance(value, dict):
        return list(map(_typed, value)) if isinstance(value, list) else value
    if len(value) != 1 or (mark := next(iter(value))) not in _TYPES:
        return {key: _typed(item) for key, item in value.items()}
    try:
        return fit_field({"type": _TYPES[mark]}, value[mark])
    except ValueError as error:
        raise BadInput(Code.INVALID_INPUT, f"`{mark}` in a sample {error}") from None


def _check_samples(flow: Flow, samples: Samples, now: datetime) -> None:
    steps = {step.label: step for step in (*flow.steps.walk(), *flow.on_failure.walk())}
    for label in (*samples.steps, *samples.errors):
        if (step := steps.get(label)) is None:
            raise _misfit(label, f"no step has that id{nearest(label[:100], steps)}")
        if step.kind not in ACTING:
            raise _misfit(label, f"a `{step.kind}` step is really taken, so it takes no sample")
        if label not in samples.steps or step.kind not in ("http", "form"):
            continue
        if not isinstance(sample := samples.steps[label], dict):
            raise _misfit(label, "it must be a map of " + ("answers" if step.kind == "form" else "status, json, ..."))
        if step.kind == "form":
            _answers(step, sample, now)
        elif not sample.keys() <= {"status", "headers", "text", "json"}:
            raise _misfit(label, "its keys are status, headers, text and json; put the body under `json`")
        elif type(sample.get("status", 200)) is not int:
            raise _misfit(label, "`status` must be a whole number")


def _misfit(label: str, why: str) -> BadInput:
    return BadInput(Code.INVALID_INPUT, f"the sample for `{label[:100]}`: {why}")


def _answers(step: Step, given: Mapping[str, Any], now: datetime) -> dict[str, Any]:
    fields = step.options.get("fields", {})
    usual = _ANSWERS | {"date": now.date(), "datetime": now}
    made_up = {
        name: field["options"][0] if "options" in field else usual.get(field["type"], 1)
        for name, field in fields.items()
        if field.get("required", True) and "default" not in field
    }
    values, faults = misfits(fields, {**made_up, **given})
    faults |= {name[:100]: f"is not a field{nearest(name[:100], fields)}" for name in given if name not in fields}
    if faults:
        raise _misfit(step.label, "; ".join(f"`{name}` {fault}" for name, fault in faults.items()))
    return values


class _StandIns:
    """None of its methods waits: branches take turns, a sleep ends at once, and no timeout passes."""

    def __init__(self, samples: Samples, now: datetime) -> None:
        self._samples = samples
        self._now = now
        self.assumed: dict[str, None] = {}

    def _sample(self, step: Step, otherwise: Any) -> Any:
        if (message := self._samples.errors.get(step.label)) is not None:
            raise StepFailed(Code.STEP_TIMEOUT if step.kind == "form" else Code.STEP_FAILED, message)
        if step.label not in self._samples.steps:
            self.assumed[step.label] = None
        return self._samples.steps.get(step.label, otherwise)

    async def evaluate(self, texts: Sequence[str], scope: expressions.Scope, path: Path) -> list[Any]:
        return expressions.evaluate(texts, scope)

    async def begin(self, step: Step, spent_bytes: int) -> bool:
        return True

    async def act(self, step: Step, arguments: dict[str, Any]) -> Any:
        if step.kind == "http":
            return _response(step, self._sample(step, {}))
        row = {"_id": arguments.get("id", _ID), **arguments.get("set", {})}
        return self._sample(step, {"call": None, "find_rows": []}.get(step.kind, row))

    async def sub_process(self, step: Step, input: Any) -> Any:
        return self._sample(step, None if step.options.get("wait", True) else _ID)

    async def form(self, step: Step, arguments: dict[str, Any], notify: Callable[[str], Work]) -> Any:
        await notify(_FORM_URL)
        return _answers(step, self._sample(step, {}), self._now)

    async def sleep(self, until: float | datetime) -> None:
        pass

    async def all(self, branches: Sequence[Work]) -> list[Any]:
        try:
            return [await branch for branch in branches]
        finally:
            for branch in branches:
                branch.close()

    async def within(self, seconds: float, work: Work) -> tuple[bool, Any]:
        return True, await work

    def locked(self, key: str, lock: Lock) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def tag(self, tags: dict[str, str]) -> None:
        pass


def _response(step: Step, sample: dict[str, Any]) -> dict[str, Any]:
    response: dict[str, Any] = {
        "status": 200,
        "headers": {},
        "text": as_text(sample.get("json")),
        "json": None,
    } | sample
    if response["status"] >= 400 and response["status"] not in step.options.get("accept", ()):
        raise StepFailed(Code.STEP_FAILED, f"the sample for {step.label} has the status {response['status']}")
    return response
