"""An event loop whose clock jumps to the next timer when nothing is ready, so that days pass at once."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, TypeVar

T = TypeVar("T")

START = datetime(2030, 1, 1, tzinfo=UTC)
START_MS = int(START.timestamp() * 1000)


class Stalled(RuntimeError):
    """Every task waits, and no timer is left to wake one."""


def clock_ms(loop: asyncio.AbstractEventLoop | None = None) -> int:
    """The date that a loop's time stands for."""
    return START_MS + round((loop or asyncio.get_running_loop()).time() * 1000)


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0
    holds = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:
            # With only the loop's own wake-up socket registered, there is nothing to ask the system.
            return super().select(0) if len(self.get_map()) > 1 else []
        events = super().select(None if self.holds else 0)
        if not events and not self.holds:
            if timeout is None:
                raise Stalled("every task is waiting, and no timer is left to wake one")
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """The same program takes the same course every time, as long as it uses no threads or sockets."""

    def __init__(self, selector: JumpingSelector | None = None) -> None:
        self._jumping = selector or JumpingSelector()
        super().__init__(self._jumping)
        # After some months a float cannot tell nanoseconds apart, and timers would never be due.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._jumping.now

    @contextmanager
    def held(self) -> Iterator[None]:
        """Stop the clock while a task awaits something real: a thread, a process or a socket."""
        self._jumping.holds += 1
        try:
            yield
        finally:
            self._jumping.holds -= 1

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """Call the function on the loop's next turn: a thread would finish at a different moment each time."""
        future: asyncio.Future[T] = self.create_future()

        def call() -> None:
            if future.cancelled():
                return
            try:
                future.set_result(func(*args))
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:
                future.set_exception(error)

        self.call_soon(call)
        return future


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` in virtual time."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)
