"""Large values on the real stack: over HTTP, through a kill, and within a worker's memory."""

import json
import subprocess
from datetime import date
from pathlib import Path

import psutil
import pytest

import headrace
from tests.apps import documents as apps
from tests.apps.documents import Document, digest
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for
from tests.support.fleet import Fleet
from tests.support.processes import HEADRACE, environment
from tests.support.services import scratch_settings
from tests.support.web import reach, run_path, serving, start

APP = "tests.apps.documents:app"
TEXT = 'é "quoted" \U0001f600\n' * 150_000


@pytest.fixture(scope="module")
def shared(services, tmp_path_factory):
    with scratch_settings(services) as settings, Fleet(settings, tmp_path_factory.mktemp("large")) as fleet:
        worker = fleet.start(APP, ready=False, **PATIENT)
        with serving(settings, fleet.directory) as server, server.client() as api:
            worker.wait_ready()
            yield settings, api


def test_inputs_results_signals_and_answers_pass_over_http(shared):
    _, api = shared
    body = {"workflow": "echo", "input": {"text": TEXT}, "run_id": "echo"}
    run = api.post("/workspaces/default/runs?wait=60", json=body).json()
    assert run["input"] == run["result"] == {"text": TEXT}
    brief = api.get(run_path("default", "echo"), params={"brief": True}).json()
    assert brief["input"] == brief["result"]
    assert brief["result"].startswith("(a large value of 3,")

    again = api.post(f"{run_path('default', 'echo')}/restart", json={"input": TEXT}).json()["run_id"]
    assert api.get(run_path("default", again), params={"wait": 60}).json()["result"] == TEXT

    path = start(api, "default", "listen", ["text"])
    assert api.post(f"{path}/signal", json={"name": "text", "payload": TEXT}).status_code == 202
    assert reach(api, path, "COMPLETED")["result"] == [digest(TEXT)]

    path = start(api, "default", "Shelf")
    assert api.post(f"{path}/update", json={"name": "put", "payload": TEXT}).json()["result"] == TEXT.upper()
    assert api.post(f"{path}/query", json={"name": "everything", "payload": TEXT}).status_code == 413


def test_the_limit_over_http(shared):
    _, api = shared

    def post(size):
        body = {"workflow": "echo", "input": "x" * (size - 2)}
        return api.post("/workspaces/default/runs?wait=60", json=body)

    assert len(post(32_000_000).json()["result"]) == 31_999_998
    for size, status in ((32_000_001, 422), (33_000_000, 413)):
        refusal = post(size)
        assert (refusal.status_code, refusal.json()["code"]) == (status, "LIMIT_EXCEEDED")
        assert "32 MB" in refusal.json()["detail"]


def test_the_command_shows_a_large_value_by_its_size_and_gives_it_whole_as_json(shared):
    settings, _ = shared
    with headrace.Client(settings) as client:
        assert client.start(apps.echo, TEXT, run_id="shown").result(60) == TEXT

    def show(*flags):
        return subprocess.check_output([*HEADRACE, "runs", "show", "shown", *flags], env=environment(settings))

    assert b"(a large value of 3," in show()
    whole = json.loads(show("--json"))
    assert whole["input"] == whole["result"] == TEXT


@pytest.mark.slow
def test_a_replay_after_a_kill_holds_one_value_at_a_time(fleet):
    first = fleet.start(APP)
    with headrace.Client(fleet.settings) as client:
        sizes = [30_000_000 + number for number in range(20)]
        run, kept = client.start(apps.pile, sizes), client.start(apps.keep, Document(TEXT, date(2020, 1, 2)))
        wait_for(lambda: run.describe().awaits_signals, 240)
        first.kill()
        second = fleet.start(APP)
        run.signal("go")
        assert run.result(240) == sum(sizes)
        assert kept.result(60) == Document(TEXT, date(2020, 1, 2))
    pids = [second.pid, *(each.pid for each in psutil.Process(second.pid).children())]
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    peak_kb = max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses)
    assert peak_kb * 1000 < sum(sizes) * 0.6


@pytest.mark.slow
def test_a_value_of_many_small_parts_does_not_count_as_code_that_blocks(fleet):
    worker = fleet.start(APP, **PATIENT)
    with headrace.Client(fleet.settings) as client:
        rows = client.start(apps.table, 550_000).result(240)
    assert (len(rows), rows[-1]["number"]) == (550_000, 549_999)
    assert not worker.events("run.isolated")
