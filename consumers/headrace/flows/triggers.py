"""A flow's triggers, as those that Python workflows have."""

from typing import Any

from headrace.sdk.schedules import Cron
from headrace.sdk.triggers import OnRow


def trigger_of(kind: str, options: dict[str, Any]) -> OnRow | Cron | None:
    """Without its `when`. A webhook has none. Raises ValueError."""
    given = {name: value for name, value in options.items() if name != "when"}
    if kind == "row":
        return OnRow(**given)
    return Cron(**given) if kind == "cron" else None
