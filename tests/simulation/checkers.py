"""One checker per guarantee. They watch the services and the ledger of steps, never a worker's own account."""

import json
import re
from collections import Counter

from headrace.model import records
from headrace.model.runs import FINISHED, scoped
from headrace.model.topics import BATCH, DEAD_LETTER, MAIN, ROW_LANES, is_user_lane
from headrace.store.schema import COLLECTIONS
from tests.simulation.head_changes import rows_describing
from tests.simulation.violations import expect

_TIMED_WAIT = re.compile(r"\b(timer|attempt \d+ of step|its start time)\b")


class Checkers:
    def __init__(self, world):
        self._world = world
        self._server = world.server
        self.may_stay_open = set()
        # Workspaces whose messages may leave no trace.
        self.erased = set()
        self._pages = set()
        self._generations = Counter()
        self._recorded = set()
        self._recorded_values = set()
        self._idempotency_keys = {}
        self._checked_offsets = Counter()
        self._deliveries = {}

    def nothing_lost(self):
        """Every record below a committed offset is a head, a start, a letter or a dead letter."""
        cluster = self._world.cluster
        for lane, group in list(cluster.groups.items()):
            for partition, committed in group.committed.items():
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
        if record.lane in ROW_LANES:
            sent = [each.value for lane in (MAIN, BATCH) for each in self._world.cluster.records(lane)]
            starts = [json.loads(value) for value in sent if b"on_row" in value]
            started = {each["input"]["row_id"] for each in starts if each["workspace"] == message["workspace"]}
            return all(row["row_id"] in started for row in message.get("rows", [message]) if row["row"]["paid"])
        if is_user_lane(record.lane):
            heads = self._server.find("runs", {"workflow": "on_record"})
            return any(json.loads(head["input"]) == message for head in heads)
        if message["workspace"] in self.erased:
            return True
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

    def step_started(self, step, given):
        """A recorded step never starts, and no step is given a result that is not recorded."""
        call = (scoped(step.workspace, step.run_id), step.call.generation.summary.generation_number, step.call.key)
        expect("recorded once", call not in self._recorded, "started after it was recorded", call)
        expect("recorded once", given is None or given in self._recorded_values, "given an unrecorded value", call)
        expect("recorded once", self._idempotency_keys.setdefault(step.idempotency_key, call) == call, call)

    def never_stuck(self):
        """Each status comes with the thing that will move the run on."""
        for head in self._server.collections["runs"].documents.values():
            expect("never stuck", _is_accounted_for(head), "nothing will move it", head)

    def bounded(self):
        """A run is charged one attempt when its own owner is lost, and at no other time."""
        for head in self._server.collections["runs"].documents.values():
            attempt, owner = self._deliveries.get(head["_id"], (1, None))
            most = attempt + (owner in self._world.lost_owners and head.get("owner") != owner)
            expect("bounded", head["attempt"] <= most, "charged without cause", owner, head)
            self._deliveries[head["_id"]] = head["attempt"], head.get("owner")

    def as_declared(self):
        """Each change of a head is a row of the table of transitions, and only declared collections are written."""
        changes = self._world.heads.changes
        while changes:
            old, new = changes.pop(0)
            is_erased = new is None and self._server.count("controls", {"_id": f"erased/{old['_id'].split('/')[0]}"})
            expect("as declared", rows_describing(old, new, is_erased), "no transition describes this change", old, new)
        undeclared = self._server.collections.keys() - COLLECTIONS.keys()
        expect("as declared", not undeclared, "these collections are not declared", undeclared)

    def at_rest(self):
        """What is left over; when nothing is, every run has ended and has given up its locks and its mail."""
        server = self._server
        heads = server.find("runs", {"ended": None, "_id": {"$nin": sorted(self.may_stay_open)}})
        unread = server.find("mail", {"rank": {"$gte": 1}}, fields=("rank",))
        # A dead owner's late write can leave a ticket at a free lock. Whoever comes next removes it.
        taken = [lock["_id"] for lock in server.find("locks", {})]
        tickets = server.find("tickets", {"lock": {"$in": taken}})
        return heads + unread + tickets + server.find("runs", {"owner": {"$exists": True}})

    def still_held(self):
        """What living processes keep, though every run has ended or waits."""
        held = {}
        for process in (each for each in self._world.processes if not each.dead.done()):
            memory = process.executor._memory
            counts = {"runs": len(process.executor.runs.active), "bytes": memory.used, "giant": memory.giant}
            counts["unwritten bytes"] = memory.unwritten
            for lane in process.lanes:
                counts[f"{lane.name} slots"] = lane.capacity.runs or lane.slots.busy or list(lane.capacity._usage)
                counts[f"{lane.name} stays"] = lane.capacity.staying or len(lane._returning)
                counts[f"{lane.name} weight"] = lane.capacity._weight
                counts[f"{lane.name} threads"] = lane.threads.busy or lane.threads.blocked or len(lane.lingering)
            held |= {f"{process.name} {name}": count for name, count in counts.items() if count}
        return held


def _is_accounted_for(head):
    status = head["status"]
    if ("owner" in head) != (status == "RUNNING") or ("ended" in head) != (status in FINISHED):
        return False
    if status == "ENQUEUED":
        return "due" in head or ("sent" in head and "was_due" in head)
    if status == "WAITING":
        reason = head.get("waiting_for")
        return bool(reason) and ("due" in head or "parked" in head or not _TIMED_WAIT.search(reason))
    return status != "NOT_STARTED" or "hold" in head or "look" in head
