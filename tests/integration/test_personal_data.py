"""Encrypting, deleting and erasing on the real services, through the client, the commands and the HTTP API."""

import asyncio
import signal
import subprocess
from functools import partial

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from pymongo import MongoClient

import headrace
from headrace.broker.kafka import KafkaBroker
from headrace.model import topics
from headrace.model.durations import DAY_MS
from headrace.model.records import Outgoing
from tests.apps import personal as apps
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for
from tests.support.personal import holding, new_key, use_everything
from tests.support.processes import HEADRACE, changed, environment, run_cli
from tests.support.proxy import MongoProxy
from tests.support.web import reach, serving, start

MARKER = "Zq7marker"


class Site:
    def __init__(self, fleet, server, client, database):
        self.fleet, self.settings, self.server, self.client, self.database = (
            fleet,
            fleet.settings,
            server,
            client,
            database,
        )
        self.cli = partial(run_cli, settings=self.settings)
        self.their_lane = topics.user_lane(f"{self.settings.kafka.topic_prefix}theirs")

    def kafka(self, use):
        """With no keys, as anyone who can read the topics."""

        async def session():
            broker = KafkaBroker(self.settings)
            try:
                return await use(broker)
            finally:
                await broker.close()

        return asyncio.run(session())

    def records(self, *lanes):
        async def read(broker):
            return [
                record for lane in lanes or [t.name for t in topics.TOPICS] async for record in broker.records(lane)
            ]

        return self.kafka(read)

    def documents(self):
        names = self.database.list_collection_names()
        return [(name, document) for name in names for document in self.database[name].find()]

    def api(self, *options):
        return self.server.client(self.cli("keys", "create", *options).stdout.strip())

    def letters(self, *options):
        return self.cli("dead-letters", "list", "--json", *options).json()


@pytest.fixture(scope="module")
def site(module_fleet):
    fleet = module_fleet
    settings = fleet.settings = changed(fleet.settings, encryption={"keys": [new_key()]})
    admin = AdminClient({"bootstrap.servers": settings.kafka.bootstrap_servers})
    [made] = admin.create_topics([NewTopic(f"{settings.kafka.topic_prefix}theirs", 1)]).values()
    made.result()
    worker = fleet.start("tests.apps.personal:app", ready=False, **PATIENT)
    with (
        serving(settings, fleet.directory) as server,
        headrace.Client(settings) as client,
        MongoClient(settings.mongo.uri) as mongo,
    ):
        worker.wait_ready()
        yield Site(fleet, server, client, mongo[settings.mongo.database])


def test_a_marker_in_every_kind_of_payload_is_in_no_collection_topic_or_log(site):
    use_everything(site.client, MARKER)
    site.client.schedules.set("quick", headrace.Every(1, input=MARKER, workspace="acme"))
    with site.api("--operator") as api:
        assert reach(api, start(api, "acme", "quick", MARKER), "COMPLETED")["result"] == MARKER
        assert MARKER in api.get("/workspaces/acme/runs/failed/timeline").text
    site.cli("start", "quick", "--from", "-", "-w", "acme", "--wait", input=f'"{MARKER}"\n')
    site.kafka(
        lambda broker: broker.send(
            [Outgoing(site.their_lane, b"k", b'{"workspace": "acme", "text": "%s"}' % MARKER.encode())]
        )
    )
    for workflow in ("on_person", "on_record"):
        wait_for(lambda w=workflow: site.client.runs.count(workspace="acme", workflow=w, status="COMPLETED"))
    wait_for(
        lambda: (
            site.client.schedules.list(workspace="acme")
            and site.database.runs.find_one({"run_id": {"$regex": "^quick"}})
        )
    )
    site.client.schedules.pause("quick", workspace="acme")
    assert MARKER in wait_for(lambda: site.letters("-w", "acme"))[0]["value"]

    documents, records = site.documents(), site.records()
    assert len(holding("acme", documents)) > 50
    assert {each.lane for each in holding("acme", records)} >= {
        topics.MAIN,
        topics.BATCH,
        topics.CONTROL,
        topics.ROWS,
        topics.DEAD_LETTER,
    }
    assert holding(MARKER, [*documents, *records]) == []
    assert MARKER not in site.server.process.log + site.fleet.workers[0].log
    [key] = site.cli("encryption", "status", "--json").json()
    assert (key["here"], key["workers"], key["wraps"] > 0) == ("first", 1, True)


def test_a_redrive_to_a_users_topic_restores_the_original_bytes(site):
    original = Outgoing(site.their_lane, b"key", b"\xff\x01 not JSON " + MARKER.encode(), {"mine": MARKER.encode()})
    site.kafka(lambda broker: broker.send([original]))
    [letter] = wait_for(lambda: site.letters("--code", "INVALID_JSON"))
    assert holding(MARKER, site.records(topics.DEAD_LETTER)) == []

    keyless = partial(run_cli, settings=changed(site.settings, encryption={"keys": ()}))
    [hidden] = keyless("dead-letters", "list", "--code", "INVALID_JSON", "--json").json()
    assert hidden["value"] == hidden["message"] == "(encrypted)"
    assert "encryption.keys" in keyless("dead-letters", "redrive", letter["id"], check=False).stderr

    site.cli("dead-letters", "redrive", letter["id"])
    _, again = (each for each in site.records(site.their_lane) if each.key == original.key)
    assert (again.value, again.headers["mine"]) == (original.value, MARKER.encode())
    assert "x-encrypted" not in again.headers


