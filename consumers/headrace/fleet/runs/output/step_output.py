"""What one attempt of a step writes. These methods are called by its code, on any thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from headrace.engine.replay.recorded import StepCall
from headrace.engine.rules.stream_log import CallId
from headrace.fleet.runs.output.run_output import Kind, RunOutput
from headrace.model.errors import BadInput, Cancelled, Code, Fatal, Refused
from headrace.model.runs import Failure
from headrace.sdk.streams import BINARY, StreamWriter, check_stream, closed_error, encode_checkpoint, encode_chunk

HAS_RETURNED = "the step has returned, so it can write no more; wait for its threads and tasks first"
# A coroutine that calls `write` cannot be made to wait, so it is stopped here.
_UNWAITED_BYTES = 16_000_000
# A coroutine that only writes lets the worker send what it has written this often.
_WRITES_PER_TURN = 100


class Attempt(Protocol):
    call: StepCall
    cancelled: bool

    def heartbeat(self, progress: Any = None) -> None: ...


def identity_of(call: StepCall) -> CallId:
    return call.generation.summary.generation_number, str(call.key)


class StepOutput:
    def __init__(self, attempt: Attempt, output: RunOutput, loop: asyncio.AbstractEventLoop) -> None:
        self._attempt = attempt
        self._output = output
        self._loop = loop
        self.identity = identity_of(attempt.call)
        self.broken: Failure | None = None
        self._writers: dict[str, Writer] = {}
        # The number of its latest item, and how many of its calls wait for the store.
        self.last = self.waiting = 0
        self._returned = self._succeeded = False
        output.sources[self.identity] = self

    @property
    def is_over(self) -> bool:
        """Whether nothing depends on its items any more."""
        return self._attempt.cancelled or (self._returned and not self.last)

    def may_write(self, stream: str) -> bool:
        """Whether it has the stream open, and is executing or has a result that is yet to be recorded."""
        return stream in self._writers and not self._attempt.cancelled and (self._succeeded or not self._returned)

    def release(self) -> None:
        self._output.release()

    def restart(self) -> None:
        self.last = self._output.add(self, Kind.RESTART)

    def stream(self, name: str) -> "Writer":
        with self._output.lock:
            if not isinstance(name, str) or (writer := self._writers.get(name)) is None:
                self._check()
                writer = self._writers[name] = Writer(self, check_stream(name, len(self._writers)))
                self._output.open(name)
            return writer

    def add(self, kind: Kind, stream: str, data: bytes) -> Future[None] | None:
        """Queue an item. Returns what to wait for before going on, if anything."""
        output = self._output
        with output.lock:
            self._check()
            if kind is not Kind.CLOSE and stream in output.log.closed:
                raise closed_error(stream)
            self.last = output.add(self, kind, stream, data)
            if kind is Kind.CHECKPOINT:
                output.checkpoints[self.identity] = data
                return output.stored(self, self.last)
            return output.stored(self, None) if kind is not Kind.CLOSE and output.is_full else None

    def checkpoint(self, value: Any) -> None:
        data = encode_checkpoint(value)
        if self._is_in_coroutine():
            raise Fatal("checkpoint() would block the worker; in a coroutine, await acheckpoint()")
        self.block(self.add(Kind.CHECKPOINT, "", data))

    async def acheckpoint(self, value: Any) -> None:
        await self.wait(self.add(Kind.CHECKPOINT, "", encode_checkpoint(value)))

    def block(self, future: Future[None] | None) -> None:
        if future is None:
            return
        if self._is_in_coroutine():
            future.cancel()
            if self._output.unwritten_bytes > _UNWAITED_BYTES:
                raise BadInput(Code.LIMIT_EXCEEDED, "16 MB of chunks wait to be stored; in a coroutine, await awrite()")
        elif self._output.is_on_loop_thread:
            # The test kit executes `def` steps there, and has no crashes.
            future.cancel()
        else:
            self.waiting += 1
            try:
                future.result()
            finally:
                self.waiting -= 1
            self._check()

    async def wait(self, future: Future[None] | None) -> None:
        if future is not None:
            self.waiting += 1
            try:
                await asyncio.wrap_future(future)
            finally:
                self.waiting -= 1
            self._check()

    def _is_in_coroutine(self) -> bool:
        return asyncio._get_running_loop() is self._loop

    def _check(self) -> None:
        self._attempt.heartbeat()
        if self._returned:
            raise Refused(HAS_RETURNED)
        if self.broken is not None:
            raise Fatal(self.broken.message)

    def finish(self, succeeded: bool, then: Callable[[], None]) -> bool:
        """The step's code has returned. True if all that it wrote is stored; otherwise `then` is called once it is."""
        with self._output.lock:
            self._returned, self._succeeded = True, succeeded
            future = None if self._attempt.cancelled else self._output.stored(self, self.last)
        if future is not None:
            future.add_done_callback(lambda _: then())
        return future is None


class Writer(StreamWriter):
    __slots__ = ("_closed", "_name", "_step", "_writes")

    def __init__(self, step: StepOutput, name: str) -> None:
        self._step = step
        self._name = name
        self._closed = False
        self._writes = 0

    def write(self, value: Any) -> None:
        if (future := self._add(value)) is not None:
            self._step.block(future)

    async def awrite(self, value: Any) -> None:
        self._writes += 1
        if (future := self._add(value)) is not None:
            await self._step.wait(future)
        elif self._writes % _WRITES_PER_TURN == 1:
            await asyncio.sleep(0)

    def _add(self, value: Any) -> Future[None] | None:
        if self._closed:
            raise closed_error(self._name)
        kind = Kind.BINARY if isinstance(value, BINARY) else Kind.JSON
        return self._step.add(kind, self._name, encode_chunk(value, self._name))

    def close(self) -> None:
        # A `finally` block that closes must not hide why the step is ending.
        with suppress(Cancelled):
            if not self._closed:
                self._step.add(Kind.CLOSE, self._name, b"")
        self._closed = True
