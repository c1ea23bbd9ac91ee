"""A flow's triggers, as those that Python workflows have."""

import re
from datetime import timedelta
from typing import Any

from headrace.flows.templates import Template
from headrace.flows.values import as_seconds
from headrace.model.errors import ConfigError
from headrace.sdk.schedules import Cron
from headrace.sdk.triggers import OnRow, OnRowDate


def trigger_of(kind: str, options: dict[str, Any]) -> OnRow | OnRowDate | Cron | None:
    """Without its `when`. A webhook has none. Raises ValueError."""
    given = {name: value for name, value in options.items() if name != "when"}
    if not kind.startswith("row"):
        return Cron(**given) if kind == "cron" else None
    for field in (*given.get("fields", ()), given.get("field", "")):
        if re.search(r"(^|\.)\$|\$\{\{|\0", field):
            raise ValueError(f"{field!r} is not a field; write it like due or contract.ends")
    if "offset" in given:
        given["offset"] = _offset(given["offset"])
    try:
        return OnRow(**given) if kind == "row" else OnRowDate(**given)
    except ConfigError as error:
        # Its author has written no Python.
        raise ValueError(re.sub(r"\b(at|tz)=", r"`\1`", re.sub(r"^OnRow\w*\(.*?\): ", "", str(error)))) from None


def when_of(options: dict[str, Any]) -> str:
    """The CEL of a trigger's `when`, or nothing."""
    return Template.bare(options["when"], ()).expressions[0].text if "when" in options else ""


def _offset(given: str | float) -> timedelta:
    if not isinstance(given, str):
        return timedelta(seconds=as_seconds(abs(given)) * (-1 if given < 0 else 1))
    sign = -1 if (text := given.strip()).startswith("-") else 1
    try:
        return timedelta(seconds=sign * as_seconds(text.removeprefix("-" if sign < 0 else "+")))
    except ValueError:
        raise ValueError("write `offset` like 2h, or like -3d for three days before") from None
