"""Finding every mistake in a flow, with its line and a suggestion."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jsonschema_rs

from headrace.flows import definition, limits
from headrace.flows.definition import Content
from headrace.flows.fields import fit_field, fit_input
from headrace.flows.literals import faults_in_literals
from headrace.flows.places import Path, place_of
from headrace.flows.reading import Document
from headrace.flows.row_rules import workspace_faults
from headrace.flows.schema import KINDS, ROW_KINDS, SCHEMA
from headrace.flows.step_rules import RULES
from headrace.flows.templates import Expression, Template
from headrace.flows.triggers import trigger_of
from headrace.flows.values import as_moment, as_seconds, kind_of
from headrace.model.durations import parse_rate
from headrace.model.errors import CodedError
from headrace.model.flows import FlowMistake, Offers
from headrace.model.setting_sources import nearest
from headrace.model.tags import check_tags

_MOST_MISTAKES = 200
_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package|namespace|return|var|void"
    "|while"
)
_FIELDS_OF = {"run": ("id", "workspace", "started"), "form": ("url",), "error": ("code", "message", "step")}
_ROW_CHANGE = ("worksheet", "row_id", "event", "row", "before", "workspace")
# What other languages and tools have, where the nearest spelling would mislead.
_INSTEAD_OF_KEY = {
    "when": "a step's condition is `if`",
    "name": "a step is named by `id`",
    **dict.fromkeys(("steps", "then", "else"), "to choose between lists of steps, use `switch`"),
}
_INSTEAD_OF_FUNCTION = {
    "len": "size(...)",
    "length": "size(...)",
    "str": "string(...)",
    "float": "double(...)",
    "now": "run.started",
    "includes": "`x in list`, or text.contains(x)",
    **dict.fromkeys(("upper", "toUpperCase"), "text.upperAscii()"),
    **dict.fromkeys(("lower", "toLowerCase"), "text.lowerAscii()"),
}
_INSTEAD_OF_WORD = {"True": "true", "False": "false", "None": "null", "nil": "null", "undefined": "null"}


@dataclass(frozen=True)
class Surroundings:
    """What a flow may name. Nothing is checked against a part that is None."""

    offers: Offers | None = None
    secrets: Collection[str] | None = None
    # The workspace's flows, each with the sub-processes that it starts.
    flows: Mapping[str, Collection[str]] | None = None


@dataclass
class _Sight:
    """The variables and the steps that an expression sees."""

    variables: frozenset[str]
    steps: set[str] = field(default_factory=set)

    def within(self, *variables: str) -> "_Sight":
        return _Sight(self.variables | set(variables), set(self.steps))


def check(document: Document, surroundings: Surroundings) -> list[FlowMistake]:
    """It needs the extra `flows`."""
    checker = _Checker(document, surroundings)
    checker.run()
    mistakes = dict.fromkeys([*document.mistakes, *checker.mistakes])
    return sorted(mistakes, key=lambda each: each.line or 0)[:_MOST_MISTAKES]


@cache
def _validator() -> Any:
    return jsonschema_rs.validator_for(SCHEMA)


class _Checker:
    def __init__(self, document: Document, surroundings: Surroundings) -> None:
        self._document = document
        self._around = surroundings
        self.mistakes: list[FlowMistake] = []
        # Parts of the wrong type, or that lack a key. Nothing more is asked of them.
        self._broken: set[Path] = set()
        self._ids: dict[str, Path] = {}
        self._unseen: list[tuple[Path, str]] = []
        self._literals: list[tuple[Path, str]] = []
        self._sub_processes: dict[str, Path] = {}
        self._count = 0
        # Those of the values whose fields are all known.
        self._fields_of: dict[tuple[str, ...], Collection[str]] = {(name,): each for name, each in _FIELDS_OF.items()}
        # Variables with a field that they are known to have.
        self._known_fields = {(name, field) for name, each in _FIELDS_OF.items() for field in each}

    def run(self) -> None:
        content = self._document.content
        for error in _validator().iter_errors(content):
            self._against_schema(error)
        if not isinstance(content, dict):
            return
        self._top(content)
        sight = _Sight(frozenset(("input", "steps", "errors", "run")))
        self._steps(content.get("steps"), ("steps",), sight, 1)
        self._template(content.get("result"), ("result",), sight)
        self._steps(content.get("on_failure"), ("on_failure",), sight.within("error"), 1)
        for path, name in self._unseen:
            where = "comes later, or is inside a loop or another branch"
            self._add(
                path,
                f"the step `{name}` {where}"
                if name in self._ids
                else f"no step has the id `{name}`{nearest(name, self._ids)}",
            )
        # A step's own rules say it better.
        reported = {each.place for each in self.mistakes}
        for path, message in self._literals:
            if place_of(path) not in reported:
                self._add(path, message)
        if self._count > limits.STEPS:
            self._add(("steps",), f"a flow may have {limits.STEPS} steps; move some to a sub-process")
        self._cycles(content.get("name"))

    def _add(self, path: Path, message: str) -> None:
        self.mistakes.append(FlowMistake(message, self._document.line_of(path), place_of(path)))

    @contextmanager
    def _at(self, *path: str | int) -> Iterator[None]:
        """Report what the product itself says of a value."""
        try:
            yield
        except ValueError as error:
            self._add(path, error.message if isinstance(error, CodedError) else str(error))

    def _is_sound(self, *path: str | int) -> bool:
        """Whether this part and all that is in it fit the schema."""
        return not any(each[: len(path)] == path for each in self._broken)

    def _against_schema(self, error: Any) -> None:
        schema: Any = SCHEMA
        for part in error.schema_path[:-1]:
            schema = schema[part]
        path, keyword = tuple(error.instance_path), error.schema_path[-1]
        self._broken.add(path)
        if keyword == "additionalProperties":
            for key in error.kind.as_dict()["unexpected"]:
                hint = nearest(key, schema["properties"]) or f"; the keys here are {', '.join(schema['properties'])}"
                if schema is SCHEMA["$defs"]["step"] and key in _INSTEAD_OF_KEY:
                    hint = f"; {_INSTEAD_OF_KEY[key]}"
                self._add((*path, key), f"`{key}` is not a key here{hint if schema['properties'] else ''}")
        elif keyword == "required":
            self._add(path, f"`{error.kind.as_dict()['property']}` is missing")
        elif keyword == "enum":
            self._add(path, f"this must be {schema['title']}{nearest(str(error.instance)[:100], schema['enum'])}")
        else:
            self._add(
                path, f"this must be {schema['title']}" + (f", not {kind_of(error.instance)}" * (keyword == "type"))
            )

    # The top

    def _top(self, content: Content) -> None:
        around, name = self._around, content.get("name")
        if isinstance(content.get("input"), dict):
            self._known_fields |= {("input", each) for each in content["input"]}
        if self._is_sound("trigger"):
            by_row = {kind.startswith("row") for kind, _, _ in definition.triggers_in(content)}
            self._known_fields |= {("input", each) for each in _ROW_CHANGE if True in by_row}
            if by_row == {True} and "batch" not in content:
                self._fields_of["input",] = _ROW_CHANGE
        is_new = around.flows is not None and isinstance(name, str) and name not in around.flows
        if is_new and around.offers and name in around.offers.taken:
            self._add(("name",), f"the app has a workflow named `{name}`; choose another name")
        if is_new and len(around.flows or ()) >= limits.FLOWS_A_WORKSPACE:
            self._add(("name",), f"a workspace may have {limits.FLOWS_A_WORKSPACE} flows; delete one first")
        makers: dict[str, Callable[[Any], object]] = {
            "lock": definition.lock_of,
            "debounce": definition.debounce_of,
            "batch": definition.batch_of,
            "rate": parse_rate,
            "deadline": _positive_seconds,
            "tags": lambda tags: check_tags(dict.fromkeys(tags, "text")),
        }
        for key in (key for key in makers if key in content and self._is_sound(key)):
            with self._at(key):
                makers[key](content[key])
            if key in ("lock", "debounce", "batch"):
                sight = _Sight(frozenset(("input", "run") if key == "lock" else ("input",)))
                self._template(content[key].get("key"), (key, "key"), sight)
        self._template(content.get("tags"), ("tags",), _Sight(frozenset(("input", "run"))))
        if self._is_sound("input"):
            self._fields(content.get("input", {}), ("input",))
        given = content.get("trigger")
        if isinstance(given, dict) or (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
            self._triggers(content)

    def _triggers(self, content: Content) -> None:
        webhooks = 0
        for kind, options, path in definition.triggers_in(content):
            if not isinstance(options, dict):
                continue
            self._worksheet(options, path)
            self._condition(options, "when", path, _Sight(frozenset(("row", "before", "event"))))
            if (webhooks := webhooks + (kind == "webhook")) > 1 and kind == "webhook":
                self._add(path, "a flow has one webhook at most")
            if kind.startswith("row") and "input" in content:
                self._add(("input",), "a row's trigger gives the flow its input; remove `input`")
            if self._is_sound(*path) and path[:-1] not in self._broken:
                with self._at(*path):
                    trigger_of(kind, options)
                    if kind == "cron" and self._is_sound("input"):
                        fit_input(content.get("input"), options.get("input"))

    def _fields(self, fields: Mapping[str, Any], path: Path) -> None:
        for name, each in fields.items():
            if "${{" in str([name, each]):
                self._add((*path, name), "a field is fixed, and can hold no ${{ }}")
            if (each["type"] == "choice") != ("options" in each):
                self._add((*path, name), "a field has `options` if, and only if, its type is choice")
            elif "default" in each:
                try:
                    fit_field(each, each["default"])
                except ValueError as error:
                    self._add((*path, name, "default"), f"the default {error}")

    # Steps

    def _steps(self, steps: Any, path: Path, sight: _Sight, depth: int) -> None:
        if depth > limits.NESTING:
            return self._add(path, f"steps may be nested {limits.NESTING} levels deep; move these to a sub-process")
        for index, step in enumerate(steps if isinstance(steps, list) else ()):
            self._count += 1
            if isinstance(step, dict) and self._count <= limits.STEPS:
                self._step(step, (*path, index), sight, depth)

    def _step(self, step: Content, path: Path, sight: _Sight, depth: int) -> None:
        kinds = [key for key in step if key in KINDS]
        if len(kinds) > 1:
            self._add(path, f"a step does one thing, and this has {' and '.join(kinds)}; begin the next with `- `")
        elif not kinds and path not in self._broken:
            self._add(path, f"a step needs one of {', '.join(KINDS)}")
        self._condition(step, "if", path, sight)
        for key, make in (("retry", definition.retry_of), ("timeout", _positive_seconds)):
            if key in step and self._is_sound(*path, key):
                with self._at(*path, key):
                    make(step[key])
        for kind in kinds:
            self._options(kind, step[kind], (*path, kind), sight, depth)
        if isinstance(name := step.get("id"), str):
            if _RESERVED.fullmatch(name):
                self._add((*path, "id"), f"`{name}` is a word of CEL's; choose another id")
            elif (first := self._ids.setdefault(name, path)) != path:
                self._add((*path, "id"), f"`{name}` is the id of {place_of(first)} too")
            sight.steps.add(name)
            self._known_fields |= {("steps", name), ("errors", name)}
            self._fields_of["errors", name] = ("code", "message")
            if kinds == ["http"]:
                self._fields_of["steps", name] = ("status", "headers", "text", "json")
            elif kinds == ["form"] and self._is_sound(*path, "form"):
                self._fields_of["steps", name] = step["form"].get("fields", ())

    def _options(self, kind: str, options: Any, path: Path, sight: _Sight, depth: int) -> None:
        if kind in ("set", "sleep", "stop") or isinstance(options, dict):
            self._template(definition.arguments_in(kind, options), path, sight, secrets=kind == "http")
        if isinstance(options, dict):
            self._names(kind, options, path)
        if kind != "set" and self._is_sound(*path):
            self._rules(kind, options, path)
        try:
            blocks = definition.blocks_in(kind, options, path)
        except (TypeError, KeyError, AttributeError):
            return
        inner = {"for_each": ("item", "index"), "while": ("index", "previous"), "form": ("form",)}.get(kind, ())
        before = sight.within(*inner)
        for steps, at, _, holder in blocks:
            own = before.within()
            self._condition(holder or {}, "when", at[:-1], own)
            self._steps(steps, at, own, depth + 1)
            if not inner:
                sight.steps |= own.steps

    def _names(self, kind: str, options: Content, path: Path) -> None:
        offers, flows = self._around.offers, self._around.flows
        if kind in ROW_KINDS:
            self._worksheet(options, path)
        elif kind == "call" and offers is not None:
            self._known(options.get("step"), offers.steps, (*path, "step"), "the app offers no step")
        elif kind == "flow" and isinstance(name := options.get("name"), str):
            self._sub_processes.setdefault(name, (*path, "name"))
            if offers is not None and flows is not None and name != self._document.content.get("name"):
                self._known(name, [*flows, *offers.workflows], (*path, "name"), "there is no flow or offered workflow")

    def _worksheet(self, options: Content, path: Path) -> None:
        if (offers := self._around.offers) is not None:
            self._known(options.get("worksheet"), offers.worksheets, (*path, "worksheet"), "there is no worksheet")

    def _known(self, name: object, known: Collection[str], path: Path, lack: str) -> None:
        if isinstance(name, str) and name not in known:
            listed = f"; there {'are' if known else 'are none'} {', '.join(sorted(known)[:10])}".rstrip()
            if not known and path[-1] in ("worksheet", "step"):
                listed += ", or no worker that has any has started yet"
            self._add(path, f"{lack} named `{name}`{nearest(name, known) or listed}")

    def _rules(self, kind: str, options: Any, path: Path) -> None:
        if kind == "sleep" and "${{" not in str(options):
            with self._at(*path):
                as_moment(options["until"]) if isinstance(options, dict) else as_seconds(options)
        elif kind == "form":
            self._fields(options.get("fields", {}), (*path, "fields"))
            if "timeout" in options:
                with self._at(*path, "timeout"):
                    _positive_seconds(options["timeout"])
        elif kind in ROW_KINDS and (offers := self._around.offers):
            own = dict(zip(offers.worksheets, offers.workspace_fields, strict=False)).get(options["worksheet"])
            for inner, message in workspace_faults(kind, options, own) if own else ():
                self._add((*path, *inner), message)
        if kind in RULES:
            for inner, message in RULES[kind](options):
                self._add((*path, *inner), message)

    def _cycles(self, own: object) -> None:
        flows = self._around.flows or {}
        for name, path in self._sub_processes.items():
            chains = {name: [name]}
            pending = [name]
            for each in pending:
                if each == own:
                    self._add(path, f"sub-processes may not form a cycle: {' > '.join([own, *chains[each]])}")
                    break
                for following in (other for other in flows.get(each, ()) if other not in chains):
                    chains[following] = [*chains[each], following]
                    pending.append(following)

    # Expressions

    def _condition(self, holder: Content, key: str, path: Path, sight: _Sight) -> None:
        if isinstance(text := holder.get(key), str | bool):
            if "${{" in str(text) and not re.fullmatch(r"\s*\$\{\{((?!\$\{\{).)*\}\}\s*", str(text), re.DOTALL):
                self._add((*path, key), f"`{key}` is one expression; write it with no ${{{{ }}}}")
            else:
                self._template(text, (*path, key), sight, Template.bare)

    def _template(
        self,
        value: Any,
        path: Path,
        sight: _Sight,
        make: Callable[[Any, Path], Template] = Template,
        secrets: bool = False,
    ) -> None:
        try:
            template = make(value, path)
        except ValueError as error:
            return self._add(error.args[1], error.args[0])
        if make is Template:
            self._literals += faults_in_literals(value, path, self._known_fields)
        for name, at in template.secrets:
            if not secrets:
                self._add(at, "a secret may stand only inside `http`")
            elif self._around.secrets is not None:
                self._known(name, self._around.secrets, at, "the workspace has no secret")
        for expression in template.expressions:
            with self._at(*expression.path):
                self._expression(expression, sight)

    def _expression(self, expression: Expression, sight: _Sight) -> None:
        from headrace.flows.cel_programs import TYPE_NAMES, check_constants, program, unknown_functions

        text, path = expression.text, expression.path
        if not text:
            raise ValueError("the expression is empty")
        try:
            reads = program(text).reads
        except ValueError as error:
            if re.search("[\u2018\u2019\u201c\u201d]", text) and "character" in str(error):
                raise ValueError(f"not valid CEL: {error}; use straight quotes, not curly ones") from None
            words = re.search(r"\s(and|or|not)\s|[^=!<>]=[^=]|[=!]==|<>", re.sub(r"""(["']).*?\1""", "", f" {text} "))
            raise ValueError(f"not valid CEL: {error}" + "; CEL writes ==, &&, || and !" * bool(words)) from None
        with self._at(*path):
            check_constants(text)
        for name in unknown_functions(text):
            instead = _INSTEAD_OF_FUNCTION.get(name)
            self._add(path, f"there is no function `{name}`" + f"; CEL writes {instead}" * bool(instead))
        for variable, *names in reads:
            if variable == "secrets":
                self._add(path, "a secret stands alone, as ${{ secrets.NAME }}, and only inside `http`")
            elif variable not in sight.variables and variable not in TYPE_NAMES:
                self._add(path, f"`{variable}` is not known here{self._hint(variable, sight)}")
            elif names and variable in ("steps", "errors") and names[0] not in sight.steps:
                self._unseen.append((path, names[0]))
            else:
                for depth, name in enumerate(names[:2]):
                    if (fields := self._fields_of.get(holder := (variable, *names[:depth]))) is not None:
                        self._known(name, fields, path, f"`{'.'.join(holder)}` has no field")

    def _hint(self, variable: str, sight: _Sight) -> str:
        if variable in _INSTEAD_OF_WORD:
            return f"; CEL writes {_INSTEAD_OF_WORD[variable]}"
        if variable in sight.steps:
            return f"; did you mean steps.{variable}?"
        if "input" in sight.variables and ("input", variable) in self._known_fields:
            return f"; did you mean input.{variable}?"
        listed = f"; there are {', '.join(sorted(sight.variables))}, and text needs quotes"
        return nearest(variable, sight.variables) or listed


def _positive_seconds(value: Any) -> None:
    if not as_seconds(value):
        raise ValueError("this must be longer than zero")
