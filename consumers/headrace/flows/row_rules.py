"""What the schema cannot say of a row step: the fields that it may name, and the grammar of `where`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from headrace.flows.places import Path
from headrace.flows.schema import ROW_KINDS
from headrace.flows.values import kind_of
from headrace.model.setting_sources import nearest

Faults = Iterator[tuple[Path, str]]
CAUSE = "_cause"
ANY_OF = "any_of"
COMPARISONS = ("gt", "gte", "lt", "lte")
OPERATORS = ("eq", "ne", *COMPARISONS, "in", "not_in", "exists", "contains", "starts_with")
MOST_CHOICES = 1000
_MOST_TEXT = 1000
_MOST_ORDER = 5
_MOST_CONDITIONS = 50
_MOST_DEPTH = 20


def is_choice(name: str, written: Any) -> bool:
    return name == ANY_OF and not isinstance(written, dict)


def order_of(options: Mapping[str, Any]) -> list[tuple[str, int]]:
    given = options.get("order", [])
    names = [each.strip() for each in ([given] if isinstance(given, str) else given)]
    return [(name.removeprefix("-"), -1 if name.startswith("-") else 1) for name in names]


def operand_fault(operator: str, value: Any) -> str | None:
    """It is asked of a literal at publishing, and of every value as the step runs."""
    if operator in ("in", "not_in"):
        if not isinstance(value, list):
            return f"`{operator}` needs a list, not {kind_of(value)}"
        if len(value) > MOST_CHOICES or any(isinstance(each, dict | list) for each in value):
            return f"`{operator}` takes up to {MOST_CHOICES:,} values, and no map or list among them"
    elif operator == "exists" and not isinstance(value, bool):
        return f"`exists` needs true or false, not {kind_of(value)}"
    elif operator in ("contains", "starts_with") and not (isinstance(value, str) and len(value) <= _MOST_TEXT):
        return f"`{operator}` needs text of up to {_MOST_TEXT:,} characters, and this is {kind_of(value)}"
    elif operator in COMPARISONS and (value is None or isinstance(value, dict | list)):
        return f"`{operator}` cannot compare with {kind_of(value)}"
    return None


def workspace_faults(kind: str, options: Mapping[str, Any], workspace_field: str) -> Faults:
    for path, name in _written(kind, options):
        if _overlap(name, workspace_field):
            yield path, f"`{name}` cannot be written, since `{workspace_field}` holds the row's workspace"


def _written(kind: str, options: Mapping[str, Any]) -> list[tuple[Path, str]]:
    """An upsert's `where` goes into the row that it creates."""
    keys = ("where", "set", "add") if kind == "upsert_row" else ("set", "add")
    return [((key, name), name) for key in keys if isinstance(options.get(key), dict) for name in options[key]]


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _is_computed(value: Any) -> bool:
    return isinstance(value, str) and "${{" in value


def _field(name: str, path: Path) -> Faults:
    parts = name.split(".")
    if "${{" in name:
        yield path, "a field's name is written out; it cannot be computed"
    elif "\0" in name or len(parts) > _MOST_DEPTH or any(not part or part.startswith("$") for part in parts):
        yield path, f"`{name}` is not a field; write it like stage or address.city, with no leading $"


def _where(where: Mapping[str, Any], path: Path) -> Faults:
    for name, condition in where.items():
        at = (*path, name)
        if is_choice(name, condition):
            if len(path) > 1:
                yield at, f"`{ANY_OF}` cannot stand inside another"
            elif not (condition and isinstance(condition, list) and all(isinstance(e, dict) and e for e in condition)):
                yield at, f"`{ANY_OF}` is a list of conditions, such as [{{stage: won}}, {{amount: {{gt: 100}}}}]"
            else:
                for index, each in enumerate(condition):
                    yield from _where(each, (*at, index))
        elif name in ("$or", "or") and isinstance(condition, list):
            yield at, f"alternatives are written `{ANY_OF}`"
        else:
            yield from _field(name, at)
            if isinstance(condition, dict):
                yield from _operators(name, condition, at)


def _operators(field: str, condition: Mapping[str, Any], path: Path) -> Faults:
    listed = f"there are {', '.join(OPERATORS)}"
    if not condition:
        yield path, f"this needs an operator; {listed}"
    for name, value in condition.items():
        if name not in OPERATORS:
            hint = nearest(name.lstrip("$"), OPERATORS) or f"; {listed}, and an inner field is written {field}.{name}"
            yield (*path, name), f"`{name}` is not an operator{hint}"
        elif not _is_computed(value) and (fault := operand_fault(name, value)):
            yield (*path, name), fault


def _conditions_in(where: Mapping[str, Any]) -> int:
    choices = where.get(ANY_OF)
    return len(where) + sum(len(each) for each in (choices if isinstance(choices, list) else ()) if type(each) is dict)


def _find(options: Mapping[str, Any]) -> Faults:
    where, order = options.get("where", {}), order_of(options)
    yield from _where(where, ("where",))
    if _conditions_in(where) > _MOST_CONDITIONS:
        yield ("where",), f"`where` may have {_MOST_CONDITIONS} conditions"
    for name, _ in order:
        yield from _field(name, ("order",))
        if name.lower().endswith((" desc", " asc")) or "," in name:
            yield ("order",), "write an order like -amount, for the largest first, or [stage, -amount]"
    if len(order) > _MOST_ORDER or len(dict(order)) < len(order):
        yield ("order",), f"an order has up to {_MOST_ORDER} fields, each once"


def _write(kind: str, options: Mapping[str, Any]) -> Faults:
    written = _written(kind, options)
    if kind == "update_row" and not written:
        yield (), "`update_row` needs `set` or `add`"
    for path, name in written:
        yield from _field(name, path)
        if (top := name.partition(".")[0]) in ("_id", CAUSE):
            yield path, f"`{top}` cannot be written" + "; update_row finds a row by its id" * (path == ("where", "_id"))
    # Whatever overlaps a name follows it directly in this order.
    ordered = sorted(written, key=lambda each: each[1].split("."))
    for (first, one), (path, other) in pairwise(ordered):
        if _overlap(one, other):
            yield path, f"`{other}` is written twice: here, and as `{one}` in `{first[0]}`"
    for name, amount in options.get("add", {}).items():
        if not _is_computed(amount) and type(amount) not in (int, float):
            yield ("add", name), f"`add` needs a number, not {kind_of(amount)}"
    for name, value in options.get("where", {}).items():
        if isinstance(value, dict) or is_choice(name, value):
            yield ("where", name), "an upsert's `where` has plain values, since a new row is given them"


RULES: dict[str, Callable[[Any], Faults]] = {
    kind: _find if kind == "find_rows" else partial(_write, kind) for kind in ROW_KINDS
}
