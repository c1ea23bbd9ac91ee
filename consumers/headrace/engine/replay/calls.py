"""Calls and tasks: a small scheduler for workflow coroutines, whose order depends on the journal alone."""

import sys
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

from headrace.engine.failures import USE_CTX, Handling, Runaway
from headrace.model.errors import Cancelled, HeadraceError
from headrace.model.letters import Letter

Listener = Callable[["Call"], None]
# A signal, and the driver's clock when it arrived.
Arrived = tuple[int, Letter]

# How often code may catch an error and repeat its cause before it is taken to do so for ever.
REPEATS_ALLOWED = 8


class Driver:
    """Runs tasks whose calls have ended, one after another, until all of them wait."""

    __slots__ = (
        "__weakref__",
        "actions",
        "clock",
        "closed",
        "current",
        "drives",
        "handling",
        "ready",
        "refusals",
        "runaway",
        "scopes",
        "tasks",
        "unobserved",
    )

    def __init__(self) -> None:
        self.ready: list[Task] = []
        self.tasks: dict[Task, None] = {}
        self.current: Task | None = None
        # What a call that is made now lies within: tasks, `ctx.map` calls and lock sections.
        self.scopes: tuple[object, ...] = ()
        # Calls that nothing has awaited yet. A workflow does not complete before them.
        self.unobserved: dict[Call, None] = {}
        # Counts events, so that a race among calls that have already ended goes to the earliest.
        self.clock = 0
        self.drives = 0
        self.actions = 0
        self.handling = Handling()
        self.closed = False
        # Calls that have been refused since it was closed.
        self.refusals = 0
        self.runaway: Runaway | None = None

    def drive(self) -> None:
        # Tasks that become ready meanwhile join the end of the list.
        for task in self.ready:
            task.advance()
        self.ready.clear()
        self.drives += 1

    def abort(self, runaway: Runaway) -> None:
        """Run no more of the code. Its next call has no effect and never ends."""
        self.runaway = self.runaway or runaway
        self.closed, self.refusals = True, REPEATS_ALLOWED
        self.ready.clear()

    def close(self) -> None:
        """Unwind every coroutine. Calls made meanwhile by `finally` blocks raise, and do nothing."""
        self.closed = True
        self.ready.clear()
        if not self.tasks:
            return
        # Python reports a coroutine that catches GeneratorExit and waits again. Here that is no fault.
        report, sys.unraisablehook = sys.unraisablehook, _ignore
        try:
            for task in list(self.tasks):
                self.refusals = 0
                with suppress(BaseException):
                    task.context.run(task.coroutine.close)
        finally:
            sys.unraisablehook = report
        self.tasks.clear()

    def return_signals(self, signals: list[Arrived]) -> None:
        """Make signals unread again, which were taken for a value that no code will get."""


def _ignore(_: object) -> None:
    pass


class Call:
    __slots__ = ("done", "driver", "ended_at", "error", "listeners", "scopes", "value")

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.scopes = driver.scopes
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.ended_at = 0
        self.listeners: list[Listener] = []

    def __await__(self) -> Generator["Call", None, Any]:
        self.driver.unobserved.pop(self, None)
        while not self.done:
            yield self
        if self.error is not None:
            self.driver.handling.raised_by(self.error, self, self.driver.actions)
            raise self.error
        return self.value

    def listen(self, listener: Listener) -> None:
        self.driver.unobserved.pop(self, None)
        if self.done:
            listener(self)
        else:
            self.listeners.append(listener)

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        if self.done:
            return
        self.done, self.value, self.error = True, value, error
        self.ended_at = self.driver.clock = self.driver.clock + 1
        listeners, self.listeners = self.listeners, []
        for listener in listeners:
            listener(self)

    def cancel(self, reason: Cancelled) -> None:
        self.end(error=reason)

    def lose(self, reason: Cancelled) -> None:
        """Drop out of a race that it has lost, whether or not it has ended."""
        if not self.done:
            self.cancel(reason)

    def parts(self) -> list["Call"]:
        """Itself, and the calls that it groups."""
        return [self]

    def pop_signals(self) -> list[Arrived]:
        """The signals that went into its value. They are handed over once."""
        return []

    def stand_down(self) -> None:
        """Stop taking signals, because the `ctx.all` that it was part of has failed."""


