"""Calls and tasks: a small scheduler for workflow coroutines, whose order depends on the journal alone."""

from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from headrace.model.errors import Cancelled, HeadraceError

Listener = Callable[["Call"], None]

_FOREIGN_AWAIT = (
    "A workflow may await only ctx calls. Use ctx.sleep for asyncio.sleep, ctx.all for asyncio.gather and "
    "ctx.race for asyncio.wait or wait_for, and move I/O into a step called with ctx.step."
)


class Driver:
    """Runs tasks whose calls have ended, one after another, until all of them wait."""

    def __init__(self) -> None:
        self.ready: list[Task] = []
        self.tasks: dict[Task, None] = {}
        self.current: Task | None = None
        # Calls that nothing has awaited yet. A workflow does not complete before them.
        self.unobserved: dict[Call, None] = {}
        # Counts events, so that a race among calls that have already ended goes to the earliest.
        self.clock = 0
        self.actions = 0
        self.closed = False

    def drive(self) -> None:
        # Tasks that become ready meanwhile join the end of the list.
        for task in self.ready:
            task.advance()
        self.ready.clear()

    def close(self) -> None:
        """Unwind every coroutine. Calls made meanwhile by `finally` blocks raise, and do nothing."""
        self.closed = True
        self.ready.clear()
        for task in list(self.tasks):
            with suppress(BaseException):
                task.coroutine.close()
        self.tasks.clear()


class Call:
    __slots__ = ("done", "driver", "ended_at", "error", "listeners", "value")

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.ended_at = 0
        self.listeners: list[Listener] = []

    def __await__(self) -> Generator["Call", None, Any]:
        self.driver.unobserved.pop(self, None)
        if not self.done:
            yield self
        if self.error is not None:
            # Remembered so that a retry can tell whether the workflow acted on this failure.
            vars(self.error).setdefault("headrace_actions", self.driver.actions)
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
        """It lost a race, whether or not it has ended."""
        if not self.done:
            self.cancel(reason)


class Task(Call):
    __slots__ = ("awaiting", "cancelled", "coroutine", "doomed", "parent")

    def __init__(self, driver: Driver, coroutine: Coroutine[Any, Any, Any]) -> None:
        super().__init__(driver)
        self.coroutine = coroutine
        self.awaiting: Call | None = None
        self.doomed: Cancelled | None = None
        self.cancelled = False
        self.parent = driver.current
        driver.tasks[self] = None

    def descends_from(self, other: "Task | None") -> bool:
        return self is other or (self.parent is not None and self.parent.descends_from(other))

    def advance(self) -> None:
        outer, self.driver.current = self.driver.current, self
        try:
            awaited = self.coroutine.send(None)
            while not isinstance(awaited, Call):
                awaited = self.coroutine.throw(HeadraceError(_FOREIGN_AWAIT))
        except StopIteration as stop:
            self._finish(stop.value, None)
        except MemoryError:
            raise
        except BaseException as error:
            self._finish(None, error)
        else:
            self.awaiting = awaited
            awaited.listeners.append(self._wake)
            if self.doomed is not None:
                reason, self.doomed = self.doomed, None
                awaited.cancel(reason)
        finally:
            self.driver.current = outer

    def cancel(self, reason: Cancelled) -> None:
        """Raise `reason` where it waits. It ends when its clean-up has."""
        self.cancelled = True
        if self.awaiting is None:
            self.doomed = reason
        else:
            self.awaiting.cancel(reason)

    def _wake(self, _: Call) -> None:
        self.awaiting = None
        self.driver.ready.append(self)

    def _finish(self, value: Any, error: BaseException | None) -> None:
        self.driver.tasks.pop(self, None)
        self.end(value, error)


class Group(Call):
    __slots__ = ("members",)

    def __init__(self, driver: Driver, members: Sequence[Call]) -> None:
        super().__init__(driver)
        self.members = members
        driver.unobserved[self] = None

    def cancel(self, reason: Cancelled) -> None:
        self.end(error=reason)
        for member in self.members:
            member.lose(reason)

    def _listen_in_order(self, listener: Listener) -> None:
        for member in sorted(self.members, key=lambda member: (not member.done, member.ended_at)):
            member.listen(listener)


class All(Group):
    __slots__ = ("_left",)

    def __init__(self, driver: Driver, members: Sequence[Call]) -> None:
        super().__init__(driver, members)
        self._left = len(members)
        if not members:
            self.end([])
        self._listen_in_order(self._member_ended)

    def _member_ended(self, member: Call) -> None:
        self._left -= 1
        if member.error is not None:
            self.end(error=member.error)
        elif not self._left:
            self.end([each.value for each in self.members])


class Race(Group):
    __slots__ = ()

    def __init__(self, driver: Driver, members: Sequence[Call]) -> None:
        super().__init__(driver, members)
        self._listen_in_order(self._member_ended)

    def _member_ended(self, winner: Call) -> None:
        if self.done:
            return
        self.end((self.members.index(winner), winner.value), winner.error)
        reason = Cancelled("It lost a race")
        # Latest first, so that signals which go back to their buffer keep their order.
        for member in reversed(self.members):
            if member is not winner:
                member.lose(reason)


class Window(Call):
    """Takes calls from `calls` as earlier ones end, keeping at most `width` open."""

    __slots__ = ("_calls", "_collect", "_open", "_results")

    def __init__(self, driver: Driver, calls: Iterator[Call], width: int, collect: bool) -> None:
        super().__init__(driver)
        self._calls = calls
        self._collect = collect
        self._open: dict[Call, int] = {}
        self._results: list[Any] = []
        driver.unobserved[self] = None
        while len(self._open) < width and self._take():
            pass

    def cancel(self, reason: Cancelled) -> None:
        self.end(error=reason)
        for member in list(self._open):
            member.lose(reason)

    def _take(self) -> bool:
        try:
            member = next(self._calls, None)
        except Exception as error:
            self.end(error=error)
            return False
        if member is None:
            if not self._open:
                self.end(self._results)
            return False
        self._open[member] = len(self._results)
        self._results.append(None)
        member.listen(self._member_ended)
        return True

    def _member_ended(self, member: Call) -> None:
        index = self._open.pop(member)
        if member.error is not None and (not self._collect or isinstance(member.error, Cancelled)):
            self.end(error=member.error)
        elif not self.done:
            self._results[index] = member.value if member.error is None else member.error
            self._take()
