"""The steps that flows have built in. The engine only names them; a worker's `flow_actions` carry them out."""

from functools import cache
from typing import Any, cast

from headrace.sdk.steps import Retry, StepDefinition, current_step


@cache
def action(name: str, retry: Retry | None = None) -> StepDefinition:
    """The step `flow.NAME`. Its arguments are not stored, and its result keeps the types of flows' values."""

    async def perform(*arguments: Any) -> Any:
        return await cast(Any, current_step()).flow_actions[name](*arguments)

    return StepDefinition(perform, f"flow.{name}", retry or Retry(), None)
