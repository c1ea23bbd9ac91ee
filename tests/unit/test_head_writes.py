"""Each write of the store changes a head as its own row says, those that the simulation seldom reaches included."""

import asyncio

from msgspec.structs import replace

from headrace.model.records import Position
from headrace.model.runs import CANCELLED, Head, Ongoing, Parked, SlowStep, Status, Unclaim
from headrace.store import transitions
from headrace.store.expiry import Expired
from headrace.store.schema import RUNS
from headrace.store.store import Store
from headrace.store.workspace_data import delete_batch
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from tests.simulation.head_changes import RecordedHeads, rows_describing

KEY = "w/a"


def born(birth, run_id="a", **given):
    names = {"key": f"w/{run_id}", "workspace": "w", "run_id": run_id, "workflow": "flow", "order": run_id}
    head = Head(**names, v=1, created=1, status=Status.UNKNOWN, epoch=0, attempt=1, mail=0, lane="lane")
    birth.apply(head, **given)
    return head


async def a_long_life(store):
    """Yields the name of each row once its write is done."""
    heads = store.heads

    async def claim():
        [head] = await heads.claim([await heads.get(KEY)], "me")
        return head

    async def unclaim(status, **fields):
        head = await claim()
        await heads.unclaim([(KEY, Unclaim(status, head.epoch, head.mail, **fields))])

    await heads.insert([born(transitions.HOLD, hold="w/flow", reason="paused")])
    yield "HOLD"
    await store.inbox.ring([KEY])
    yield "COUNT_MAIL"
    await store.held.release([KEY])
    yield "RELEASE"
    await store.due.mark_sent([({"_id": KEY, "epoch": 0}, Position(0, 7))])
    yield "MARK_SENT"
    await store.due.take_back((await heads.get(KEY)).lane, {0: range(8, 9)}, store.now() + 1)
    yield "TAKE_BACK"
    head = await claim()
    yield "CLAIM"
    await heads.set_phase(KEY, head.epoch, "packing")
    yield "SET_PHASE"
    await heads.set_waiting_for([(head, "a thread")])
    yield "SET_WAITING_FOR"
    await heads.set_waiting_for([(head, None)])
    yield "CLEAR_WAITING_FOR"
    await heads.set_progress([(head, Ongoing(head.epoch, (SlowStep("pack#1", "", 1, 5),)))], [])
    yield "SET_ONGOING"
    await heads.set_progress([], [(head, ("customer=amy",))])
    yield "SET_TAGS"
    await heads.set_streams([head])
    yield "SET_STREAMS"
    await heads.hand_back("me")
    yield "HAND_BACK"
    await claim()
    await heads.recover("me", 5, suspect_from=3)
    yield "RECOVER"
    await heads.refund([await claim()])
    yield "REFUND"
    await heads.hand_back("me")
    yield "HAND_BACK"
    for row in ("RECOVER", "RECOVER_SUSPECT"):
        await claim()
        await heads.recover("me", 5, suspect_from=3)
        yield row
    await unclaim(Status.ENQUEUED, due=5, lane="other", size=9)
    yield "YIELD"
    await unclaim(Status.WAITING, waiting_for="its code", parked=Parked(1, ("me",)))
    yield "WAIT"
    await store.inbox.ring([KEY])
    yield "WAKE"
    await unclaim(Status.FAILED, error=CANCELLED, attempt=1)
    yield "FINISH"
    await heads.reopen([KEY], 0)
    yield "RETRY"

    await heads.insert([born(transitions.DELAY, "b", due=store.now() + 1000, lane="lane")])
    yield "DELAY"
    await store.held.cancel(["w/b"], CANCELLED, then_due=False)
    yield "CANCEL"
    await heads.insert([born(transitions.ENQUEUE, "c", due=5, lane="lane")])
    yield "ENQUEUE"
    await store.held.cancel(["w/c"], CANCELLED, then_due=True)
    yield "PURGE"
    await store.due.clear_finished([{"_id": "w/c", "epoch": 1}])
    yield "CLEAR_DUE"
    await heads.insert([born(transitions.START, "d", owner="me")])
    yield "START"
    await heads.insert([born(transitions.REFUSE, "e", status=Status.FAILED, error=CANCELLED, ended=1)])
    yield "REFUSE"
    await store.expiry.remove_runs(Expired(["flow"], 2))
    yield "MARK_EXPIRING"
    yield "EXPIRE"
    await store.expiry.mark_deleting([await heads.get("w/c")])
    yield "MARK_DELETING"
    await store.expiry.remove_marked(["w/c"], tombstones=True)
    yield "LEAVE_TOMBSTONE"
    await delete_batch(store.database, "runs", ["w/d"])
    yield "ERASE"

    await heads.insert([waiting := born(transitions.GROUP, "f", reason="ungrouped", look=1)])
    yield "GROUP"
    await store.groups.look_later([(["w/f"], 2)], [])
    yield "PUT_OFF"
    await store.groups.join([replace(waiting, reason="debounce", group="burst", arrived=3, look=4, size=5)])
    yield "JOIN_GROUP"
    await store.groups.look_later([], [("burst", 3, 6)])
    yield "PUT_OFF_GROUP"
    await store.groups.merge([(["w/f"], "burst", "run")])
    yield "MERGE"
    await heads.insert([born(transitions.GROUP, "g", reason="ungrouped", look=1)])
    yield "GROUP"
    await store.groups.refuse([("w/g", CANCELLED)])
    yield "REFUSE_UNGROUPED"
    await heads.insert([born(transitions.MERGE_AT_ONCE, "h", merged_into="run", error=CANCELLED, ended=1)])
    yield "MERGE_AT_ONCE"


def test_every_row_describes_the_write_that_is_built_from_it():
    async def main():
        server = MemoryServer()
        recorded = server.collections[RUNS] = RecordedHeads()
        store = Store(MemoryDatabase(server))
        await store.prepare()
        seen = []
        async for row in a_long_life(store):
            # Most writes that need an owner follow a claim of their own.
            if row != "CLAIM" and rows_describing(*recorded.changes[0]) == ["CLAIM"]:
                del recorded.changes[0]
            assert row in rows_describing(*recorded.changes.pop(0), is_erased=row == "ERASE")
            seen.append(row)
        assert not recorded.changes
        return seen

    # A refund needs a recovery before it, and a hand-back after it.
    assert sorted(asyncio.run(main())) == sorted([*transitions.TABLE, "RECOVER", "HAND_BACK", "GROUP"])
