"""The MongoDB filters of row steps. Only what the flow's author wrote is an operator or a field; the rest is data."""

import re
from collections.abc import Mapping
from typing import Any

from bson import Code, Regex

from headrace.flows.row_rules import COMPARISONS, is_choice, operand_fault
from headrace.flows.row_values import forms_of, id_forms
from headrace.flows.values import kind_of

Filter = dict[str, Any]
# The double 7.0 equals 7, and no row event would put it in the workspace `7`.
_WORKSPACE_TYPES = ["string", "objectId", "int", "long", "binData"]


def within(workspace: str, field: str) -> Filter:
    """The rows whose events are this workspace's. A filter looks into arrays, so those are ruled out."""
    parts = field.split(".")
    no_array = {"$not": {"$type": ["array"]}}
    parents = {".".join(parts[:depth]): no_array for depth in range(1, len(parts))}
    return {**parents, field: {"$in": id_forms(workspace), "$type": _WORKSPACE_TYPES, **no_array}}


def with_id(id: Any) -> Filter:
    """Raises ValueError."""
    if id is None or isinstance(id, list | bool):
        raise ValueError(f"`id` is {kind_of(id)}, and not a row's id")
    return equal("_id", id)


def equal(field: str, value: Any) -> Filter:
    forms = _forms(value, field)
    return {field: {"$in": forms} if len(forms) > 1 else {"$eq": forms[0]}}


def matching(written: Mapping[str, Any], filled: Mapping[str, Any]) -> list[Filter]:
    """The filters of a `where`, as it is in the document and with its values filled in. Raises ValueError."""
    filters: list[Filter] = []
    for name, condition in written.items():
        given = filled[name]
        if is_choice(name, condition):
            filters.append({"$or": [{"$and": matching(*each)} for each in zip(condition, given, strict=True)]})
            continue
        try:
            operands = given if isinstance(condition, dict) else {"eq": given}
            filters += [_condition(name, *each) for each in operands.items()]
        except ValueError as error:
            raise ValueError(f"where.{name}: {error}") from None
    return filters


def _condition(field: str, operator: str, value: Any) -> Filter:
    if fault := operand_fault(operator, value):
        raise ValueError(fault)
    if operator in COMPARISONS:
        return {"$or": [{field: {f"${operator}": form}} for form in _forms(value, field)]}
    match operator:
        case "eq":
            return equal(field, value)
        case "in":
            return {field: {"$in": [form for each in value for form in _forms(each, field)]}}
        case "ne" | "not_in":
            return {"$nor": [_condition(field, "eq" if operator == "ne" else "in", value)]}
        case "exists":
            return {"$nor": [equal(field, None)]} if value else equal(field, None)
    text = re.escape(value).replace("\0", r"\x00")
    return {field: {"$regex": f"(?i){text}" if operator == "contains" else f"^{text}"}}


def _forms(value: Any, field: str) -> list[Any]:
    if isinstance(value, Regex | Code):
        raise ValueError("a filter cannot hold a regular expression or code")
    return forms_of(value, field)
