"""The steps that the kit executes: the app's own, or what a test has put in their place."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from headrace.sdk.steps import StepDefinition
from headrace.testing.skipping_loop import SkippingLoop


class StandIns:
    def __init__(self, loop: SkippingLoop) -> None:
        self._loop = loop
        # By a step's name, and its origin unless the replacement is for every step of that name.
        self._replacements: dict[tuple[str, str | None], Callable[..., Any]] = {}
        self._originals: WeakKeyDictionary[StepDefinition, StepDefinition] = WeakKeyDictionary()

    def replace(self, step: StepDefinition | str, replacement: Callable[..., Any]) -> None:
        name = step if isinstance(step, str) else step.name
        origin = step.origin if isinstance(step, StepDefinition) and (step.namesakes or step.app is None) else None
        if origin is None:
            self._replacements = {key: each for key, each in self._replacements.items() if key[0] != name}
        self._replacements[name, origin] = replacement

    def of(self, step: StepDefinition, *, replaced: bool = True) -> StepDefinition:
        """It keeps the step's name, retries, timeout and type hints."""
        step = self._originals.get(step, step)
        function = partial(self._function, step, replaced)
        step.prepare()
        stand_in = copy.copy(step)
        stand_in.is_async = inspect.iscoroutinefunction(function())
        stand_in.function = self._awaiting(function) if stand_in.is_async else self._calling(function)
        self._originals[stand_in] = step
        return stand_in

    def _function(self, step: StepDefinition, replaced: bool) -> Callable[..., Any]:
        replacements = self._replacements if replaced else {}
        keys = ((step.name, step.origin), (step.name, None)) if replacements else ()
        return next((replacements[key] for key in keys if key in replacements), step.function)

    def _awaiting(self, function: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        async def call(*arguments: Any, **keywords: Any) -> Any:
            with self._loop.users_code():
                return await function()(*arguments, **keywords)

        return call

    def _calling(self, function: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            # On a worker it has a thread with no event loop, and so may call asyncio.run.
            asyncio._set_running_loop(None)
            try:
                return function()(*arguments, **keywords)
            finally:
                asyncio._set_running_loop(self._loop)

        return call
