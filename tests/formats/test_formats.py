"""Today's code finishes what every earlier format stored, and refuses what a later one did."""

import asyncio
import json

import pytest

import headrace
from headrace.broker.kafka import KafkaBroker
from headrace.model.messages import FORMAT
from headrace.model.runs import STORED_FORMAT
from headrace.model.topics import CONTROL, DEAD_LETTER, MAIN
from tests.formats import fixture
from tests.formats.signal_forms import NOISE
from tests.integration.fairness.tenant import UNLIMITED, failure_of, reach, tenants
from tests.support import wait_for

# The fixtures grow older, and their finished runs must not expire.
SETTINGS = {**UNLIMITED, "retention_days": 365_000}
RESULTS = {
    "completed": [{"total": 12}, "last"],
    "mid-step": ["first", "unstuck", "last"],
    "sleeping": ["first", None, "last"],
    "awaiting-signal": ["first", "queued signal", "last"],
    "awaiting-child": ["first", ["first", "child", "last"], "last"],
    "lock-holder": ["first", "lock-holder", "last"],
    "lock-waiter": ["first", "lock-waiter", "last"],
    "entity": ["saved", "unstuck", "in hand", "unread", "queued update"],
    "held": ["was held", "last"],
    "queued": ["was queued", "last"],
    "enqueued": "last",
    "parked": "last",
    "due": ["first", "mended", "last"],
    "failed": ["first", "mended", "last"],
}


@pytest.fixture
def tenant(fleet):
    with tenants(fleet) as new_tenant:
        made = new_tenant()
        made.name = fixture.WORKSPACE
        yield made


def stored(version):
    return fixture.read(fixture.DIRECTORY / f"format-{version}.jsonl")


def dead_letters(settings):
    async def read():
        broker = KafkaBroker(settings)
        records = [record async for record in broker.records(DEAD_LETTER)]
        await broker.close()
        return records

    return asyncio.run(read())


@pytest.mark.parametrize("version", range(1, STORED_FORMAT + 1))
def test_every_stored_run_is_finished_and_no_recorded_step_runs_again(fleet, tenant, version):
    fixture.restore(fleet.settings, stored(version))
    fleet.ledger.open_gate("upgraded")
    fleet.start(fixture.APP, **SETTINGS)
    tenant.limit(soft="unlimited")
    tenant.run("failed").retry()
    for run_id in ("lock-waiter", "lock-holder", "child"):
        tenant.run(run_id).signal("go", run_id)
    entity = tenant.run("entity")
    assert entity.update("add", "again", id="answered", timeout=90) == 1
    assert entity.update("add", "again", id="queued", timeout=90) == 5
    entity.signal("close")

    assert {run_id: tenant.run(run_id).result(90) for run_id in RESULTS} == RESULTS
    assert failure_of(tenant.run("to-cancel")).code == "CANCELLED"
    steps = [(entry["event"], entry["run"]) for entry in fleet.ledger.entries()]
    assert [run for event, run in steps if event == "first"] == ["lock-waiter"]
    assert steps.index(("last", "lock-holder")) < steps.index(("first", "lock-waiter"))
    assert sorted(run for event, run in steps if event == "last") == sorted(
        {*RESULTS, "child"} - {"completed", "entity"}
    )
    tenant.wait_unlocked()
    assert not dead_letters(fleet.settings)


def test_signals_that_were_returned_or_set_aside_are_read(fleet, tenant):
    fixture.restore(fleet.settings, stored("1-signals"))
    fleet.start(fixture.APP, **SETTINGS)
    for run_id in ("choosing", "flooded"):
        tenant.run(run_id).signal("go")
    tenant.run("undoing").cancel()
    assert tenant.run("choosing").result(90) == ["a", "b"]
    assert tenant.run("flooded").result(90) == list(range(NOISE))
    assert failure_of(tenant.run("undoing")).code == "CANCELLED"
    assert tenant.run("undoing-child").describe().status == "CANCELLED"
    assert [entry["event"] for entry in fleet.ledger.entries()] == ["undone"]


def test_a_start_with_its_own_time_in_a_header_is_dated_by_it(fleet, tenant):
    fixture.restore(fleet.settings, stored("1-event-times"))
    fleet.start(fixture.APP, **SETTINGS)
    assert tenant.run("dated").result(90) == [None, "last"]
    assert tenant.count(run_id="dated", created=fixture.EVENT_TIME_MS) == 1


