"""The client for asyncio programs."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, cast, overload

from msgspec import Raw

from headrace.client.async_run import AsyncRun, Expected, signal_message
from headrace.client.connection import Connection, new_id
from headrace.client.controls import AsyncLimits, AsyncSchedules, AsyncWorkflows
from headrace.client.finding import AsyncRuns
from headrace.client.flows import AsyncFlows
from headrace.client.forms import AsyncForms
from headrace.client.hooks import AsyncHooks
from headrace.client.large_values import LargeOutgoing
from headrace.client.locks import AsyncLocks
from headrace.client.portable import PortableConnection
from headrace.client.retention import AsyncRetention
from headrace.client.rows import AsyncRows
from headrace.client.secrets import AsyncSecrets
from headrace.client.step_limits import AsyncStepLimits
from headrace.client.workspaces import AsyncWorkspaces
from headrace.model import payloads
from headrace.model.durations import Duration, to_seconds
from headrace.model.errors import BadInput, Code
from headrace.model.features import Feature
from headrace.model.messages import DEFAULT_WORKSPACE, Start
from headrace.model.records import Outgoing
from headrace.model.settings import Settings, load_settings
from headrace.model.tags import check_tags
from headrace.model.topics import CONTROL, START_LANES
from headrace.sdk.codec import encode
from headrace.sdk.context import Context
from headrace.sdk.entities import Entity
from headrace.sdk.steps import current_chain

Result = TypeVar("Result")
StartLane = Literal["main", "button", "batch"]
Input = TypeVar("Input")
_SEND_AT_ONCE = 2000


class StartOptions(TypedDict, total=False):
    workspace: str
    run_id: str | None
    lane: StartLane
    key: str | None
    at: datetime | None
    deadline: Duration | None
    signal: tuple[str, Any] | None
    tags: Mapping[str, str] | None


class AsyncClient:
    """Starts and steers runs from asyncio code.

    It takes settings as keywords (`kafka={"topic_prefix": "a."}`), over the environment and any `config` file.
    Event loops, threads and forked processes may share one, so it can be made at module level.
    """

    def __init__(
        self, settings: Settings | Connection | None = None, /, *, config: str | Path | None = None, **overrides: Any
    ) -> None:
        if settings is None:
            settings = load_settings(Path(config) if config else None, **overrides)
        elif config or overrides:
            raise TypeError("give either a Settings object or keywords, not both")
        self._connection = (
            settings if isinstance(settings, Connection) else cast(Connection, PortableConnection(settings))
        )
        self.rows = AsyncRows(self._connection)
        self.workspaces = AsyncWorkspaces(self._connection)
        self.retention = AsyncRetention(self._connection)
        self.flows = AsyncFlows(self._connection)
        self.secrets = AsyncSecrets(self._connection)
        self.forms = AsyncForms(self._connection)
        self.hooks = AsyncHooks(self._connection)
        self.step_limits = AsyncStepLimits(self._connection)
        self.locks = AsyncLocks(self._connection)
        self.runs = AsyncRuns(self._connection)
        self.limits = AsyncLimits(self._connection)
        self.workflows = AsyncWorkflows(self._connection)
        self.schedules = AsyncSchedules(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    @overload
    def run(
        self, run_id: str, *, workspace: str = ..., workflow: Callable[..., Awaitable[Result]]
    ) -> AsyncRun[Result]: ...
    @overload
    def run(self, run_id: str, *, workspace: str = ..., workflow: type | None = None) -> AsyncRun[Any]: ...
    def run(self, run_id: str, *, workspace: str = DEFAULT_WORKSPACE, workflow: Any = None) -> AsyncRun[Any]:
        """A handle on a run, which need not exist yet. With no `workflow`, it gives values as plain JSON."""
        ids = payloads.check_name(workspace, "workspace"), payloads.check_name(run_id, "run_id")
        return AsyncRun(self._connection, *ids, None if workflow is None else Expected.of(workflow, wants_types=True))

    @overload
    async def start(
        self, workflow: Callable[[Context], Awaitable[Result]], input: None = None, **options: Unpack[StartOptions]
    ) -> AsyncRun[Result]: ...
    @overload
    async def start(
        self, workflow: Callable[[Context, Input], Awaitable[Result]], input: Input, **options: Unpack[StartOptions]
    ) -> AsyncRun[Result]: ...
    @overload
    async def start(
        self,
        workflow: Callable[[Context, list[Input]], Awaitable[Result]],
        input: Input,
        **options: Unpack[StartOptions],
    ) -> AsyncRun[Result]: ...
    @overload
    async def start(
        self, workflow: str | type[Entity], input: Any = None, **options: Unpack[StartOptions]
    ) -> AsyncRun[Any]: ...
    async def start(
        self,
        workflow: Any,
        input: Any = None,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        run_id: str | None = None,
        lane: StartLane = "main",
        key: str | None = None,
        at: datetime | None = None,
        deadline: Duration | None = None,
        signal: tuple[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> AsyncRun[Any]:
        """Start a run, and return its handle once Kafka has the start. A run id that exists starts nothing.

        `signal`, a name and a payload, is sent to the run whether this call starts it or it exists already.
        `tags` are up to 16 names with text, by which `runs.list` finds the run.
        """
        if at is not None and at.tzinfo is None:
            raise BadInput(Code.INVALID_MESSAGE, "`at` needs a time zone, such as tzinfo=UTC")
        if deadline is not None and not to_seconds(deadline):
            raise BadInput(Code.INVALID_MESSAGE, "`deadline` must be above zero")
        run_id = new_id() if run_id is None else run_id
        expected = Expected.of(workflow)
        start = _start(expected, input, workspace, run_id, current_chain())
        start.at, start.deadline = at, None if deadline is None else to_seconds(deadline)
        start.tags = _checked(tags)
        connection = self._connection
        records = [connection.outgoing(_topic(lane), key or run_id, start)]
        if signal is not None:
            records.append(connection.outgoing(CONTROL, run_id, signal_message(workspace, run_id, *signal, None)))
        if start.tags:
            await connection.require(Feature.TAGS)
        await connection.send(records)
        return AsyncRun(connection, workspace, run_id, expected)

    async def start_many(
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
    ) -> list[AsyncRun[Result]]:
        """Start a run per input, in bulk. Give `run_ids` to make it safe to repeat after an error.

        `tags` are those of every run, or a function that gives them for an input.
        """
        connection, expected, topic, chain = self._connection, Expected.of(workflow), _topic(lane), current_chain()
        outgoing, batch = connection.outgoing, new_id()
        shared = None if callable(tags) else _checked(tags)
        if run_ids is None:
            pairs = ((f"{batch}-{index}", input) for index, input in enumerate(inputs))
        else:
            pairs = (pair for pair in zip(run_ids, inputs, strict=True))
        runs: list[AsyncRun[Result]] = []
        records: list[Outgoing] = []
        tagged = False

        async def send() -> None:
            if tagged:
                await connection.require(Feature.TAGS)
            await connection.send(records)
            records.clear()

        for run_id, input in pairs:
            start = _start(expected, input, workspace, run_id, chain)
            start.tags = _checked(tags(input)) if callable(tags) else shared
            tagged = tagged or start.tags is not None
            records.append(record := outgoing(topic, run_id, start))
            runs.append(AsyncRun(connection, workspace, run_id, expected))
            if len(records) == _SEND_AT_ONCE or type(record) is LargeOutgoing:
                await send()
        if records:
            await send()
        return runs


def _start(expected: Expected, input: Any, workspace: str, run_id: str, cause: tuple[str, ...]) -> Start:
    payloads.check_name(run_id, "run_id")
    data = encode(input, "the input", expected.definition.start_codec if expected.definition else None)
    types = payloads.types_of(data)
    return Start(workspace=workspace, workflow=expected.name, run_id=run_id, input=Raw(data), cause=cause, types=types)


def _checked(tags: Mapping[str, str] | None) -> dict[str, str] | None:
    return None if tags is None else check_tags(tags) or None


def _topic(lane: str) -> str:
    if lane not in START_LANES:
        raise BadInput(Code.INVALID_MESSAGE, f"lane must be one of {', '.join(START_LANES)}")
    return START_LANES[lane]
