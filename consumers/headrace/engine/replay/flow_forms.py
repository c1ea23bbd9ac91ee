"""A flow's `form` step."""

from collections.abc import Callable
from typing import Any

from headrace.engine.replay.context import RunContext
from headrace.engine.replay.generation import Mismatch
from headrace.flows.definition import Step
from headrace.flows.interpreter import Work


async def ask(ctx: RunContext, step: Step, arguments: dict[str, Any], notify: Callable[[str], Work]) -> Any:
    raise Mismatch("a worker that has forms")
