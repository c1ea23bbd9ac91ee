"""The steps that the kit executes: the app's own, or what a test has put in their place."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from typing import Any

from headrace.sdk.steps import StepDefinition
from headrace.testing.skipping_loop import SkippingLoop


class StandIns:
    def __init__(self, loop: SkippingLoop) -> None:
        self.replacements: dict[str, Callable[..., Any]] = {}
        self._loop = loop
        self._originals: dict[StepDefinition, StepDefinition] = {}
        self._made: dict[tuple[StepDefinition, bool], StepDefinition] = {}

    def of(self, step: StepDefinition) -> StepDefinition:
        """It keeps the step's name, retries, timeout and type hints."""
        step = self._originals.get(step, step)
        is_async = inspect.iscoroutinefunction(self._function(step))
        if (step, is_async) not in self._made:
            step.prepare()
            stand_in = self._made[step, is_async] = copy.copy(step)
            stand_in.is_async = is_async
            stand_in.function = self._awaiting(step) if is_async else self._calling(step)
            self._originals[stand_in] = step
        return self._made[step, is_async]

    def _function(self, step: StepDefinition) -> Callable[..., Any]:
        return self.replacements.get(step.name, step.function)

    def _awaiting(self, step: StepDefinition) -> Callable[..., Any]:
        async def call(*arguments: Any) -> Any:
            with self._loop.users_code():
                return await self._function(step)(*arguments)

        return call

    def _calling(self, step: StepDefinition) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            # On a worker it has a thread with no event loop, and so may call asyncio.run.
            asyncio._set_running_loop(None)
            try:
                return self._function(step)(*arguments)
            finally:
                asyncio._set_running_loop(self._loop)

        return call
