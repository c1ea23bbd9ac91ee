"""A run's side of locking: the tickets that it wants or holds."""

from types import TracebackType
from typing import NoReturn

from headrace.engine.replay.generation import Generation
from headrace.engine.replay.recorded import CancelledChildEnd, Recorded
from headrace.model.call_keys import CallKind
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
    """`async with` holds the lock. It is left however the section ends, once the work begun inside has too."""

    def __init__(self, tickets: "Tickets", key: str, lock: Lock, whole_run: bool) -> None:
        self._tickets = tickets
        self._whole_run = whole_run
        self._lock = lock
        self.key = key
        self.ticket = ""
        self.exited = False
        self.grant: Grant

    def __enter__(self) -> NoReturn:
        raise TypeError("a lock may have to be waited for: write async with ctx.lock(...)")

    def __exit__(self, *_: object) -> None:
        """Python looks for it before it calls `__enter__`."""

    async def __aenter__(self) -> None:
        tickets, generation = self._tickets, self._tickets.generation
        # Sibling branches may queue for one key, but a section inside its own would wait for ever.
        if self.key in generation.summary.head.ancestor_locks or any(self.key == each.key for each in tickets.around()):
            raise RunFailed(Code.LOCK_DEADLOCK, f"The lock {self.key} is held by this run or by one that waits for it")
        self.task = generation.current
        self.grant = Grant(generation, generation.next_key(CallKind.LOCK.named(self.key), acts=False))
        self.join()
        try:
            await self.grant
        except BaseException:
            tickets.leave(self)
            raise
        if self.task is not None:
            generation.scopes = self.task.inner = (*self.task.inner, self)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        generation = self._tickets.generation
        if generation.closed:
            return
        if self.task is not None:
            self.task.inner = tuple(scope for scope in self.task.inner if scope is not self)
            generation.scopes = tuple(scope for scope in generation.scopes if scope is not self)
        for child in list(generation.children.values()):
            if isinstance(child, CancelledChildEnd):
                await child
        self.exited = True
        self._tickets.exited.append(self)
        self._tickets.leave_finished()

    def join(self, after: Grant | None = None) -> None:
        """Ask for the lock: at once, or when that other grant has come."""
        tickets = self._tickets
        ticket = self.ticket = tickets.generation.unique(f"{self.grant.key}/{tickets.round}")
        tickets.sections[ticket] = self
        if after is None:
            self._ask(ticket)
        else:
            after.listen(lambda _: self._ask(ticket))

    def _ask(self, ticket: str) -> None:
        tickets, lock = self._tickets, self._lock
        generation = tickets.generation
        # A fork asks only for the locks that it is inside once it is past the calls that it reuses.
        if generation.origins or ticket not in tickets.sections:
            return
        first = self._whole_run and not tickets.round and not generation.summary.generation_number
        max_hold_ms = None if lock.max_hold is None else to_ms(lock.max_hold)
        entry = JoinLock(ticket, self.key, None if first else generation.now, lock.on_conflict, lock.limit, max_hold_ms)
        generation.summary.add_once(ticket, entry)


class Tickets:
    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.sections: dict[str, Section] = {}
        # Sections that the code has left, and that keep their locks for work that goes on.
        self.exited: list[Section] = []
        # The operator's retry that new tickets belong to.
        self.round = generation.summary.saved.retries if generation.summary.saved else 0
        # Grants that a retried or forked run needs again before it may act.
        self.gates: list[Grant] = []

    @property
    def blocked(self) -> bool:
        return bool(self.gates) and not all(gate.done for gate in self.gates)

    def waiting_for(self) -> str | None:
        return next((gate.describe() for gate in self.gates if not gate.done), None)

    @property
    def refusal(self) -> BaseException | None:
        return next((gate.error for gate in self.gates if gate.error is not None), None)

    def around(self) -> list[Section]:
        """The sections that are held around the code that is running now."""
        current, scopes = self.generation.current, self.generation.scopes
        return [
            section
            for section in self.sections.values()
            if section in scopes
            or (not section.exited and section.grant.done and (current is None or current.descends_from(section.task)))
        ]

    def leave_finished(self) -> None:
        for section in [each for each in self.exited if not self.generation.has_work_within(each)]:
            self.exited.remove(section)
            self.leave(section)

    def leave(self, section: Section) -> None:
        self.sections.pop(section.ticket, None)
        if not self.generation.closed:
            section.grant.lose(Cancelled())
            self.generation.summary.leave(section.ticket)

    def rejoin(self, retry: int) -> None:
        """Ask again for the lock of every section that the code is in.

        The failure before a retry gave them up. A fork, for which `retry` is 0, has never had them.
        """
        self.round = retry
        sections, self.sections = self.sections, {}
        # One after another, as the code took them. Holding an inner lock alone could deadlock with the outer's holder.
        outer: Grant | None = None
        for section in sections.values():
            if retry:
                self.generation.summary.leave(section.ticket)
            if section.grant.done:
                section.grant = Grant(self.generation, section.grant.key.follow_up(retry))
                self.gates.append(section.grant)
            section.join(outer)
            outer = section.grant if section.grant in self.gates else outer
