"""A run's side of locking: the tickets that it wants or holds."""

from types import TracebackType

from headrace.engine.calls import Call
from headrace.engine.turn import Farewell, Recorded, Turn
from headrace.model.durations import to_ms
from headrace.model.errors import Cancelled, Code, RunFailed
from headrace.model.journal import Failed, JoinLock
from headrace.sdk.locks import Lock


class Grant(Recorded):
    __slots__ = ()

    def exception(self, entry: Failed) -> BaseException:
        if entry.failure.code == Code.SUPERSEDED:
            return Cancelled(entry.failure.message, entry.failure.code)
        return super().exception(entry)


class Section:
    """`async with` holds the lock. It is left however the section ends."""

    def __init__(self, tickets: "Tickets", key: str, lock: Lock, whole_run: bool) -> None:
        self._tickets = tickets
        self._whole_run = whole_run
        self._lock = lock
        self.key = key
        self.ticket = ""
        self.grant: Grant

    async def __aenter__(self) -> None:
        tickets, turn = self._tickets, self._tickets.turn
        # Sibling branches may queue for one key, but a section inside its own would wait for ever.
        if self.key in turn.books.head.ancestor_locks or self.key in tickets.held_here():
            raise RunFailed(Code.LOCK_DEADLOCK, f"The lock {self.key} is held by this run or by one that waits for it")
        self.task = turn.current
        self.grant = Grant(turn, turn.next_key(f"@lock {self.key}", acts=False))
        self.join()
        try:
            await self.grant
        except BaseException:
            tickets.leave(self)
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        turn = self._tickets.turn
        for child in [] if turn.closed else list(turn.children.values()):
            if isinstance(child, Farewell):
                await child
        self._tickets.leave(self)

    def join(self) -> None:
        tickets, lock = self._tickets, self._lock
        turn = tickets.turn
        self.ticket = turn.unique(f"{self.grant.key}/{tickets.round}")
        tickets.sections[self.ticket] = self
        first = self._whole_run and not tickets.round and not turn.books.generation
        max_hold_ms = None if lock.max_hold is None else to_ms(lock.max_hold)
        entry = JoinLock(self.ticket, self.key, None if first else turn.now, lock.on_conflict, lock.limit, max_hold_ms)
        turn.books.add_once(self.ticket, entry)


class Tickets:
    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.sections: dict[str, Section] = {}
        # The operator's retry that new tickets belong to.
        self.round = turn.books.saved.retries if turn.books.saved else 0
        # Grants that a retried run needs again before it may act.
        self.gates: list[Call] = []

    @property
    def blocked(self) -> bool:
        return bool(self.gates) and not all(gate.done for gate in self.gates)

    @property
    def refusal(self) -> BaseException | None:
        return next((gate.error for gate in self.gates if gate.error), None)

    def held_here(self) -> tuple[str, ...]:
        """The keys held around the code that is running now."""
        current = self.turn.current
        return tuple(
            section.key
            for section in self.sections.values()
            if section.grant.done and (current is None or current.descends_from(section.task))
        )

    def leave(self, section: Section) -> None:
        self.sections.pop(section.ticket, None)
        if not self.turn.closed:
            section.grant.lose(Cancelled())
            self.turn.books.leave(section.ticket)

    def rejoin(self, retry: int) -> None:
        """A retry passes the same locks: every section that it is in asks again."""
        self.round = retry
        sections, self.sections = self.sections, {}
        for section in sections.values():
            self.turn.books.leave(section.ticket)
            if section.grant.done:
                section.grant = Grant(self.turn, f"{section.grant.key}.{retry}")
                self.gates.append(section.grant)
            section.join()
