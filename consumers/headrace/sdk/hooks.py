"""Generators that run around every attempt of a step."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from headrace.model.errors import ConfigError
from headrace.sdk.signatures import parameters_of
from headrace.sdk.steps import StepInfo

Hook = Callable[[StepInfo], AbstractContextManager[Any]]


def hook_of(generator: Callable[..., Iterator[Any]]) -> Hook:
    if not inspect.isgeneratorfunction(generator) or len(parameters := parameters_of(generator)) > 1:
        raise ConfigError(
            "@app.around_step takes a plain def that yields once, and has at most one parameter, for the step"
        )
    manager = contextmanager(generator)
    return manager if parameters else lambda step: manager()


def hooked(function: Callable[..., Any], hooks: Sequence[Hook], step: StepInfo, is_async: bool) -> Callable[..., Any]:
    async def finish(*arguments: object) -> object:
        with _around(hooks, step):
            return await function(*arguments)

    def call(*arguments: object) -> object:
        with _around(hooks, step):
            return function(*arguments)

    return finish if is_async else call


@contextmanager
def _around(hooks: Sequence[Hook], step: StepInfo) -> Iterator[None]:
    """A hook that catches the step's exception does not make a success of it, since there is no result."""
    failure: BaseException | None = None
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook(step))
        try:
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure
