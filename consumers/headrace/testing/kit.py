"""What a test holds."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar, cast, overload

from msgspec import Raw

from headrace.client.async_client import AsyncClient
from headrace.client.blocking import Blocking
from headrace.client.client import Client
from headrace.client.connection import Connection, new_id
from headrace.client.forms import AsyncForms, FormInfo
from headrace.client.hooks import AsyncHooks, HookInfo
from headrace.model import payloads, records
from headrace.model.durations import Duration, to_datetime, to_ms, to_seconds
from headrace.model.errors import ConfigError, HookNotFound
from headrace.model.letters import Delivery, Letter
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.runs import scoped
from headrace.model.settings import Settings
from headrace.model.topics import DEAD_LETTER
from headrace.sdk.app import App, WorkflowDefinition, definition_of, step_of
from headrace.sdk.codec import encode
from headrace.sdk.loading import FROM_LIFESPAN
from headrace.testing.async_client import OnKitsLoop
from headrace.testing.direct_calls import call_alone
from headrace.testing.lone_steps import LoneStep, Written
from headrace.testing.rows import KitRows
from headrace.testing.virtual_loop import clock_ms
from headrace.testing.world import World

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")


@dataclass(frozen=True)
class DeadLetter:
    code: str
    message: str
    run_id: str | None
    # The bytes of the message that could not be handled.
    value: bytes | None


class _KitClient(Client):
    def __init__(self, world: World, connection: Connection) -> None:
        Blocking.__init__(self, world, AsyncClient(connection))

    def close(self) -> None:
        """It lives as long as its kit, so that code under test may close it."""


class Kit:
    """An app on a real worker, with no services. Time passes only while the test waits, and then at once.

    The clock begins at `start`, or else now. `resources` takes the place of the app's lifespan. Other keywords are
    settings; the environment is not read.
    """

    def __init__(
        self,
        app: App,
        *,
        start: datetime | None = None,
        check_replays: bool = True,
        resources: Any = FROM_LIFESPAN,
        **settings: Any,
    ) -> None:
        if start is not None and start.tzinfo is None:
            raise ConfigError("`start` needs a time zone, such as tzinfo=UTC")
        start = start or datetime.now(UTC).replace(microsecond=0)
        self._world = World(Settings(**settings), round(start.timestamp() * 1000), check_replays, resources)
        self._connection = Connection(self._world.settings, *self._world.connect())
        self.client: Client = _KitClient(self._world, self._connection)
        self.async_client = cast(AsyncClient, OnKitsLoop(self._world, AsyncClient(self._connection)))
        # The chunks, checkpoints and progress of the latest `call`.
        self.written = Written()
        self._next_call: dict[str, Any] = {}
        try:
            self.deploy(app)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._world.close()

    @property
    def now(self) -> datetime:
        return to_datetime(clock_ms(self._world.loop))

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """Oldest first."""
        letters = []
        found = self._world.cluster.records(DEAD_LETTER)
        if self._world.settings.encryption.keys:
            found = self._world.call(cast(Any, self._connection.broker).decrypted(found))
        for record in found:
            headers = {name: value.decode(errors="replace") for name, value in (record.headers or {}).items()}
            cause = headers[records.ERROR_CODE], headers[records.ERROR_MESSAGE]
            letters.append(DeadLetter(*cause, headers.get(records.RUN_ID), record.value))
        return letters

    def skip(self, duration: Duration) -> None:
        """Let this much time pass. What falls due meanwhile happens, in order."""
        self._world.call(asyncio.sleep(to_seconds(duration)))

    def replace(self, step: Callable[..., Any] | str, replacement: Callable[..., Any]) -> None:
        """Execute `replacement`, a `def`, `async def` or mock, wherever a workflow calls `step` from now on."""
        known = [each.name for each in self._world.catalog.steps]
        if (
            step not in known
            if isinstance(step, str)
            else isinstance(definition_of(step), WorkflowDefinition) or not callable(step)
        ):
            raise ConfigError(f"{getattr(step, '__name__', step)} is not a step; the app has: {', '.join(known)}")
        if not callable(replacement):
            raise ConfigError(
                f"the replacement of {getattr(step, '__name__', step)} must be a function, such as lambda *_: value"
            )
        self._world.stand_ins.replace(step if isinstance(step, str) else step_of(step), replacement)

    def http(self, handler: Callable[[Any], Any]) -> None:
        """Answer flows' `http` steps from now on. `handler` takes an `httpx.Request`, and gives an `httpx.Response`."""
        if not callable(handler):
            raise ConfigError("kit.http takes a function, such as lambda request: httpx.Response(200, json={})")
        self._world.network.handler = handler

    @overload
    def call(
        self, step: Callable[Parameters, Awaitable[Result]], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result: ...
    @overload
    def call(
        self, step: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result: ...
    def call(self, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make one attempt of a step, with the app's resources and hooks. It raises the step's own exception."""
        world = self._world
        definition = world.stand_ins.of(step_of(step), replaced=False)
        conditions, self._next_call, self.written = self._next_call, {}, Written()
        info = LoneStep(definition.name, definition.resources_in(world.resources), self.written, **conditions)
        return world.call(call_alone(definition, world.catalog.hooks, info, args, kwargs))

    def next_call(self, *, last_checkpoint: Any = None, stopping: bool = False, execution: int = 1) -> None:
        """Set what `current_step()` tells the step of the next `call`."""
        self._next_call = {"last_checkpoint": last_checkpoint, "stopping": stopping, "execution": execution}

    def signal(
        self, run_id: str, name: str, payload: Any = None, *, after: Duration = 0, workspace: str = DEFAULT_WORKSPACE
    ) -> None:
        """Have a signal reach a run once `after` has passed, whatever the test is waiting for by then."""
        if not to_ms(after):
            self.client.run(run_id, workspace=workspace).signal(name, payload)
            return
        key = scoped(payloads.check_name(workspace, "workspace"), payloads.check_name(run_id, "run_id"))
        data, name = encode(payload, f"the payload of signal {name}"), payloads.check_name(name, "the signal's name")
        letter = Letter("signal", new_id(), name, Raw(data), types=payloads.types_of(data))
        delivery = Delivery(key, letter, clock_ms(self._world.loop) + to_ms(after))
        self._world.call(self._connection.store.inbox.insert([delivery], self._connection.stamps))

    def hook(self, run_id: str, name: str | None = None, *, workspace: str = DEFAULT_WORKSPACE) -> HookInfo:
        """The latest hook that a run has open, or the latest of that name. Time passes until there is one."""

        async def read() -> list[HookInfo]:
            hooks = await AsyncHooks(self._connection).list(run_id, workspace=workspace)
            return [each for each in hooks if name in (None, each.name)]

        return self._world.call(self._once_open("hook", read, run_id, workspace))[-1]

    def form(self, run_id: str, *, assignee: str | None = None, workspace: str = DEFAULT_WORKSPACE) -> FormInfo:
        """The oldest form that a run has open, or the oldest for that assignee. Time passes until there is one."""
        read = partial(AsyncForms(self._connection).list, assignee=assignee, run_id=run_id, workspace=workspace)
        return self._world.call(self._once_open("form", read, run_id, workspace))[0]

    async def _once_open(
        self, what: str, read: Callable[[], Awaitable[list[Result]]], run_id: str, workspace: str
    ) -> list[Result]:
        while not (found := await read()):
            head = await self._connection.store.heads.get(scoped(workspace, run_id))
            if head is not None and head.status.finished:
                why = f": {head.error.message}" if head.error else ""
                raise HookNotFound(f"Run {run_id} has no open {what}, because it is {head.status}{why}")
            await self._world.loop.next_change()
        return found

    def rows(self, worksheet: str) -> KitRows:
        """The stand-in for a collection that the setting `flows={"worksheets": ...}` lists."""
        return KitRows(self._world.rows, worksheet, self._world.call)

    def deploy(self, app: App) -> None:
        """Drain the worker and start one with this code. Open runs go on from their journals."""
        self._world.call(self._world.deploy(app))
