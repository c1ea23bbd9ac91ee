"""Every command works with no more than the rights that docs/mongodb.md gives it."""

import re

import pytest

import headrace
from headrace.cli.main import COMMANDS
from headrace.stack.mongo import MongoRouter, MongoServer, form_sharded_cluster
from headrace.stack.server import free_port
from headrace.store.deployment import WORKER_ACTIONS
from tests.integration.mongodb.conftest import APP, Guarded, findings, using
from tests.integration.operations.conftest import connect  # noqa: F401
from tests.integration.operations.test_query_plans import work
from tests.integration.test_watcher import Scene
from tests.support.own_mongo import address_of, requiring_passwords
from tests.support.processes import ROOT, run_cli
from tests.support.web import reach, serving, start

PAGE = (ROOT / "docs" / "mongodb.md").read_text()
RIGHTS = PAGE.partition("## Rights")[2].partition("\n## ")[0]

NO_ROLE = ("topics plan", "topics apply", "scale --partitions 2", "start echo --input 1", "signal tally add_when_open")
READING = (
    "start echo --input 1 --wait",
    "update tally add 1",
    "query tally current",
    "runs list",
    "runs show tally",
    "lag",
    "doctor --seconds 2",
    "dead-letters list",
    "limits show",
    "locks list",
    "locks get k",
    "workflows list",
    "schedules list",
    "keys list",
    "workspaces list",
    "retention show",
    "encryption status",
    "hooks list tally",
    "flows list",
    "forms list",
    "secrets list",
    "step-limits list",
)
WRITING = (
    "dead-letters redrive --all",
    "runs cancel tally --force",
    "runs retry --all",
    "limits set acme --soft 5/s",
    "limits reset acme",
    "locks set k v",
    "locks unset k",
    "workflows pause echo",
    "workflows purge echo",
    "workflows resume echo",
    "schedules set echo --every 1h",
    "schedules pause echo",
    "schedules trigger echo",
    "schedules delete echo",
    "keys create --operator",
    "retention set 1d -w acme",
    "workspaces erase gone --yes",
)


def documented_actions(role):
    """The actions in the row of the page's table that begins with this role."""
    (row,) = [line for line in RIGHTS.splitlines() if line.startswith(f"| `{role}` |")]
    return re.findall(r"`(\w+)`", row.split("|")[2])


def test_the_page_gives_the_rights_of_every_command():
    assert set(COMMANDS) - set(re.findall(r"`([a-z-]+)[` ]", RIGHTS)) == set()
    assert set(WORKER_ACTIONS) <= set(documented_actions("readWrite"))


def test_a_worker_a_client_and_the_operations_need_only_the_documented_actions(guarded, settings, fleet, connect):  # noqa: F811
    settings = using(settings, guarded.user(guarded.role(settings.mongo.database, documented_actions("readWrite"))))
    worker, on = fleet.start(APP, mongo__uri=settings.mongo.uri, delivery__dead_after_seconds=10), connect(settings)
    on.call(on.workflows.pause("queued"))
    with headrace.Client(settings) as client:
        work(client, on, fleet.ledger)
    assert worker.terminate() == 0
    assert [line for line in worker.events() if line["event"].startswith("mongodb_")] == []


@pytest.mark.slow
def test_each_command_needs_only_its_documented_rights(guarded, settings, fleet, tmp_path):
    name = settings.mongo.database
    writer = using(settings, guarded.user(guarded.role(name, documented_actions("readWrite"))))
    fleet.start(APP, mongo__uri=writer.mongo.uri, delivery__dead_after_seconds=10)
    privileges = [{"resource": {"db": name, "collection": ""}, "actions": documented_actions("read")}]
    guarded.root[name].command("createRole", "reading", privileges=privileges, roles=[])
    reader, nobody = using(settings, guarded.user(f"reading@{name}")), using(settings, guarded.user())
    run_cli("start", "Tally", "--id", "tally", settings=nobody)
    for commands, enough, too_little in ((NO_ROLE, nobody, None), (READING, reader, nobody), (WRITING, writer, reader)):
        if enough is writer:
            with serving(writer, tmp_path) as server, server.client() as api:
                assert reach(api, start(api, "acme", "echo", 3), "COMPLETED")["result"] == 3
        for command in commands:
            run_cli(*command.split(), settings=enough)
        if too_little:
            refused = run_cli(*commands[3].split(), settings=too_little, check=False)
            assert refused.returncode == 1 and "Grant it the role" in refused.stderr
    assert findings(run_cli("doctor", "--json", settings=reader, check=False), "error") == []


def test_the_watcher_needs_only_its_documented_rights(guarded, settings, tmp_path):
    name, source = settings.mongo.database, f"{settings.mongo.database}_shop"
    guarded.root[source].create_collection("orders")
    own = using(settings, guarded.user(guarded.role(name, documented_actions("readWrite"))))
    watching = ["find", "changeStream", "listCollections"]
    assert all(f"`{action}`" in RIGHTS for action in (*watching, "collMod"))
    source_uri = guarded.user(guarded.role(source, [*watching, "collMod"]))
    with Scene(own, tmp_path) as scene:
        watcher = scene.watch("orders", HEADRACE_SOURCE_URI=source_uri, HEADRACE_SOURCE_DATABASE=source).ready()
        guarded.role(source, watching)
        guarded.root[source].orders.insert_one({"_id": "a"})
        scene.topics.wait("WorkSheet", "a")
        guarded.role(name, ["find"])
        assert "on `watchers`" in watcher.wait_for_log("mongodb_refused")["cause"]
        assert watcher.get("/readyz")[0] == 503
        guarded.role(name, documented_actions("readWrite"))
        watcher.ready().stop()


@pytest.mark.slow
def test_sharding_and_working_through_mongos_need_only_the_documented_rights(settings, fleet, tmp_path):
    key, ports = requiring_passwords(tmp_path), []
    ports += (free_port(besides=ports) for _ in range(3))
    config = MongoServer(tmp_path / "config", ports[0], ["--configsvr", key], "config-servers")
    shard = MongoServer(tmp_path / "shard", ports[1], ["--shardsvr", key], "shard")
    router, name = MongoRouter(tmp_path / "mongos", ports[2], config, [key]), settings.mongo.database
    try:
        for server in (config, shard, router):
            server.configure()
        form_sharded_cluster(router, [shard])
        guarded = Guarded(f"mongodb://{address_of(router)}/")
        writer = using(settings, guarded.user(guarded.role(name, documented_actions("readWrite"))))
        assert "clusterManager" in run_cli("shard", "apply", settings=writer, check=False).stderr
        run_cli("shard", "plan", settings=using(settings, guarded.user("read@config")))
        run_cli("shard", "apply", settings=using(settings, guarded.user("clusterManager@admin", f"readWrite@{name}")))
        worker = fleet.start(APP, mongo__uri=writer.mongo.uri, delivery__dead_after_seconds=10)
        with headrace.Client(writer) as client:
            assert client.start("family", 2, run_id="a", signal=("go", None)).result(60) == 4
        guarded.root[name].command(
            "createRole",
            "reading",
            roles=[],
            privileges=[{"resource": {"db": name, "collection": ""}, "actions": documented_actions("read")}],
        )
        run_cli("runs", "show", "a", settings=using(settings, guarded.user(f"reading@{name}")))
        assert [line for line in worker.events() if line["event"].startswith("mongodb_")] == []
        guarded.root.close()
    finally:
        for server in (router, shard, config):
            server.kill()