def test_a_holder_with_no_ticket_keeps_its_lock_and_a_meter_with_a_lease_is_drawn_on(fleet, tenant):
    fixture.restore(fleet.settings, stored("1-shortcuts"))
    fleet.start(fixture.APP, **SETTINGS)
    tenant.limit(soft="10000/d")
    tenant.start("plain").result(90)
    lock = tenant.client.locks.get("k", workspace=tenant.name)
    assert ([holder.run_id for holder in lock.holders], lock.waiters) == (["lock-holder"], ["lock-waiter"])
    for run_id in ("lock-waiter", "lock-holder"):
        tenant.run(run_id).signal("go", run_id)
    assert tenant.run("lock-waiter").result(90) == RESULTS["lock-waiter"]
    steps = [(entry["event"], entry["run"]) for entry in fleet.ledger.entries() if entry["run"].startswith("lock")]
    assert steps == [("last", "lock-holder"), ("first", "lock-waiter"), ("last", "lock-waiter")]
    tenant.wait_unlocked()


def test_values_come_back_with_the_types_that_were_stored_beside_them(fleet, tenant):
    fixture.restore(fleet.settings, stored("1-types"))
    fleet.start(fixture.APP, **SETTINGS)
    for name, signal in (("stored", "(Decimal('1.50'), b'\\xff')"), ("queued", "{1: datetime.date(2030, 1, 1)}")):
        tenant.run(name).signal("go")
        assert tenant.run(name).result(90) == [name, f"Declined(by='{name}')", signal]


def test_forks_go_on_from_every_stage_and_failed_runs_still_explain_themselves(fleet, tenant):
    fixture.restore(fleet.settings, stored("1-reruns"))
    fleet.ledger.open_gate("upgraded")
    fleet.start(fixture.APP, **SETTINGS)
    tenant.limit(soft="unlimited")
    origin, reruns = tenant.run("origin"), ("begun", "held", "queued", "restarted")
    for run in map(tenant.run, reruns):
        run.signal("go", 1)
        assert (run.result(90), run.state()) == (["first", "mended", 1], {"after": "first"})
    assert [(entry["event"], entry["run"]) for entry in fleet.ledger.entries()] == [("first", "restarted")]
    described = origin.describe()
    assert (set(described.rerun_ids), described.tags) == (set(reruns), {"by": "workflow"})
    assert "in broken" in described.error.traceback
    assert (origin.timeline()[-1].payload, origin.timeline()[-1].status) == ("too late", "refused")
    with pytest.raises(headrace.Refused, match="may have undone"):
        tenant.run("undone").fork("broken#1")


def test_a_newer_head_letter_or_message_is_refused_and_kept(fleet, tenant):
    lines = [line for line in stored(STORED_FORMAT) if "document" in line]
    documents = {line["document"]["_id"]: line["document"] for line in lines}
    newer_letter = documents["acme/entity/signal:unread"]
    for document in (documents["acme/due"], documents["acme/held"], newer_letter):
        document["v"] = STORED_FORMAT + 1
    messages = {
        MAIN: {"workflow": "plain", "run_id": "from-the-future"},
        CONTROL: {"type": "cancel", "run_id": "to-cancel"},
    }
    values = {lane: json.dumps({"v": FORMAT + 1, "workspace": "acme", **each}) for lane, each in messages.items()}
    sent = [{"lane": lane, "key": "k", "value": value, "headers": {}} for lane, value in values.items()]
    fixture.restore(fleet.settings, lines + sent)
    fleet.ledger.open_gate("upgraded")
    worker = fleet.start(fixture.APP, **SETTINGS)

    with pytest.raises(headrace.Refused, match="needs a newer Headrace"):
        tenant.run("due").describe()
    wait_for(lambda: any("acme/due" in event["runs"] for event in worker.events("run.format_is_newer")))
    tenant.run("held").cancel()
    wait_for(lambda: tenant.count(run_id="held", mail=1))

    assert tenant.run("entity").update("add", "today", timeout=90) == 4
    assert tenant.run("entity").state() == {"items": ["saved", "unstuck", "in hand", "today"]}
    assert tenant.database.mail.find_one({"_id": newer_letter["_id"]})["letter"] == newer_letter["letter"]

    buried = wait_for(lambda: len(found := dead_letters(fleet.settings)) == 2 and found, interval=0.5)
    assert {record.value.decode() for record in buried} == set(values.values())
    assert {record.headers["x-error-code"] for record in buried} == {b"UNSUPPORTED_VERSION"}
    assert tenant.run("from-the-future").describe().status == "UNKNOWN"
    reach(tenant.run("to-cancel"), "WAITING")
    for run_id in ("due", "held"):
        assert tenant.count(run_id=run_id, epoch=documents[f"acme/{run_id}"]["epoch"], v=STORED_FORMAT + 1) == 1
        assert not fleet.ledger.entries(run=run_id)
    assert worker.alive
