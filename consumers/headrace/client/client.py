"""The blocking client. It is the asyncio client, on a thread of its own."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack, overload

from headrace.client.async_client import AsyncClient, Input, StartLane, StartOptions
from headrace.client.blocking import Blocking, CoroutineRunner, LoopThread, blocking
from headrace.client.controls import Limits, Schedules, Workflows
from headrace.client.finding import Runs
from headrace.client.flows import Flows
from headrace.client.forms import Forms
from headrace.client.hooks import Hooks
from headrace.client.locks import AsyncLocks
from headrace.client.retention import Retention
from headrace.client.rows import Rows
from headrace.client.run import Run
from headrace.client.secrets import Secrets
from headrace.client.step_limits import AsyncStepLimits
from headrace.client.workspaces import Workspaces
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.settings import Settings
from headrace.sdk.context import Context
from headrace.sdk.entities import Entity

Result = TypeVar("Result")


class Locks(Blocking):
    """Locks held from outside workflows, on the keys that workflows use."""

    __slots__ = ()

    get = blocking(AsyncLocks.get)
    set = blocking(AsyncLocks.set)
    unset = blocking(AsyncLocks.unset)
    list = blocking(AsyncLocks.list)


class StepLimits(Blocking):
    """The limits that steps name."""

    __slots__ = ()

    list = blocking(AsyncStepLimits.list)
    show = blocking(AsyncStepLimits.show)
    set = blocking(AsyncStepLimits.set)
    reset = blocking(AsyncStepLimits.reset)


class Client(Blocking):
    """Starts and steers runs from blocking code. It takes AsyncClient's arguments.

    Threads and forked processes may share one, so it can be made at module level.
    """

    _wrapped: AsyncClient
    _runner: CoroutineRunner

    def __init__(
        self, settings: Settings | None = None, /, *, config: str | Path | None = None, **overrides: Any
    ) -> None:
        wrapped = AsyncClient(settings, config=config, **overrides)
        super().__init__(LoopThread(), wrapped)
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._runner.call(self._wrapped.close())
            self._runner.close()

    @property
    def flows(self) -> Flows:
        return Flows(self._runner, self._wrapped.flows)

    @property
    def secrets(self) -> Secrets:
        return Secrets(self._runner, self._wrapped.secrets)

    @property
    def forms(self) -> Forms:
        return Forms(self._runner, self._wrapped.forms)

    @property
    def hooks(self) -> Hooks:
        return Hooks(self._runner, self._wrapped.hooks)

    @property
    def step_limits(self) -> StepLimits:
        return StepLimits(self._runner, self._wrapped.step_limits)

    @property
    def locks(self) -> Locks:
        return Locks(self._runner, self._wrapped.locks)

    @property
    def workspaces(self) -> Workspaces:
        return Workspaces(self._runner, self._wrapped.workspaces)

    @property
    def retention(self) -> Retention:
        return Retention(self._runner, self._wrapped.retention)

    @property
    def rows(self) -> Rows:
        return Rows(self._runner, self._wrapped.rows)

    @property
    def runs(self) -> Runs:
        return Runs(self._runner, self._wrapped.runs)

    @property
    def limits(self) -> Limits:
        return Limits(self._runner, self._wrapped.limits)

    @property
    def workflows(self) -> Workflows:
        return Workflows(self._runner, self._wrapped.workflows)

    @property
    def schedules(self) -> Schedules:
        return Schedules(self._runner, self._wrapped.schedules)

    @overload
    def run(self, run_id: str, *, workspace: str = ..., workflow: Callable[..., Awaitable[Result]]) -> Run[Result]: ...
    @overload
    def run(self, run_id: str, *, workspace: str = ..., workflow: type | None = None) -> Run[Any]: ...
    def run(self, run_id: str, *, workspace: str = DEFAULT_WORKSPACE, workflow: Any = None) -> Run[Any]:
        """A handle on a run, which need not exist yet. With no `workflow`, it gives values as plain JSON."""
        return Run(self._runner, self._wrapped.run(run_id, workspace=workspace, workflow=workflow))

    @overload
    def start(
        self, workflow: Callable[[Context], Awaitable[Result]], input: None = None, **options: Unpack[StartOptions]
    ) -> Run[Result]: ...
    @overload
    def start(
        self, workflow: Callable[[Context, Input], Awaitable[Result]], input: Input, **options: Unpack[StartOptions]
    ) -> Run[Result]: ...
    @overload
    def start(
        self,
        workflow: Callable[[Context, list[Input]], Awaitable[Result]],
        input: Input,
        **options: Unpack[StartOptions],
    ) -> Run[Result]: ...
    @overload
    def start(self, workflow: str | type[Entity], input: Any = None, **options: Unpack[StartOptions]) -> Run[Any]: ...
    def start(self, workflow: Any, input: Any = None, **options: Unpack[StartOptions]) -> Run[Any]:
        """Start a run, and return its handle once Kafka has the start. A run id that exists starts nothing."""
        return Run(self._runner, self._runner.call(self._wrapped.start(workflow, input, **options)))

    def start_many(
        self,
        workflow: Callable[[Context, Input], Awaitable[Result]]
        | Callable[[Context, list[Input]], Awaitable[Result]]
        | Callable[[Context], Awaitable[Result]]
        | str
        | type[Entity],
        inputs: Iterable[Input],
        *,
        workspace: str = DEFAULT_WORKSPACE,
        run_ids: Iterable[str] | None = None,
        lane: StartLane = "main",
        tags: Mapping[str, str] | Callable[[Input], Mapping[str, str]] | None = None,
    ) -> list[Run[Result]]:
        """Start a run per input, in bulk. Give `run_ids` to make it safe to repeat after an error.

        `tags` are those of every run, or a function that gives them for an input.
        """
        # The iterators are read on the caller's thread, because one that blocks would stall every caller's event loop.
        ids = None if run_ids is None else list(run_ids)
        listed = list(inputs)
        if callable(tags):
            # The function is called here too. Its answers are then handed out in the order of the inputs.
            answers = iter([tags(each) for each in listed])
            tags = lambda _: next(answers)  # noqa: E731
        starting = self._wrapped.start_many(workflow, listed, workspace=workspace, run_ids=ids, lane=lane, tags=tags)
        return [Run(self._runner, run) for run in self._runner.call(starting)]
