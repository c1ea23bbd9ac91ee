"""Headrace inside an application that has its own types, logging, event loops and processes."""

import asyncio
import json
import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from bson import ObjectId
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

import headrace
from headrace.stack.server import free_port
from tests.apps import ordinary
from tests.apps.ordinary import Login
from tests.integration.fairness.tenant import failure_of, reach
from tests.integration.workers.rig import NO_DEATHS, PATIENCE, Rig
from tests.support import ledger, wait_for
from tests.support.fleet import Worker
from tests.support.processes import ROOT, changed, environment
from tests.support.web import run_path, serving

APP = "tests.apps.ordinary:app"
LOGIN = Login(token="hunter2")


@pytest.fixture(scope="module")
def rig(module_fleet):
    with Rig(module_fleet) as made:
        made.topic = f"{made.settings.kafka.topic_prefix}placed"
        made.admin.create_topics([NewTopic(made.topic, 1)])[made.topic].result()
        made.only = made.worker(app=APP, env={"PLACED_TOPIC": made.topic}, **NO_DEATHS)
        yield made


def test_a_secret_reaches_the_workflow_and_nobody_else(rig, module_cli, tmp_path):
    run = rig.client.start(ordinary.log_in, LOGIN)
    reach(run, "WAITING")
    run.signal("again", LOGIN)
    assert run.result(PATIENCE) == ({"_id": ObjectId("a" * 24), "length": 7}, LOGIN)
    assert rig.client.start(ordinary.Vault, {"login": LOGIN}).query("peek", timeout=PATIENCE) == LOGIN
    run.signal("too late", LOGIN)
    (letter,) = wait_for(
        lambda: module_cli("dead-letters", "list", "--code", "RUN_FINISHED", "--json").json(), interval=0.5
    )
    assert "types" not in letter["value"] and "**********" in letter["value"]
    with serving(rig.settings, tmp_path) as server, server.client() as api:
        shown = api.get(run_path("default", run.id))
    assert shown.json()["input"] == {"token": "**********"}
    assert "hunter2" not in shown.text + rig.only.log and '"types"' not in shown.text
    assert "token of the result of workflow log_in is a secret" in rig.only.log

    (line,) = (each for each in rig.only.events("logging in") if each["run"] == run.id)
    assert (line["region"], line["workflow"], line["logger"]) == ("north", "log_in", "shop")
    assert rig.ledger.entries("hook", step="find")[0]["thread"] == rig.ledger.entries("find")[0]["thread"]


def test_the_default_log_has_no_payload_and_a_failure_of_the_largest_input_is_reported(rig):
    failure_of(run := rig.client.start(ordinary.failing, "4242" + "x" * 899_700))
    assert rig.ledger.wait("alert", run=run.id)[0]["size"] == 899_704
    levels = [(each["event"], each["level"]) for each in rig.only.events() if each.get("run") == run.id]
    assert levels == [("step.failed", "warning"), ("step.failed", "error"), ("run.ended", "error")]
    assert "4242x" not in rig.only.log


def test_a_topics_records_are_decoded_or_their_frame_is_named(rig, module_cli):
    producer = Producer({"bootstrap.servers": rig.settings.kafka.bootstrap_servers})
    for key, value in (
        ("a", b"\0\0\0\0\7" + json.dumps({"id": "one"}).encode()),
        ("gone", None),
        ("b", b"\0\0\0\0\7{"),
    ):
        producer.produce(rig.topic, value, key)
    assert producer.flush(60) == 0
    assert [rig.client.run(each).result(PATIENCE) for each in ("one", "gone")] == ["Placed", None]

    def messages():
        letters = [
            each for each in module_cli("dead-letters", "list", "--json").json() if each["origin_topic"] == rig.topic
        ]
        return len(letters) == 4 and "\n".join(each["message"] for each in letters)

    text = wait_for(messages, interval=0.5)
    assert [text.count(each) for each in ("frame, for the schema 7", "tombstone", "`decode` function of framed")] == [
        2,
        1,
        1,
    ]


def test_a_check_fails_a_deploy_that_would_park_runs(rig, module_cli):
    reach(run := rig.client.start(ordinary.log_in, LOGIN), "WAITING")
    steps = len(rig.ledger.entries())
    assert "0 would park" in module_cli("workflows", "check", APP).stdout
    refused = module_cli("workflows", "check", APP, "--json", env={"CHANGED": "1"}, check=False)
    assert refused.returncode == 1 and [each["run_id"] for each in refused.json()["misfits"]] == [run.id]
    assert len(rig.ledger.entries()) == steps and "logging in" not in refused.stderr


def test_one_async_client_serves_many_loops_and_threads_and_leaves_nothing_open(rig):
    client = headrace.AsyncClient(rig.settings)

    async def once():
        run = await client.start(ordinary.crashing)
        await run.result(PATIENCE)
        return await run.result(timeout=0)

    assert asyncio.run(once()) == rig.only.pid
    threads = psutil.Process().num_threads()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: asyncio.run(once()), range(6))) == {rig.only.pid}
    wait_for(lambda: psutil.Process().num_threads() <= threads)


