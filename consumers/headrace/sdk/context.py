"""`ctx`: the only way from a workflow to the world."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, Literal, NoReturn, ParamSpec, Protocol, TypeVar, overload
from uuid import UUID

from headrace.model.durations import Duration
from headrace.model.errors import RunFailed, StepFailed
from headrace.model.journal import OnConflict
from headrace.sdk.callbacks import Hook
from headrace.sdk.steps import Retry

Result = TypeVar("Result")
Input = TypeVar("Input")
Parameters = ParamSpec("Parameters")


class StepCalls(Protocol):
    """The calls that make steps. `ctx.options` gives them other options."""

    @overload
    def step(
        self, step: Callable[Parameters, Awaitable[Result]], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Awaitable[Result]: ...
    @overload
    def step(
        self, step: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Awaitable[Result]:
        """Run any callable as a step and record its result. Raises StepFailed when its attempts are used up."""

    def compensate(
        self, step: Callable[Parameters, Any], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> None:
        """Run this step if the workflow, or an entity's handler, fails or is cancelled; the latest first."""


class Context(StepCalls, Protocol):
    """What a workflow can do. A call starts when it is made; awaiting it gives its result."""

    @property
    def run_id(self) -> str: ...

    @property
    def workspace(self) -> str: ...

    @property
    def parent_id(self) -> str | None: ...

    def options(
        self, *, label: str | None = None, retry: Retry | None = None, timeout: Duration | None = None
    ) -> StepCalls:
        """Give one call its own retries or timeout, or a label that timelines show in place of the step's name."""

    def patched(self, name: str) -> bool:
        """True for a run that first gets here under code that has this call; false on a journal from before it."""

    @overload
    def child(
        self, workflow: "Callable[[Context], Awaitable[Result]]", /, *, run_id: str | None = None
    ) -> Awaitable[Result]: ...
    @overload
    def child(
        self, workflow: "Callable[[Context, Input], Awaitable[Result]]", input: Input, /, *, run_id: str | None = None
    ) -> Awaitable[Result]: ...
    @overload
    def child(self, workflow: str | type, input: Any = None, /, *, run_id: str | None = None) -> Awaitable[Any]: ...
    @overload
    def child(
        self, workflow: Any, input: Any = None, /, *, detached: Literal[True], run_id: str | None = None
    ) -> Awaitable[str]:
        """Run another workflow; raises RunFailed if it fails. A detached child gives its run id at once."""

    def sleep(self, duration: Duration) -> Awaitable[None]: ...

    def all(self, *calls: Awaitable[Result]) -> Awaitable[list[Result]]:
        """Every result in order, or the first failure. It takes calls, and coroutines that make calls."""

    def race(self, *calls: Awaitable[Result]) -> Awaitable[tuple[int, Result]]:
        """The index and value of the first to end. The others are cancelled."""

    @overload
    def map(
        self, target: "Callable[[Context, Input], Awaitable[Result]]", items: Iterable[Input], *, concurrency: int = 10
    ) -> Awaitable[list[Result]]: ...
    @overload
    def map(
        self, target: Callable[[Input], Awaitable[Result]], items: Iterable[Input], *, concurrency: int = 10
    ) -> Awaitable[list[Result]]: ...
    @overload
    def map(
        self, target: Callable[[Input], Result], items: Iterable[Input], *, concurrency: int = 10
    ) -> Awaitable[list[Result]]: ...
    @overload
    def map(
        self,
        target: Callable[..., Any] | str,
        items: Iterable[Any],
        *,
        concurrency: int = 10,
        on_error: Literal["fail", "collect"] = "fail",
    ) -> Awaitable[list[Any | StepFailed | RunFailed]]:
        """A step or child per item, `concurrency` at a time. With "collect", failures take their items' places."""

    @overload
    def wait_for_signal(self, name: str, *, timeout: Duration | None = None) -> Awaitable[Any]: ...
    @overload
    def wait_for_signal(self, name: str, *, timeout: Duration | None = None, type: type[Result]) -> Awaitable[Result]:
        """The payload of the oldest unread signal of that name. Raises TimeoutError after `timeout`."""

    @overload
    def hook(self, *, name: str | None = None) -> Hook[Any]: ...
    @overload
    def hook(self, *, type: type[Result], name: str | None = None) -> Hook[Result]:
        """Open an address for callbacks. `name`, by default the type's, is what timelines and tests know it by."""

    def signal(self, run_id: str, name: str, payload: Any = None, *, delay: Duration | None = None) -> Awaitable[None]:
        """Mail any run of this workspace, this one included."""

    def lock(
        self, key: str, *, on_conflict: OnConflict = "queue", limit: int = 1, max_hold: Duration | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Guard a section. With "reject", entering raises RunFailed if the key is taken."""

    def set_phase(self, phase: str) -> None:
        """Show progress on the run and on the locks that it holds."""

    def set_state(self, value: Any) -> None:
        """Say how far the workflow has come. `run.state()` reads the latest value, as plain JSON."""

    def tag(self, /, **tags: str) -> None:
        """Add tags to the run, or change their values. Raises BadInput if it would have more than 16."""

    def now(self) -> datetime:
        """The time in UTC; the same on replay."""

    def random(self) -> float:
        """A number from 0 up to 1; the same on replay."""

    def uuid(self) -> UUID:
        """A random UUID; the same on replay."""

    def finish(self, result: Any = None) -> None:
        """End an entity's run once the current handler has answered."""

    def continue_as_new(self, input: Any = None) -> NoReturn:
        """Start the workflow over with a new input and an empty journal. Unread signals are kept."""
