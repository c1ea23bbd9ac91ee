"""The effects that an owned run has stored, carried out in order and one batch at a time."""

from typing import Protocol

from headrace.engine.replay.summary import is_awaited
from headrace.fleet.effects.outbox import Outbox
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.steps import RunSteps
from headrace.fleet.runtime.supervision import cause_of
from headrace.model.journal import Ended, Entry, LeaveLock
from headrace.model.runs import Head, Status


class _Run(Protocol):
    env: Environment
    head: Head
    gone: bool
    seq: int

    @property
    def ended(self) -> Ended | None: ...
    def advance(self) -> None: ...
    def park(self, reason: str) -> None: ...


class RunEffects:
    """It is given its run with each call, so that the two are freed without a collection."""

    __slots__ = ("_broken", "are_repeats", "busy", "done_seq", "lock_is_here", "waiting")

    def __init__(self, done_seq: int) -> None:
        self.waiting: list[Entry] = []
        # The first page whose effects may not have been carried out.
        self.done_seq = done_seq
        self.busy = self._broken = False
        # An earlier owner may have carried out those that wait.
        self.are_repeats = False
        # Whether its lock's grant should come from this worker.
        self.lock_is_here = False

    def add(self, effect: Entry) -> None:
        if not self._broken:
            self.waiting.append(effect)

    def carry_out(self, run: _Run, outbox: Outbox, steps: RunSteps) -> None:
        if not self.busy:
            self.busy = True
            run.env.tasks.spawn(self._carry_out(run, outbox, steps), essential=True)

    async def _carry_out(self, run: _Run, outbox: Outbox, steps: RunSteps) -> None:
        while self.waiting and not run.gone:
            effects, self.waiting, seq = self.waiting, [], run.seq
            awaited = run.ended is not None and is_awaited(run.head, run.ended)
            if awaited or any(isinstance(effect, LeaveLock) for effect in effects):
                # A lock, or a parent's clean-up, must outlast a thread that has not yet given up.
                await steps.cancelled_ones_gone()
            try:
                lock_is_here = await outbox.carry_out(run.head, effects, repeated=self.are_repeats)
            except Exception as error:
                self._broken = True
                self.waiting.clear()
                run.park(f"a worker that can carry out its effects: {cause_of(error)}")
            else:
                self.done_seq, self.are_repeats = seq, False
                self.lock_is_here = self.lock_is_here if lock_is_here is None else lock_is_here
        self.busy = False
        run.advance()

    def refuse_mail(self, run: _Run, unattended: UnattendedMail, status: Status) -> None:
        """Answer what is left in the inbox of a run that has ended."""

        async def refuse() -> None:
            await unattended.refuse({run.head.key: status})
            self.busy = False
            run.advance()

        self.busy = True
        run.env.tasks.spawn(refuse(), essential=True)