def test_a_client_keeps_its_data_keys_through_an_outage_and_cannot_get_others(site):
    with MongoProxy(site.settings) as proxy, headrace.Client(proxy.settings) as client:
        client.start(apps.quick, "before", workspace="cached")
        proxy.cut()
        with pytest.raises(headrace.Unavailable):
            client.start(apps.quick, "x", workspace="not cached")
        run = client.start(apps.quick, "during", workspace="cached")
    assert site.client.run(run.id, workspace="cached").result(60) == "during"


def test_deleting_needs_a_managing_key_and_no_redrive_undoes_it(site):
    here = {"workspace": "shop"}
    done, waiting = (site.client.start(each, "x", run_id=each.__name__, **here) for each in (apps.parent, apps.waiting))
    done.result(60)
    done.signal("late")
    [letter] = wait_for(lambda: site.letters("-w", "shop"))
    wait_for(lambda: waiting.describe().status == "WAITING")
    with site.api("--workspace", "shop") as plain, site.api("--workspace", "shop", "--manage") as managing:
        for method, path, body in (
            ("DELETE", "runs/parent", None),
            ("PUT", "retention", {"keep": "1h"}),
            ("POST", "erasure", {"confirm": "shop"}),
        ):
            assert plain.request(method, f"/workspaces/shop/{path}", json=body).status_code == 403
            assert managing.request(method, f"/workspaces/acme/{path}", json=body).status_code == 403
        answers = [managing.delete(f"/workspaces/shop/runs/{each}") for each in ("waiting", "typo", "parent", "parent")]
        assert [each.status_code for each in answers] == [409, 404, 200, 200]
        assert [each.json()["deleted"] for each in answers[2:]] == [3, 0]
        assert managing.get("/workspaces/shop/runs/parent").status_code == 404
        assert managing.put("/workspaces/shop/retention", json={"keep": "5min"}).status_code == 422
        assert managing.put("/workspaces/shop/retention", json={"keep": "2h"}).json()["rules"][0]["seconds"] == 7200
    assert "has been deleted" in site.cli("dead-letters", "redrive", letter["id"], check=False).stderr
    assert site.cli("runs", "delete", "parent-detached", "-w", "shop").stdout == "1 run deleted\n"
    assert [each.run_id for each in site.client.runs.list(**here)] == ["waiting"]


def test_rules_of_retention_go_by_the_real_topics_and_find_their_runs(site):
    runs = [site.client.start(apps.quick, "x", workspace=name) for name in ("brief", "usual")]
    for run in runs:
        run.result(60)
    earlier = {"$inc": {"ended": -7_200_000}, "$set": {"order": "0" * 30}}
    site.database.runs.update_many({"workspace": {"$in": ["brief", "usual"]}}, earlier)
    assert "1.0h" in site.cli("retention", "set", "1h", "-w", "brief").stdout
    wait_for(lambda: runs[0].describe().status == "UNKNOWN")
    assert runs[1].result(0) == "x"
    assert site.database.runs.find_one({"_id": f"brief/{runs[0].id}"})["deleted"]
    assert site.kafka(lambda broker: broker.longest_retention_ms([topics.MAIN, site.their_lane])) == 14 * DAY_MS


def test_an_erasure_that_is_killed_is_repeated_and_leaves_one_tombstone(site):
    use_everything(site.client, MARKER, "leaving")
    site.client.start(apps.ticking, MARKER, workspace="leaving")
    letter = wait_for(lambda: site.letters("-w", "leaving"))[0]
    old = [each for each in holding("leaving", site.records()) if each.lane != topics.DEAD_LETTER]
    assert "give --yes" in site.cli("workspaces", "erase", "leaving", check=False).stderr
    assert not site.client.workspaces.describe("leaving").closed

    with site.api("--workspace", "leaving") as theirs, site.api("--operator") as api:
        with subprocess.Popen(
            [*HEADRACE, "workspaces", "erase", "leaving", "--yes"], env=environment(site.settings)
        ) as first:
            wait_for(lambda: site.database.controls.find_one({"_id": "erased/leaving"}))
            first.send_signal(signal.SIGKILL)
        assert site.cli("workspaces", "erase", "leaving", "--yes", "--json").json()["erased"]
        assert [each["_id"] for _, each in holding("leaving", site.documents())] == ["erased/leaving"]
        assert theirs.get("/caller").status_code == 401
        assert api.post("/workspaces/leaving/runs", json={"workflow": "quick"}).json()["code"] == "WORKSPACE_CLOSED"
        assert site.letters("-w", "leaving") == []
        assert "no dead letter" in site.cli("dead-letters", "redrive", letter["id"], check=False).stderr

        assert not api.post("/workspaces/leaving/reopen").json()["closed"]
        worker = site.fleet.workers[0]
        dropped = worker.metric("headrace_messages_erased_total")
        copies = [
            Outgoing(each.lane, each.key, each.value, each.headers, each.timestamp_ms) for each in old if each.headers
        ]
        site.kafka(lambda broker: broker.send(copies))
        wait_for(lambda: worker.metric("headrace_messages_erased_total") == dropped + len(copies))
        assert [each["_id"] for _, each in holding("leaving", site.documents())] == ["erased/leaving"]
        assert site.client.start(apps.quick, "new", run_id="large", workspace="leaving").result(60) == "new"
