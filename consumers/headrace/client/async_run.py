"""A handle on one run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Raw

from headrace.client import repair, stream_urls
from headrace.client.connection import Connection, new_id
from headrace.client.deletion import delete_run
from headrace.client.description import FullRunDescription, describe_fully
from headrace.client.endings import RunEnding
from headrace.client.large_values import read_value
from headrace.client.retry import retry
from headrace.client.run_detail import plain_or_text, read_detail
from headrace.client.streams import AsyncChunks, StreamReader
from headrace.client.timeline import Span
from headrace.model import payloads
from headrace.model.durations import Duration, to_seconds
from headrace.model.encrypted import KeyMissing, is_encrypted, shown_json
from headrace.model.errors import BadInput, Code, Refused, Rejected, RunFailed, Unavailable
from headrace.model.messages import Cancel, Message, Query, Signal, Update
from headrace.model.runs import Head, Status, scoped
from headrace.model.streams import Chunk
from headrace.model.topics import CONTROL
from headrace.sdk.app import WorkflowDefinition, definition_of, workflow_name
from headrace.sdk.codec import Codec, encode, plain_if_possible
from headrace.sdk.entities import EntityShape, handler_of
from headrace.store.erasures import closed_error
from headrace.store.inbox import mail_id
from headrace.store.saved_state import read_state

Result = TypeVar("Result")
Handler = str | Callable[..., Any]
_NOT_ENDED = RunEnding()[:3]
_LAST_LOOK_SECONDS = 2
# None is an input like any other.
SAME_INPUT: Any = ...


class Expected(NamedTuple):
    """The workflow that a handle is for, with its hints if it was given as a function or class."""

    name: str
    definition: WorkflowDefinition | None
    # Whether an entity's state, answers and result are wanted with their types, and not as plain JSON.
    wants_types: bool

    @classmethod
    def of(cls, workflow: object, *, wants_types: bool = False) -> "Expected":
        definition = definition_of(workflow)
        return cls(
            workflow_name(workflow), definition if isinstance(definition, WorkflowDefinition) else None, wants_types
        )


class AsyncRun(Generic[Result]):
    """A handle on one run."""

    __slots__ = ("_connection", "_expected", "run_id", "workspace")

    def __init__(self, connection: Connection, workspace: str, run_id: str, expected: Expected | None = None) -> None:
        self._connection = connection
        self._expected = expected
        self.workspace = workspace
        self.run_id = run_id

    def __repr__(self) -> str:
        return f"Run({self.run_id!r}, workspace={self.workspace!r})"

    @property
    def id(self) -> str:
        return self.run_id

    async def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the run to end, and return its result. A merged start gives that of the run which took its place.

        Raises RunFailed if it failed or was cancelled, or its id is another workflow's; and TimeoutError if it has not
        ended in time.
        """
        connection, run = self._connection, self
        try:
            async with _within(timeout, f"run {self.run_id} has not ended"):
                while True:
                    await connection.waiters.ended(run._key)
                    if (ending := await connection.endings.of(run._key)).merged_into:
                        run = run._beside(ending.merged_into)
                    elif ending[:3] != _NOT_ENDED:
                        break
        except TimeoutError as late:
            # On a busy machine the time may have run out before the first look.
            run, ending = await run._last_look(late)
        return await run._result_of(ending)

    async def _result_of(self, ending: RunEnding) -> Result:
        connection = self._connection
        self._check_workflow(ending)
        if ending.result is not None:
            definition = self._expected and self._expected.definition
            data = await self._whole(ending.result, payloads.types_of(ending.result), "the result")
            value: Result = _decoded(data, definition.codecs[1] if definition else None)
            value = self._as_wanted(value, data, "the result")
            return value
        if ending.error is not None:
            raise RunFailed(ending.error.code, ending.error.message)
        if await connection.store.erasures.closed_among([self.workspace]):
            raise RunFailed(Code.WORKSPACE_CLOSED, str(closed_error(self.workspace)))
        raise RunFailed(Code.RUN_NOT_FOUND, f"Run {self.run_id} has passed its retention, or has been deleted")

    async def _last_look(self, late: TimeoutError) -> tuple["AsyncRun[Result]", RunEnding]:
        try:
            ending = await asyncio.wait_for(self._connection.endings.of(self._key), _LAST_LOOK_SECONDS)
        except KeyMissing:
            raise
        except (TimeoutError, Unavailable):
            raise late from None
        self._check_workflow(ending)
        if ending.merged_into:
            return await self._beside(ending.merged_into)._last_look(late)
        if ending.result is not None or ending.error is not None:
            return self, ending
        raise late

    def _beside(self, run_id: str) -> "AsyncRun[Result]":
        return AsyncRun(self._connection, self.workspace, run_id, self._expected)

    def _check_workflow(self, ending: RunEnding) -> None:
        if self._expected and ending.workflow not in (None, self._expected.name):
            raise RunFailed(
                Code.ALREADY_EXECUTING,
                f"The id {self.run_id} is taken by a run of {ending.workflow}, so no {self._expected.name} started",
            )

    async def describe(self) -> FullRunDescription:
        """Where the run stands, with its input and its error's traceback. One that is not stored is UNKNOWN."""
        store = self._connection.store
        if (head := await store.heads.get(self._key)) is None:
            return FullRunDescription(self.workspace, self.run_id, Status.UNKNOWN)
        data = shown_json(head.input)
        with suppress(BadInput):
            data = await self._whole(data, head.types, "the input")
            if (codec := self._input_codec(head)) is not None and not is_encrypted(head.input):
                return await describe_fully(store, head, _decoded(data, codec))
        return await describe_fully(store, head, plain_or_text(data))

    async def timeline(self) -> list[Span]:
        """What the run has done and is doing, in order, with values as plain JSON. Of a long run, it is the end."""
        return (await read_detail(self._connection, self.workspace, self.run_id)).timeline

    def stream(self, name: str, *, after: str | None = None, timeout: Duration | None = None) -> AsyncIterator[Chunk]:
        """Iterate over a stream's chunks, from its start or `after` a chunk's id, until it is closed or the run ends.

        The run need not exist yet. Raises TimeoutError if no chunk comes for as long as `timeout`.
        """
        return AsyncChunks(self._reader(name, after), timeout)

    async def streams(self) -> list[str]:
        """The names of the streams that the run has written, oldest first."""
        return await self._connection.streams.names(self._key)

    def _reader(self, name: str, after: str | None) -> StreamReader:
        return StreamReader(lambda: self._connection.streams, self._key, name, after)

    async def signal(self, name: str, payload: Any = None, *, id: str | None = None) -> None:
        """Send a signal, and return once Kafka has it. It is delivered once per `id`, and may precede the run."""
        await self._mail(signal_message(self.workspace, self.run_id, name, payload, id))

    async def update(
        self, name: Handler, arg: Any = None, *, id: str | None = None, timeout: Duration | None = 30
    ) -> Any:
        """Send an update, and return the handler's answer.

        Raises Rejected if the handler refused it. Repeating an `id` repeats its answer. With the entity's method
        for `name`, the answer has the type of its hint.
        """
        return await self._ask(Update, name, arg, id, timeout)

    async def query(self, name: Handler, arg: Any = None, *, timeout: Duration | None = 30) -> Any:
        """Ask an entity about its saved state, and return the handler's answer."""
        async with _within(timeout, f"run {self.run_id} has not answered the query {getattr(name, '__name__', name)}"):
            # The start and the query travel on different topics, and a query does not wait in an inbox.
            while await self._connection.store.heads.get(self._key) is None:
                await asyncio.sleep(0.05)
            return await self._ask(Query, name, arg, None, None)

    async def state(self) -> Any:
        """Read an entity's saved fields, or what a workflow last gave to `ctx.set_state`. None until there is any."""
        data, of_entity = await read_state(self._connection.store, self._key)
        if data is None or not (of_entity and self._shape):
            return None if data is None else payloads.decode(data)
        return self._as_wanted(self._shape.fields(data), data, "the state")

    async def stream_url(self, name: str, *, ttl: Duration = stream_urls.DEFAULT_TTL_SECONDS) -> str:
        """Make an address at which a browser's EventSource reads this one stream, with no key, until `ttl` is over.

        It may precede the run. Raises ConfigError if the setting `public_url` is missing.
        """
        return (await stream_urls.make_url(self._connection, self.workspace, self.run_id, name, ttl))[0]

    async def revoke_stream_url(self, url: str) -> bool:
        """Revoke an address, which also stops its open readers. False if it is not a valid address of this run."""
        return bool(await stream_urls.revoke_url(self._connection, self._key, url))

    async def revoke_stream_urls(self, name: str) -> int:
        """Revoke every address of one stream, and return how many there were."""
        return await stream_urls.revoke_urls(self._connection, self._key, name)

    async def cancel(self, *, force: bool = False) -> None:
        """Ask for the run to be cancelled, and return once Kafka has the request. `force` skips its clean-up."""
        await self._mail(Cancel(workspace=self.workspace, run_id=self.run_id, force=force, id=new_id()))

    async def retry(self) -> None:
        """Go on from the step that failed. Raises Refused, with the reason, if that cannot be."""
        await retry(self._connection.store, await self._head())

    async def fork(self, from_step: str, *, run_id: str | None = None) -> "AsyncRun[Result]":
        """Start a new run on today's code, which reuses the results from before a call such as "charge#1".

        Repeating it starts nothing more, unless it is given a new `run_id`. Raises Refused if a result that it would
        reuse may have been compensated, and BadInput if the run has no such call.
        """
        rerun = await repair.fork(self._connection, await self._head(), from_step, run_id)
        return self._beside(rerun.run_id)

    async def restart(self, *, input: Any = SAME_INPUT, run_id: str | None = None) -> "AsyncRun[Result]":
        """Start a new run of the same workflow, which reuses nothing.

        Repeating it starts nothing more, unless it is given a new `run_id`, or another `input` and no `run_id`.
        """
        head = await self._head()
        data = None if input is SAME_INPUT else encode(input, "the input", self._input_codec(head))
        rerun = await repair.restart(self._connection, head, data, run_id)
        return self._beside(rerun.run_id)

    def _input_codec(self, head: Head) -> Codec | None:
        definition = self._expected and self._expected.definition
        if not definition or definition.name != head.workflow:
            return None
        return definition.start_codec if head.joins else definition.codecs[0]

    async def delete(self) -> int:
        """Remove a finished run and the children that it awaited, and return how many. Its id stays taken for a time.

        Raises Refused for a run that is open. Repeating it gives 0.
        """
        return await delete_run(self._connection, self.workspace, self.run_id)

    @property
    def _key(self) -> str:
        return scoped(self.workspace, self.run_id)

    @property
    def _shape(self) -> EntityShape | None:
        definition = self._expected and self._expected.definition
        return definition.shape if definition and definition.is_entity else None

    def _as_wanted(self, value: Any, data: bytes, what: str) -> Any:
        if self._shape is None or self._expected is None or self._expected.wants_types:
            return value
        name = self._expected.name
        return plain_if_possible(
            value, data, f"{what} of {name}", f"for its types, use client.run(run_id, workflow={name})"
        )

    async def _whole(self, json: bytes | Raw, types: str, what: str) -> bytes:
        return await read_value(self._connection.store.values, self._key, json, types, f"{what} of run {self.run_id}")

    async def _head(self) -> Head:
        if (head := await self._connection.store.heads.get(self._key)) is None:
            raise Refused(f"The workspace {self.workspace} has no run {self.run_id}")
        return head

    async def _mail(self, message: Message) -> None:
        await self._connection.send([self._connection.outgoing(CONTROL, self.run_id, message)])

    async def _ask(
        self, kind: type[Update | Query], handler: Handler, arg: Any, id: str | None, timeout: Duration | None
    ) -> Any:
        tag, id = kind.__struct_config__.tag, new_id() if id is None else id
        if isinstance(handler, str):
            name, signature = handler, self._shape.signature_of(str(tag), handler) if self._shape else None
        else:
            name, signature = handler_of(handler, str(tag))
        data = encode(arg, f"the argument of {tag} {name}", signature.input if signature else None)
        message = kind(
            workspace=self.workspace,
            run_id=self.run_id,
            name=name,
            payload=Raw(data),
            id=id,
            types=payloads.types_of(data),
        )
        await self._mail(message)
        identity = mail_id(self._key, f"{tag}:{id}")
        async with _within(timeout, f"run {self.run_id} has not answered the {tag} {name} (id {id})"):
            reply = await self._connection.waiters.answer(identity)
        if reply.failure is None:
            data = await self._whole(reply.result, reply.types, f"the answer to {name}")
            answer = _decoded(data, signature.result if signature else None)
            return self._as_wanted(answer, data, f"the answer to {name}") if isinstance(handler, str) else answer
        if reply.failure.type == Rejected.__name__:
            raise Rejected(reply.failure.message, reply.failure.code)
        raise RunFailed(reply.failure.code, reply.failure.message)


def signal_message(workspace: str, run_id: str, name: str, payload: Any, id: str | None) -> Signal:
    data, id = encode(payload, f"the payload of signal {name}"), new_id() if id is None else id
    return Signal(
        workspace=workspace, run_id=run_id, name=name, payload=Raw(data), id=id, types=payloads.types_of(data)
    )


def _decoded(data: bytes, codec: Codec | None) -> Any:
    return codec.decode(data, payloads.types_of(data)) if codec else payloads.decode(data)


@asynccontextmanager
async def _within(timeout: Duration | None, what: str) -> AsyncIterator[None]:
    # Never less than it takes to read, so that a timeout of zero still finds a result that is there.
    seconds = None if timeout is None else max(to_seconds(timeout), 0.05)
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TimeoutError(f"{what} after {seconds:g} s") from None
