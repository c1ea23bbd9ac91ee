"""What the schema cannot say of a step's options. Each rule yields paths within them, with what is wrong there."""

from collections.abc import Callable, Iterator
from typing import Any

from headrace.flows import row_rules
from headrace.flows.http_rules import faults_in_http
from headrace.flows.places import Path

Faults = Iterator[tuple[Path, str]]


def _switch(cases: list[dict[str, Any]]) -> Faults:
    for index, case in enumerate(cases[:-1]):
        if "when" not in case:
            yield (index,), "only the last case may have no `when`"


def _for_each(options: dict[str, Any]) -> Faults:
    if isinstance(items := options["items"], str) and not items.startswith("${{"):
        yield ("items",), "this must be a list, or an expression in ${{ }}"


def _stop(options: dict[str, Any] | None) -> Faults:
    if len(options or ()) > 1:
        yield (), "`stop` has a `result` or an `error`, not both"


RULES: dict[str, Callable[[Any], Faults]] = {
    "switch": _switch,
    "for_each": _for_each,
    "stop": _stop,
    "http": faults_in_http,
}
RULES |= row_rules.RULES
