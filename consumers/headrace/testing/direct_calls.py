"""Steps that are called with no workflow: by a test, on purpose, or by workflow code that has left out `ctx.step`."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from headrace.engine.replay.generation import running_workflow
from headrace.model.notices import warn_once
from headrace.model.payloads import types_of
from headrace.sdk.hooks import Hook, hooked
from headrace.sdk.signatures import function_behind
from headrace.sdk.steps import StepDefinition, running_step
from headrace.testing.lone_steps import LoneStep


async def call_alone(
    step: StepDefinition, hooks: Sequence[Hook], info: LoneStep, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    running_step.set(info)
    function = hooked(partial(step.function, **step.check_keywords(keywords)), hooks, info, step.is_async)
    value = function(*step.check_arguments(arguments))
    value = await value if step.is_async else value
    data = step.result.encode(list(value) if inspect.isgenerator(value) else value)
    return step.result.decode(data, types_of(data))


def code_of(steps: Sequence[StepDefinition]) -> dict[CodeType, str]:
    functions = ((function_behind(step.declared), step.name) for step in steps)
    return {function.__code__: name for function, name in functions if inspect.isfunction(function)}


@contextmanager
def noticing_steps(steps: dict[CodeType, str]) -> Iterator[None]:
    """A step stays an ordinary function, so only a profiler's hook can see it being called."""

    def notice(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code in steps and (generation := running_workflow.get()) is not None:
            name = steps[frame.f_code]
            warn_once(
                f"The workflow {generation.summary.head.workflow} calls the step {name} directly, so it runs again at "
                f"every replay and is never retried. Write await ctx.step({name}, ...)"
            )

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(notice)
    try:
        yield
    finally:
        sys.setprofile(None)
