"""The fields of a flow's input or of a form, and fitting values to them."""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Annotated, Any

import pydantic

from headrace.flows.values import as_moment, kind_of
from headrace.model.errors import BadInput, Code

Fields = Mapping[str, Mapping[str, Any]]
_HINTS: dict[str, tuple[Any, str]] = {
    "text": (pydantic.StrictStr, "text"),
    "integer": (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)], "a whole number"),
    "number": (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)] | pydantic.FiniteFloat, "a number"),
    "decimal": (Annotated[Decimal, pydantic.Field(max_digits=34)], "a number such as 12.50"),
    "boolean": (bool, "true or false"),
    "date": (date, "a date such as 2030-12-31"),
    "datetime": (datetime, "a time such as 2030-12-31T09:00:00Z"),
    "choice": (pydantic.StrictStr, "one of its options"),
    "list": (list, "a list"),
    "object": (dict, "a map"),
}
_STRANGERS_NAMED = 5
# The library would read it as seconds since 1970.
_BARE_NUMBER = re.compile(r"[-+0-9][0-9.]*")


@cache
def _validator(kind: str) -> Callable[[Any], Any]:
    return pydantic.TypeAdapter(_HINTS[kind][0]).validate_python


def fit_field(field: Mapping[str, Any], value: Any) -> Any:
    """Text is converted, as it comes from a form or a CSV file. Raises ValueError, which completes the field's name."""
    kind = field["type"]
    if value is None or (value == "" and kind != "text"):
        value = field.get("default")
    if value is None:
        if field.get("required", True):
            raise ValueError("is missing")
        return None
    try:
        if isinstance(value, bool) and kind != "boolean":
            raise ValueError
        if kind in ("date", "datetime") and isinstance(value, str) and _BARE_NUMBER.fullmatch(value):
            raise ValueError
        value = _validator(kind)(value)
        if kind == "choice" and value not in field.get("options", ()):
            raise ValueError
        return as_moment(value) if kind in ("date", "datetime") else value
    except (ValueError, OverflowError):
        wanted = f"one of {', '.join(field.get('options', ()))}" if kind == "choice" else _HINTS[kind][1]
        raise ValueError(f"must be {wanted}") from None


def misfits(fields: Fields, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that fit, and by field what is wrong with the others."""
    values, faults = {}, {}
    for name, field in fields.items():
        try:
            values[name] = fit_field(field, given.get(name))
        except ValueError as error:
            faults[name] = str(error)
    return values, faults


def fit_answers(fields: Fields, given: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """As `misfits`, for a form: blank text is no answer, and a key that is no field is a mistake."""
    filled = {name: value for name, value in given.items() if not isinstance(value, str) or value.strip()}
    values, faults = misfits(fields, filled)
    strangers = islice((name for name in given if name not in fields), _STRANGERS_NAMED)
    return values, faults | {str(name)[:100]: "is not a field of this form" for name in strangers}


def fit_input(fields: Fields | None, given: Any) -> Any:
    """Keys that are no fields are kept as they are. Raises BadInput."""
    if fields is None:
        return given
    if not isinstance(given := {} if given is None else given, dict):
        raise BadInput(Code.INVALID_INPUT, f"the flow's input must be a map of fields, not {kind_of(given)}")
    values, faults = misfits(fields, given)
    if faults:
        wrong = "; ".join(f"`{name}` {fault}" for name, fault in faults.items())
        raise BadInput(Code.INVALID_INPUT, f"the flow's input is not valid: {wrong}")
    return given | values
