"""One checker per guarantee. They watch the services and the ledger of steps, never a worker's own account."""

import json
from collections import Counter
from typing import NamedTuple

from headrace.model import records
from headrace.model.runs import scoped
from headrace.model.topics import DEAD_LETTER, LANES


class Violation(AssertionError):
    def __init__(self, guarantee, about):
        super().__init__(f"{guarantee}: " + "\n".join(map(str, about)))
        self.guarantee = guarantee


def expect(guarantee, holds, *about):
    if not holds:
        raise Violation(guarantee, about)


class Start(NamedTuple):
    key: str
    label: str
    at: float
    # The run whose lock it works under.
    holder: str


class Checkers:
    def __init__(self, world):
        self._world = world
        self._server = world.server
        self.starts = []
        self.may_stay_open = set()
        self._pages = set()
        self._generations = Counter()
        self._recorded = set()
        self._recorded_values = set()
        self._idempotency_keys = {}
        self._checked_offsets = Counter()

    def nothing_lost(self):
        """Every record below a committed offset is a head, a letter or a dead letter."""
        cluster = self._world.cluster
        for lane in LANES:
            for partition, committed in cluster.groups[lane].committed.items():
                first, self._checked_offsets[lane, partition] = self._checked_offsets[lane, partition], committed
                for record in (
                    each for each in cluster.topics[lane][partition].records if first <= each.offset < committed
                ):
                    expect("nothing lost", self._is_kept(record), record)

    def _is_kept(self, record):
        try:
            message = json.loads(record.value)
        except ValueError:
            place = {records.ORIGIN_PARTITION: b"%d" % record.partition, records.ORIGIN_OFFSET: b"%d" % record.offset}
            return any(place.items() <= each.headers.items() for each in self._world.cluster.records(DEAD_LETTER))
        key = scoped(message["workspace"], message["run_id"])
        if message["type"] in ("start", "resume"):
            return self._server.count("runs", {"_id": key})
        return self._server.count("mail", {"_id": f"{key}/{message['type']}:{message['id']}"})

    def recorded_once(self, pages):
        """Called with the journal pages that a write has just added."""
        for page in pages:
            if page["_id"] in self._pages or "entries" not in page:
                continue
            self._pages.add(page["_id"])
            key = page["_id"].rpartition("/")[0]
            for kind, *fields in json.loads(page["entries"]):
                if kind == "saved":
                    self._generations[key] = fields[0]
                elif kind == "done":
                    call = (key, self._generations[key], fields[0])
                    expect("recorded once", call not in self._recorded, "recorded twice", call)
                    self._recorded.add(call)
                    self._recorded_values.add(str(fields[2]))

    def step_started(self, step, label, given):
        """A recorded step never starts, and no step is given a result that is not recorded."""
        world, key = self._world, scoped(step.workspace, step.run_id)
        call = (key, step.call.turn.books.generation, step.call.key)
        try:
            expect("recorded once", call not in self._recorded, "started after it was recorded", call)
            expect("recorded once", given is None or given in self._recorded_values, "given an unrecorded value", call)
            expect("recorded once", self._idempotency_keys.setdefault(step.idempotency_key, call) == call, call)
        except Violation as violation:
            world.faulted(violation)
        self.starts.append(Start(key, label, world.loop.time(), step.head.parent or step.run_id))
        return f"value {len(self.starts)}"

    def no_more_inside_than(self, limit, lock):
        spans = {}
        for index, start in enumerate(self.starts):
            if start.label == f"inside {lock}":
                spans[start.holder] = (spans.get(start.holder, (index,))[0], index)
        for first, _ in spans.values():
            inside = [key for key, span in spans.items() if span[0] <= first <= span[1]]
            expect("recorded once", len(inside) <= limit, "a lock was held too often", inside)

    def never_stuck(self):
        """An unfinished run is owned, due, queued, held or waiting for a named thing."""
        for head in self._server.collections["runs"].documents.values():
            accounted = any(head.get(field) for field in ("ended", "owner", "due", "sent", "hold", "waiting_for"))
            expect("never stuck", accounted, head)

    def bounded(self):
        """Only a death costs an attempt."""
        for head in self._server.collections["runs"].documents.values():
            expect("bounded", head["attempt"] <= 1 + self._world.deaths, head)

    def at_rest(self):
        """What is left over; when nothing is, every run has ended and has given up its locks and its mail."""
        server = self._server
        heads = server.find("runs", {"ended": None, "_id": {"$nin": sorted(self.may_stay_open)}})
        unread = server.find("mail", {"rank": 1})
        # A dead owner's late write can leave a ticket at a free lock. Whoever comes next removes it.
        taken = [lock["_id"] for lock in server.find("locks", {})]
        tickets = server.find("tickets", {"lock": {"$in": taken}})
        return heads + unread + tickets + server.find("runs", {"owner": {"$exists": True}})

    def idle_is_free(self):
        """No living process keeps a run, now that all of them have ended or wait."""
        return not any(each.core.runs.active for each in self._world.processes if not each.dead.done())
