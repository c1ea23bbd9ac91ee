"""One generation's code, driven by outcomes until it returns, raises or no longer fits its journal."""

from collections.abc import Sequence

from msgspec import Raw

from headrace.engine.failures import Runaway, describe, ending, stopped
from headrace.engine.replay import programs
from headrace.engine.replay.calls import Task
from headrace.engine.replay.closing import Closing
from headrace.engine.replay.context import Continue, RunContext
from headrace.engine.replay.generation import Generation, Mismatch
from headrace.engine.replay.loading import Loading, load_entry, load_value
from headrace.model.call_keys import EXECUTIONS, STATE, CallKind
from headrace.model.errors import Cancelled, HeadraceError
from headrace.model.journal import (
    Adopted,
    Consume,
    Done,
    Ended,
    Entry,
    Fact,
    Failed,
    Forked,
    Interrupted,
    Outcome,
    Received,
    Retried,
    Saved,
    Started,
)
from headrace.model.large_values import references_of
from headrace.model.letters import Letter
from headrace.model.payloads import types_of, with_types
from headrace.model.runs import Failure, Status
from headrace.sdk.app import WorkflowDefinition

_DEADLOCKED = "Its branches await one another, so none can go on; await only calls that do not wait for this branch"
_NOTES = (Consume, Adopted, Saved, Started)
_FORK_EARLIER = "; cancel this fork, and fork from an earlier step or restart the run"


def is_note(entry: Entry) -> bool:
    """Whether it says nothing of how far the code has come."""
    return isinstance(entry, _NOTES) or (
        type(entry) is Fact and (entry.call == STATE or entry.call.startswith(EXECUTIONS))
    )


