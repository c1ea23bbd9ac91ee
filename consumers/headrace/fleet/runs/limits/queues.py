"""What the rounds of all divisions read and write, batched; and the waking of runs whose turn is near."""

from collections.abc import Callable, Sequence

from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.runs import FINISHED, STORED_FORMAT
from headrace.model.step_limits import Division, StepTicket
from headrace.plumbing.batching import Batched, BatchedEach
from headrace.store.decoding import decode
from headrace.store.schema import DIVISIONS
from headrace.store.store import Store

_COUNT_KEPT_MS = 1000
_COUNTS_KEPT = 10_000


class Queues:
    def __init__(
        self, store: Store, tasks: Tasks, lease: Lease, resumes: ResumeSender, local: LocalRuns, most_waiting: int
    ) -> None:
        self._store = store
        self._lease = lease
        self._resumes = resumes
        self._local = local
        self._most_waiting = most_waiting
        # By workspace: until when its count of tickets holds, and that count.
        self._counts: dict[str, tuple[int, int]] = {}
        tickets = store.step_tickets
        self.now: Callable[[], int] = store.now
        self.front, self.last_turn = tickets.front, tickets.last_turn
        self._read = Batched(tasks, store.step_limits.read)
        self.replace = BatchedEach(tasks, store.step_limits.replace, width=2)
        self.get = Batched(tasks, tickets.get)
        self.insert = Batched(tasks, tickets.insert)
        self.renew = Batched(tasks, tickets.renew)
        self.remove = Batched(tasks, tickets.remove)
        self.remove_earlier = Batched(tasks, tickets.remove_earlier)
        self.call = Batched(tasks, self._call)
        self.set_aside = Batched(tasks, self._set_aside)
        self.living = Batched(tasks, self._living)

    async def read(self, id: str, workspace: str | None) -> Division:
        if (document := (await self._read([id])).get(id)) is None:
            return Division(id=id, v=STORED_FORMAT, workspace=workspace)
        return decode(DIVISIONS, document, Division)

    async def room_for(self, workspace: str) -> int:
        """How many more of its steps may wait."""
        until, count = self._counts.get(workspace, (0, 0))
        if until <= self.now():
            if len(self._counts) > _COUNTS_KEPT:
                self._counts.clear()
            count = await self._store.step_tickets.count(self._most_waiting, workspace=workspace)
            self._counts[workspace] = (self.now() + _COUNT_KEPT_MS, count)
        return self._most_waiting - count

    def note_joined(self, workspace: str) -> None:
        until, count = self._counts.get(workspace, (0, 0))
        self._counts[workspace] = (until, count + 1)

    async def _living(self, _: Sequence[str]) -> set[str]:
        return {worker["_id"] for worker in await self._store.workers.all()}

    async def _call(self, tickets: list[StepTicket]) -> None:
        """If this worker dies half-way, the runs are woken when their tickets are set aside."""
        await self._store.step_tickets.mark_called([each.id for each in tickets], self.now())
        await self._wake(tickets)

    async def _set_aside(self, tickets: list[StepTicket]) -> None:
        """A run is woken first, since nothing calls it afterwards."""
        await self._wake(tickets)
        await self._store.step_tickets.set_aside(tickets)

    async def _wake(self, tickets: Sequence[StepTicket]) -> None:
        """Have the runs ask for their permits again. The tickets of those that have ended are removed."""
        store, local = self._store, self._local
        keys = list(dict.fromkeys(each.run for each in tickets))
        claimed = set(await local.claim(await store.heads.waiting([key for key in keys if not local.has(key)])))
        if not (keys := [key for key in keys if key not in claimed]):
            return
        await store.inbox.ring(keys)
        heads = await store.heads.peek(keys, ("status", "owner", "mail", "lane", "workspace", "due"))
        for key, head in heads.items():
            if head.get("owner") == self._lease.owner:
                local.notice_mail(key, head["mail"])
            elif "due" in head:
                self._resumes.nudge(head["lane"], head["workspace"], head["due"])
        ended = {key for key in keys if key not in heads or heads[key].get("status") in FINISHED}
        if stale := [(each.id, each.epoch) for each in tickets if each.run in ended]:
            await self.remove(stale)
