"""The path that a run or a trial took through its flow, cut to a size that a page can show."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct

from headrace.flows.definition import Block, Flow
from headrace.flows.interpreter import Visit
from headrace.flows.schema import ROW_KINDS
from headrace.flows.templates import Secret, WithSecrets
from headrace.model import payloads
from headrace.model.runs import Failure

# The kinds of step that reach outside the flow.
ACTING = ("call", "http", "form", "flow", *ROW_KINDS)
_VISITS, _VISITS_A_STEP = 500, 20
_BYTES, _BYTES_A_VALUE = 1_000_000, 20_000
_MESSAGE_CHARACTERS = 1000


class ShownValue(Struct, omit_defaults=True):
    """A value or, if it is too large, the start of its JSON as `preview`."""

    value: Raw
    preview: str | None = None


class StepVisit(Struct):
    """One time that a step was reached. `rounds` has the index of each loop around it.

    `status` is running, completed, skipped, failed or cancelled. Values that the caller may not see are null.
    """

    rounds: tuple[int, ...]
    status: str
    arguments: ShownValue | None
    result: ShownValue | None
    error: Failure | None


class StepPath(Struct):
    """A step that was reached. `counts` has all of its visits by status, and `visits` may have only some."""

    place: str
    id: str | None
    kind: str
    counts: dict[str, int]
    visits: list[StepVisit]


def path_of(visits: Sequence[Visit], *, in_full: bool = True) -> list[StepPath]:
    """The steps in the order in which they were first reached.

    Unless it is `in_full`, it has no arguments, only the results of steps that act, and no values from a `notify`.
    """
    by_place: dict[str, list[Visit]] = {}
    for visit in visits:
        by_place.setdefault(visit.step.place, []).append(visit)
    most = min(_VISITS_A_STEP, _VISITS // max(len(by_place), 1))
    kept = {place: _some_of(each, most) for place, each in by_place.items()}
    most_bytes = min(_BYTES_A_VALUE, _BYTES // max(2 * sum(map(len, kept.values())), 1))
    path = []
    for place, every in by_place.items():
        counts: dict[str, int] = {}
        for visit in every:
            counts[visit.status] = counts.get(visit.status, 0) + 1
        shown = [_shown_visit(visit, most_bytes, in_full) for visit in kept[place]]
        path.append(StepPath(place, every[0].step.id, every[0].step.kind, counts, shown))
    return path


def shape_of(flow: Flow) -> dict[str, Any]:
    """A document with the ids, kinds and nesting of a flow's steps, and none of their options."""
    return {"name": flow.name, "steps": _shapes(flow.steps), "on_failure": _shapes(flow.on_failure)}


def _shapes(block: Block) -> list[dict[str, Any]]:
    shapes = []
    for step in block.steps:
        inner: Any
        if step.kind == "switch":
            inner = [{"steps": _shapes(case)} | ({"when": ""} if case.when else {}) for case in step.blocks]
        elif step.kind == "parallel":
            inner = {branch.name: _shapes(branch) for branch in step.blocks}
        else:
            inner = {"notify" if step.kind == "form" else "steps": _shapes(each) for each in step.blocks}
        shapes.append({"id": step.id, step.kind: inner or None})
    return shapes


def shown_value(value: Any, most_bytes: int = _BYTES_A_VALUE) -> ShownValue:
    data = payloads.encode(value, "the value", large=True)
    if len(data) <= most_bytes:
        return ShownValue(Raw(data))
    return ShownValue(Raw(payloads.NULL), data[:most_bytes].decode(errors="ignore"))


def _some_of(visits: list[Visit], most: int) -> list[Visit]:
    """The last, then those that did not go well, then the first."""
    last = len(visits) - 1
    ranked = sorted(range(last + 1), key=lambda n: (n != last, visits[n].status in ("completed", "skipped")))
    return [visits[n] for n in sorted(ranked[:most])]


def _shown_visit(visit: Visit, most_bytes: int, in_full: bool) -> StepVisit:
    step, error = visit.step, visit.error
    arguments = _naming_secrets(visit.arguments) if step.arguments.secrets else visit.arguments
    may_see = in_full or (step.kind in ACTING and ".form.notify[" not in step.place)
    has_arguments = in_full and arguments is not None and step.kind != "set"
    has_result = may_see and visit.status == "completed" and step.kind not in ("sleep", "stop")
    return StepVisit(
        visit.rounds,
        visit.status,
        shown_value(arguments, most_bytes) if has_arguments else None,
        shown_value(visit.value, most_bytes) if has_result else None,
        error and Failure(error.code, error.message[:_MESSAGE_CHARACTERS]),
    )


def _naming_secrets(value: Any) -> Any:
    if isinstance(value, WithSecrets):
        return "".join(f"${{{{ secrets.{part.name} }}}}" if isinstance(part, Secret) else part for part in value.parts)
    if isinstance(value, dict):
        return {key: _naming_secrets(item) for key, item in value.items()}
    return list(map(_naming_secrets, value)) if isinstance(value, list) else value