class Interpreter:
    """Every outcome reaches the code through `apply`, whether it has just happened or is being replayed."""

    def __init__(self, definition: WorkflowDefinition, generation: Generation) -> None:
        self.generation = generation
        self.is_entity = definition.is_entity
        # None until the code is started. For an entity, that is when it is given a message.
        self.main: Task | None = None
        # Why the generation is over. Once it is set, nothing more may be applied.
        self.verdict: Closing | Mismatch | Runaway | None = None
        self._definition = definition
        self._context = self._make_context()
        self.tickets = self._context._tickets
        self._replaying = False
        self._interrupted = False
        # The run's input, from its loading until the code is started.
        self._input: bytes | None = None
        # In a replay, an interruption that came when the code was already over.
        self._late: Failure | None = None
        saved = generation.summary.saved
        if saved is not None and saved.tags:
            generation.summary.tags = saved.tags
        for letter in saved.signals if saved else ():
            generation.signals.receive(letter)

    def load_input(self) -> Loading[None]:
        head = self.generation.summary.head
        self._input = yield from load_value(head.input, head.types)

    def replay(self, history: Sequence[Entry]) -> Loading[None]:
        """Bring the code as far as the journal. Its ending, if it gets there, waits for the next `drive`."""
        generation, summary = self.generation, self.generation.summary
        last = len(history) - 1
        while last >= 0 and is_note(history[last]):
            last -= 1
        self._replaying, generation.recorded_further = True, last >= 0
        # What leads from a new fork's last reused result to its first call is new code, and takes patches.
        is_new_fork = last >= 0 and type(history[last]) is Forked
        new_from = _last_reused(history) if is_new_fork else len(history)
        generation.replaying = generation.replaying and new_from >= 0
        if not (self.is_entity and summary.generation_number):
            self.start()
        try:
            for position, entry in enumerate(history):
                if isinstance(entry, Outcome) and self.verdict is None:
                    generation.recorded_further = position < last
                    generation.replaying = generation.replaying and position < new_from
                    if (type(entry) is Done and entry.notes is None) or not references_of(entry):
                        self.apply(entry)
                        continue
                    # Calls that have ended would otherwise hold their values until the replay is over.
                    generation.startable[:] = [call for call in generation.startable if not call.done]
                    self.apply((yield from load_entry(entry)))
            for key, attempt in summary.attempts.items():
                generation.check_origin(key, attempt.notes)
        except Mismatch as error:
            self._stop_at(error)
        self._replaying = generation.recorded_further = False
        if self.verdict is None and (summary.children or summary.attempts):
            for call in (call for call in (*summary.children, *summary.attempts) if not generation.made(call)):
                self.verdict = Mismatch(
                    f"the replay does not fit: the journal has {call}, which the code no longer calls"
                )
                break

    def start(self, letter: Letter | None = None) -> None:
        """Call the workflow, or an entity's `run` or its handler for this letter."""
        generation, definition, context = self.generation, self._definition, self._context
        saved, head = generation.summary.saved, generation.summary.head
        first_input, self._input = self._input or with_types(head.input, head.types), None
        input = first_input if saved is None else with_types(saved.data, saved.types)
        if not self.is_entity:
            self.main = Task(generation, programs.run_workflow(context, definition, input))
        elif saved is None or letter is None:
            self.main = Task(generation, programs.start_entity(context, definition, first_input))
        else:
            self.main = Task(generation, programs.handle_message(context, definition, input, letter))
        generation.ready.append(self.main)
        self.drive()

    def apply(self, entry: Outcome, new: Sequence[Entry] = ()) -> None:
        """Let the code hear of an outcome. `new` are the entries that record it, unless the journal has them.

        A result that does not fit its type hint raises Undecodable, and changes nothing.
        """
        generation = self.generation
        if not isinstance(entry, (Done, Failed)):
            for each in new:
                generation.summary.add(each)
            self._apply_news(entry)
            return
        # What came while the run was closing does not reach its code in a replay either.
        if self._replaying and self._is_over and entry.call.kind == CallKind.CHILD and entry.call in generation.open:
            return
        if (call := generation.open.get(entry.call)) is None:
            self._stop_at(generation.mismatch(entry.call))
        else:
            generation.deliver(call, entry, new)
            self.drive()

    def drive(self) -> None:
        """Run the code until all of it waits, and see whether that was its end."""
        generation, main, tickets = self.generation, self.main, self.tickets
        generation.drive()
        if not (generation.open or main is None or main.done or generation.signals.waits):
            generation.abort(Runaway.of(HeadraceError(_DEADLOCKED)))
        if generation.runaway is not None:
            self.verdict = generation.runaway
            return
        if tickets.exited:
            tickets.leave_finished()
        if main is None or self._replaying:
            return
        if generation.state is not None:
            generation.summary.set_state(generation.state, generation.now)
            generation.state = None
        if main.done:
            self._conclude(main)
        elif tickets.gates and not generation.summary.interrupted and (refused := tickets.refusal) is not None:
            self.verdict = Closing(ending(refused, generation.handling, generation.actions, generation.now))

    @property
    def _is_over(self) -> bool:
        return self.main is not None and self.main.done

    def _make_context(self) -> RunContext:
        return RunContext(self.generation, self._definition)

    def _apply_news(self, entry: Outcome) -> None:
        """For the outcomes that answer no call."""
        generation = self.generation
        match entry:
            case Received() if self.is_entity and entry.letter.request is None:
                self.start(entry.letter)
                return
            case Received():
                generation.signals.receive(entry.letter)
            case Interrupted() if self.main is None:
                self.verdict = Closing(stopped(entry.failure, generation.now))
                return
            case Interrupted() if self._is_over:
                self._late = entry.failure
            # Once only, so that a second cancel does not cut the clean-up short.
            case Interrupted() if not (generation.shielded or self._interrupted):
                self._interrupted = True
                generation.interrupt(Cancelled(entry.failure.message, entry.failure.code))
            case Retried():
                self.tickets.rejoin(entry.count)
            case Forked():
                generation.leave_origin()
                if not generation.origins:
                    self.tickets.rejoin(0)
        self.drive()

    def _stop_at(self, mismatch: Mismatch) -> None:
        error = self.main.error if self.main is not None else None
        raises = "" if error is None else f" and raises {describe(error).message}"
        self.verdict = Mismatch(f"{mismatch}{raises}{_FORK_EARLIER if self.generation.origins else ''}")

    def _conclude(self, main: Task) -> None:
        generation, error = self.generation, main.error
        if isinstance(error, Mismatch):
            self.verdict = error
            return
        if isinstance(error, Continue):
            closing = Closing(None, error.input)
        elif error is not None:
            closing = Closing(ending(error, generation.handling, generation.actions, generation.now), error=error)
        elif isinstance(main.value, programs.Handled):
            closing = Closing(None, *main.value)
        else:
            closing = Closing(Ended(Status.COMPLETED, generation.now, Raw(main.value), types=types_of(main.value)))
        if self._late is not None:
            closing.interrupt(self._late, generation.now)
        self.verdict = closing


def _last_reused(history: Sequence[Entry]) -> int:
    reused = (index for index, each in enumerate(history) if isinstance(each, Outcome) and type(each) is not Forked)
    return max(reused, default=-1)
