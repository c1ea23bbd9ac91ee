"""What steps have done and are doing. No process owns it, so it outlives them all."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from headrace.model.runs import scoped
from tests.simulation.violations import expect


@dataclass
class Within:
    """What a workflow tells its step about the place that it is called from."""

    # Per lock, a name for the section that holds it.
    locks: dict[str, str] = field(default_factory=dict)
    # The runs whose compensation must not begin before the step has ended.
    under: list[str] = field(default_factory=list)
    # The run that it compensates for.
    undoes: str | None = None


@dataclass(eq=False)
class Start:
    key: str
    label: str
    at: float
    # The run whose lock it works under.
    holder: str
    idempotency_key: str
    within: Within
    process: object = field(repr=False)
    owner: str
    # How often an operator had retried the run.
    retries: int

    @property
    def is_orphan(self):
        """Its worker has died, was declared dead or ran out of drain time, so nothing can wait for it."""
        process = self.process
        return (
            process.dead.done() or process.is_overdue or not process.world.server.count("workers", {"_id": self.owner})
        )


class Ledger:
    def __init__(self, world):
        self._world = world
        self.starts = []
        # By call, the latest checkpoint that its step was told is durable.
        self.checkpoints = {}
        self._executing = {}
        self._undone = set()

    @contextmanager
    def executing(self, step, label, given=None, within=None):
        """Gives a value that no other attempt gets, so that acting on an unrecorded result shows."""
        world, head = self._world, step.head
        key, holder = scoped(step.workspace, step.run_id), head.parent or step.run_id
        now, within = world.loop.time(), within or Within()
        start = Start(key, label, now, holder, step.idempotency_key, within, step.resources, head.owner, head.retries)
        with world.checking():
            world.checkers.step_started(step, given)
            self._in_order(start)
        self.starts.append(start)
        self._executing[start] = None
        try:
            yield f"value {len(self.starts)}"
        finally:
            del self._executing[start]

    def _in_order(self, start):
        within = start.within
        expect("in order", self._undone.isdisjoint(within.under), "work began after its compensation", start)
        if within.undoes is not None:
            self._undone.add(within.undoes)
        for other in (each for each in self._executing if not each.is_orphan):
            shared = [
                lock for lock, section in within.locks.items() if other.within.locks.get(lock, section) != section
            ]
            expect("in order", not shared, "a lock had two holders", other, start)
            expect("in order", within.undoes not in other.within.under, "compensated too soon", other, start)
            is_same_step = (other.idempotency_key, other.retries) == (start.idempotency_key, start.retries)
            expect("in order", not is_same_step, "two attempts at once", other, start)

    def of(self, workspace):
        return [start for start in self.starts if start.key.startswith(scoped(workspace, ""))]

    def no_more_inside_than(self, limit, lock):
        spans = {}
        for index, start in enumerate(self.starts):
            if start.label == f"inside {lock}":
                spans[start.holder] = (spans.get(start.holder, (index,))[0], index)
        for first, _ in spans.values():
            inside = [key for key, span in spans.items() if span[0] <= first <= span[1]]
            expect("recorded once", len(inside) <= limit, "a lock was held too often", inside)