class SignalCarrier(Call):
    """A call whose value may come from signals. Awaiting it hands them to the branch that awaits."""

    __slots__ = ()

    def __await__(self) -> Generator[Call, None, Any]:
        value = yield from super().__await__()
        signals, task = self.pop_signals(), self.driver.current
        if task is not None and task.parent is not None:
            task.signals += signals
        return value


class Task(SignalCarrier):
    __slots__ = ("_spent", "awaiting", "cancelled", "context", "coroutine", "doomed", "inner", "parent", "signals")

    def __init__(self, driver: Driver, coroutine: Coroutine[Any, Any, Any]) -> None:
        Call.__init__(self, driver)
        self.coroutine = coroutine
        self.awaiting: Call | None = None
        self.doomed: Cancelled | None = None
        self.cancelled = False
        self.parent = driver.current
        # As in asyncio, a branch starts with a copy of its maker's context variables.
        self.context = Context() if self.parent is None else copy_context()
        # The scopes of the calls that it makes.
        self.inner = () if self.parent is None else (*self.scopes, self)
        # The signals that a branch has been given and has not acted on.
        self.signals: list[Arrived] = []
        # Those that led to its latest step, with the drive in which that was called.
        self._spent: tuple[int, list[Arrived]] | None = None
        driver.tasks[self] = None

    def descends_from(self, other: "Task | None") -> bool:
        return self is other or (self.parent is not None and self.parent.descends_from(other))

    def advance(self) -> None:
        driver, context = self.driver, self.context
        outer, outer_scopes = driver.current, driver.scopes
        driver.current, driver.scopes = self, self.inner
        try:
            awaited, repeats = context.run(self.coroutine.send, None), 0
            while not isinstance(awaited, Call) or awaited.driver is not driver:
                error = HeadraceError(f"A workflow may await only its own ctx calls. {USE_CTX}")
                if (repeats := repeats + 1) > REPEATS_ALLOWED:
                    return driver.abort(Runaway.of(error))
                awaited = context.run(self.coroutine.throw, error)
        except StopIteration as stop:
            self._finish(stop.value, None)
        except MemoryError as error:
            driver.abort(Runaway.of(error))
        except BaseException as error:
            self._finish(None, error)
        else:
            self.awaiting = awaited
            awaited.listeners.append(self._wake)
            if self.doomed is not None:
                reason, self.doomed = self.doomed, None
                awaited.cancel(reason)
        finally:
            driver.current, driver.scopes = outer, outer_scopes

    def cancel(self, reason: Cancelled) -> None:
        """Raise `reason` where it waits. It ends when its clean-up has."""
        self.cancelled = True
        if self.awaiting is None:
            self.doomed = reason
        else:
            self.awaiting.cancel(reason)

    def act_on_signals(self, *, by_step: bool) -> None:
        self._spent = (self.driver.drives, self.signals) if by_step else None
        self.signals = []

    def pop_signals(self) -> list[Arrived]:
        """Hand over its signals. A branch that is under way keeps them, unless they led only to a step yet to start."""
        spent, self._spent = self._spent, None
        if self.done:
            signals, self.signals = self.signals, []
            return signals
        return spent[1] if spent is not None and spent[0] == self.driver.drives else []

    def _wake(self, _: Call) -> None:
        self.awaiting = None
        if not self.driver.closed:
            self.driver.ready.append(self)

    def _finish(self, value: Any, error: BaseException | None) -> None:
        self.driver.tasks.pop(self, None)
        self.end(value, error)
