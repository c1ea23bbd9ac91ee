"""The blocking handle on one run."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from headrace.client.async_run import SAME_INPUT, AsyncRun
from headrace.client.blocking import Blocking, blocking
from headrace.client.streams import Chunks
from headrace.model.durations import Duration
from headrace.model.streams import Chunk

Result = TypeVar("Result")


class Run(Blocking, Generic[Result]):
    """A handle on one run."""

    __slots__ = ()
    _wrapped: AsyncRun[Result]

    def __repr__(self) -> str:
        return repr(self._wrapped)

    @property
    def run_id(self) -> str:
        return self._wrapped.run_id

    id = run_id

    @property
    def workspace(self) -> str:
        return self._wrapped.workspace

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the run to end, and return its result.

        Raises RunFailed if it failed or was cancelled, and TimeoutError if it has not ended in time.
        """
        return self._runner.call(self._wrapped.result(timeout))

    def fork(self, from_step: str, *, run_id: str | None = None) -> "Run[Result]":
        """Start a new run on today's code, which reuses the results from before a call such as "charge#1"."""
        return Run(self._runner, self._runner.call(self._wrapped.fork(from_step, run_id=run_id)))

    def restart(self, *, input: Any = SAME_INPUT, run_id: str | None = None) -> "Run[Result]":
        """Start a new run of the same workflow, which reuses nothing."""
        return Run(self._runner, self._runner.call(self._wrapped.restart(input=input, run_id=run_id)))

    def stream(self, name: str, *, after: str | None = None, timeout: Duration | None = None) -> Iterator[Chunk]:
        """Iterate over a stream's chunks, from its start or `after` a chunk's id, until it is closed or the run ends.

        The run need not exist yet. Raises TimeoutError if no chunk comes for as long as `timeout`.
        """
        return Chunks(self._runner, self._wrapped._reader(name, after), timeout)

    streams = blocking(AsyncRun.streams)
    describe = blocking(AsyncRun.describe)
    timeline = blocking(AsyncRun.timeline)
    signal = blocking(AsyncRun.signal)
    update = blocking(AsyncRun.update)
    query = blocking(AsyncRun.query)
    state = blocking(AsyncRun.state)
    stream_url = blocking(AsyncRun.stream_url)
    revoke_stream_url = blocking(AsyncRun.revoke_stream_url)
    revoke_stream_urls = blocking(AsyncRun.revoke_stream_urls)
    cancel = blocking(AsyncRun.cancel)
    retry = blocking(AsyncRun.retry)
    delete = blocking(AsyncRun.delete)