FORKS = """
import asyncio, os, sys
import headrace

blocking, waiting = headrace.Client(), headrace.AsyncClient()
loop = asyncio.new_event_loop()

async def once():
    return await (await waiting.start("crashing")).result(60)

def both(run):
    return blocking.start("crashing").result(60) == run(once())

assert both(loop.run_until_complete)
children = []
for uses_them in (True, False):
    if not (pid := os.fork()):
        sys.exit(0 if not uses_them or both(asyncio.run) else 1)
    children.append(pid)
assert both(loop.run_until_complete)
print([os.waitpid(pid, 0)[1] for pid in children])
"""


def test_clients_that_were_used_before_a_fork_work_on_both_sides_of_it(rig):
    output = subprocess.check_output([sys.executable, "-c", FORKS], env=environment(rig.settings), timeout=PATIENCE)
    assert output.strip() == b"[0, 0]"


def test_an_apps_own_logging_is_kept_and_sentry_reports_each_failure_once(fleet):
    worker = fleet.start(APP, env={"OWN_LOGGING": 1}, ready=False, **NO_DEATHS)
    with headrace.Client(fleet.settings) as client:
        failure_of(client.start(ordinary.failing, "no", run_id="r"))
    fleet.ledger.wait("alert")
    assert worker.terminate() == 0
    assert [(each["type"], each["run"]) for each in fleet.ledger.entries("sentry")] == [
        ("ValueError", "r"),
        ("StepFailed", "r"),
    ]
    assert "OWN headrace worker.started" in worker.log and "ValueError: no" in worker.log and not worker.events()


@pytest.mark.parametrize("isolated", [True, False])
def test_an_embedded_worker_leaves_its_program_as_it_was_and_runs_suspects(fleet, monkeypatch, isolated):
    monkeypatch.setenv(ledger.VARIABLE, str(fleet.ledger.path))
    settings, root = changed(fleet.settings, **NO_DEATHS), logging.getLogger()

    def program():
        handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGURG)]
        return handlers, list(root.handlers), root.level, asyncio.get_running_loop().get_task_factory()

    async def main():
        before, options = program(), {} if isolated else {"resources": None}
        async with (
            headrace.AsyncClient(settings) as client,
            headrace.Worker(ordinary.app, settings, **options) as worker,
        ):
            producer = Producer({"bootstrap.servers": settings.kafka.bootstrap_servers})
            start = json.dumps({"workflow": "crashing", "run_id": "suspect"})
            producer.produce(f"{settings.kafka.topic_prefix}WorkFlow", start, headers={"x-delivery-attempt": "3"})
            await asyncio.to_thread(producer.flush, 60)
            vault = await client.start(ordinary.Vault, {"login": LOGIN})
            assert await vault.query("peek", timeout=PATIENCE) == LOGIN
            pids = [await each.result(PATIENCE) for each in (await client.start("crashing"), client.run("suspect"))]
            assert worker.ready and program() == before
        assert not worker.ready
        return pids

    children, threads = set(psutil.Process().children()), set(threading.enumerate())
    assert [pid == psutil.Process().pid for pid in asyncio.run(main())] == [True, not isolated]
    wait_for(lambda: set(threading.enumerate()) <= threads, what=lambda: str(threading.enumerate()))
    assert set(psutil.Process().children()) <= children


def test_an_embedded_worker_that_fails_starts_again(fleet):
    app = headrace.App()

    @app.workflow
    async def plain(ctx):
        return await ctx.step(abs, -1)

    async def main():
        async with headrace.AsyncClient(fleet.settings) as client, headrace.Worker(app, fleet.settings) as worker:
            (first := worker._replica).executor.tasks.fail(RuntimeError())
            await asyncio.to_thread(wait_for, lambda: worker._replica not in (None, first))
            return await (await client.start(plain)).result(PATIENCE)

    assert asyncio.run(main()) == 1


def test_the_fastapi_example_runs_under_uvicorn(settings, tmp_path):
    port, order = free_port(), {"sku": "tea", "count": 500, "unit_price": "4.50", "card_token": "tok_1"}
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "shop.api:api",
        "--port",
        str(port),
        "--app-dir",
        ROOT / "examples/fastapi_shop",
    ]
    server = Worker(command, environment(settings, **NO_DEATHS), tmp_path / "shop.log")
    try:
        wait_for(lambda: "Uvicorn running" in server.log, PATIENCE, what=lambda: server.log)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/orders", timeout=PATIENCE, trust_env=False) as http:
            http.put("/17", json=order)
            http.post("/17/approve?by=sales")
            assert http.get("/17?wait=90").json()["total"] == "2250.00"
        server.terminate()
        assert server.log.count("waiting for approval") == 1 and "worker.stopped" in server.log
        assert "isolated=True" in server.log
    finally:
        server.kill()
        print(server.log)
