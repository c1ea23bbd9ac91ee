"""A flow that has passed its checks, ready to be interpreted."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from headrace.flows.fields import Fields
from headrace.flows.places import Path, place_of
from headrace.flows.schema import KINDS
from headrace.flows.templates import Template
from headrace.flows.values import as_seconds
from headrace.model.durations import to_ms
from headrace.sdk.groups import Batch, Debounce
from headrace.sdk.locks import Lock
from headrace.sdk.steps import Retry

Content = Mapping[str, Any]
# The keys of each kind that hold no templates.
_FIXED = {
    "call": ("step",),
    "http": ("method", "accept"),
    "for_each": ("steps", "concurrency"),
    "form": ("fields", "notify", "timeout"),
    "flow": ("name", "wait"),
}
_SHORTEST_RETRY_SECONDS = 0.1


class Block:
    """Steps in order: a flow's own, a case, a branch, a loop's round, or a form's `notify`."""

    __slots__ = ("name", "steps", "when")

    def __init__(self, steps: list[Content], path: Path, name: str = "", when: Template | None = None) -> None:
        self.steps = [Step(each, (*path, index)) for index, each in enumerate(steps)]
        self.name = name
        self.when = when

    def walk(self) -> Iterator["Step"]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


class Step:
    """`options` is what the document has under its kind, and `arguments` the part of that which may hold `${{ }}`."""

    __slots__ = (
        "arguments",
        "blocks",
        "condition",
        "continues",
        "id",
        "kind",
        "options",
        "path",
        "place",
        "retry",
        "timeout_seconds",
    )

    def __init__(self, content: Content, path: Path) -> None:
        self.path, self.place = path, place_of(path)
        self.id: str | None = content.get("id")
        self.kind = kind = next(name for name in content if name in KINDS)
        options = content[kind]
        self.options: Any = _with_counts(options) if kind in ("for_each", "while", "find_rows") else options
        self.condition = condition_in(content, "if", path)
        self.continues: bool = content.get("continue_on_error", False)
        self.retry = retry_of(content["retry"]) if "retry" in content else None
        self.timeout_seconds = as_seconds(content["timeout"]) if "timeout" in content else None
        self.blocks = [
            Block(steps, at, name, condition_in(holder or {}, "when", at[:-1]))
            for steps, at, name, holder in blocks_in(kind, options, (*path, kind))
        ]
        self.arguments = Template(arguments_in(kind, options), (*path, kind))

    @property
    def label(self) -> str:
        return self.id or self.place


def condition_in(holder: Content, key: str, path: Path) -> Template | None:
    return Template.bare(holder[key], (*path, key)) if key in holder else None


def arguments_in(kind: str, options: Any) -> Any:
    if kind in ("switch", "parallel", "while"):
        return None
    fixed = ("worksheet", "order", "limit") if "_row" in kind else _FIXED.get(kind)
    return {key: value for key, value in options.items() if key not in fixed} if fixed else options


def blocks_in(kind: str, options: Any, path: Path) -> list[tuple[list[Content], Path, str, Content | None]]:
    """The lists of steps within a step, each with its path, its name and the map that may have its `when`."""
    if kind == "switch":
        return [(case["steps"], (*path, index, "steps"), "", case) for index, case in enumerate(options)]
    if kind == "parallel":
        return [(steps, (*path, name), name, None) for name, steps in options.items()]
    if kind in ("for_each", "while"):
        return [(options["steps"], (*path, "steps"), "", options)]
    return [(options["notify"], (*path, "notify"), "", None)] if kind == "form" and "notify" in options else []


def _with_counts(options: Content) -> dict[str, Any]:
    """To a JSON Schema, 1e3 and 3.0 are whole numbers."""
    counts = ("concurrency", "max", "limit", "max_attempts", "max_size")
    return {name: int(value) if name in counts else value for name, value in options.items()}


def retry_of(options: Content) -> Retry:
    delays = {name: max(as_seconds(options[name]), _SHORTEST_RETRY_SECONDS) for name in options if "delay" in name}
    return Retry(**{**_with_counts(options), **delays})


def _with_seconds(options: Content) -> dict[str, Any]:
    durations = ("period", "max_wait", "max_hold")
    seconds = {name: as_seconds(value) for name, value in options.items() if name in durations}
    return _with_counts(options) | seconds | {"key": None}


def lock_of(options: Content) -> Lock:
    return Lock(**_with_seconds(options))


def debounce_of(options: Content) -> Debounce:
    return Debounce(**_with_seconds(options))


def batch_of(options: Content) -> Batch:
    return Batch(**_with_seconds(options))


def triggers_in(content: Content) -> list[tuple[str, dict[str, Any], Path]]:
    """Each trigger's kind, options and path."""
    given = content.get("trigger", [])
    listed = [(given, ("trigger",))] if isinstance(given, dict) else [(e, ("trigger", n)) for n, e in enumerate(given)]
    return [
        (kind, {"expression": options} if isinstance(options, str) else options or {}, (*path, kind))
        for each, path in listed
        for kind, options in each.items()
    ]


class Flow:
    def __init__(self, content: Content) -> None:
        self.name: str = content["name"]
        self.fields: Fields | None = content.get("input")
        self.is_batch = "batch" in content
        self.lock = lock_of(content["lock"]) if "lock" in content else None
        self.lock_key = Template(content.get("lock", {}).get("key"), ("lock", "key"))
        self.deadline_ms = to_ms(as_seconds(content["deadline"])) if "deadline" in content else None
        self.tags = Template(content["tags"], ("tags",)) if "tags" in content else None
        self.steps = Block(content["steps"], ("steps",))
        self.on_failure = Block(content.get("on_failure", []), ("on_failure",))
        self.result = Template(content.get("result"), ("result",))
        every = [*self.steps.walk(), *self.on_failure.walk()]
        self.size = len(every)
        self.ids = dict.fromkeys(step.id for step in every if step.id)
        self.sub_processes = sorted({step.options["name"] for step in every if step.kind == "flow"})


class Outline(Struct, omit_defaults=True, gc=False):
    """What is needed of a flow before it has a run. Workers hold this much of many flows."""

    # Each is a kind and its options.
    triggers: list[tuple[str, dict[str, Any]]] = []
    description: str = ""
    has_lock: bool = False
    rate: str | None = None
    debounce: dict[str, Any] | None = None
    batch: dict[str, Any] | None = None
    # Only with a debounce or a batch, which check each start.
    fields: dict[str, Any] | None = None
    sub_processes: list[str] = []

    @classmethod
    def of(cls, content: Content) -> "Outline":
        debounce, batch = content.get("debounce"), content.get("batch")
        return cls(
            [(kind, options) for kind, options, _ in triggers_in(content)],
            content.get("description", ""),
            "lock" in content,
            content.get("rate"),
            debounce,
            batch,
            content.get("input") if debounce is not None or batch is not None else None,
            Flow(content).sub_processes,
        )


decode_outline = msgspec.json.Decoder(Outline).decode
