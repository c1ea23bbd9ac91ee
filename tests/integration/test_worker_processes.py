"""`headrace worker` as a process: how it starts, and `--processes`."""

import os
import signal

import psutil
import pytest

import headrace
from tests.support import wait_for

APP = "tests.apps.plain:app"


def children(worker):
    return [entry["pid"] for entry in worker.events("worker.started") if "pid" in entry]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_processes_share_a_port_are_restarted_and_drain_together(fleet, ledger, settings):
    worker = fleet.start(APP, "--processes", 2, delivery__dead_after_seconds=10, drain_seconds=60)
    assert [entry.get("processes") for entry in worker.events("worker.started") if "metrics_port" in entry] == [2]
    first, second = children(worker)

    os.kill(first, signal.SIGKILL)
    wait_for(lambda: is_gone(first))
    assert worker.get("/readyz")[0] == 503
    worker.wait_ready()
    assert children(worker)[:2] == [first, second] and len(children(worker)) == 3
    assert worker.metric("headrace_process_restarts_total") == 1
    assert worker.get("/healthz")[0] == 200

    with headrace.Client(settings) as client:
        runs = client.start_many("gated", ["drain"] * 8)
        ledger.wait("began", 8)
        assert {sample.labels["process"] for sample in worker.metrics() if "lane" in sample.labels} == {"1", "2"}
        assert worker.metric("headrace_lane_runs") == 8
        worker.terminate(wait=False)
        wait_for(lambda: len(worker.events("worker.draining")) == 2)
        ledger.open_gate("drain")
        assert worker.wait() == 0
        assert {run.describe().status for run in runs} <= {"COMPLETED", "ENQUEUED"}
    assert ledger.count("began") == ledger.count("ended") == 8
    assert all(map(is_gone, children(worker)))


def test_processes_die_with_their_supervisor(fleet):
    worker = fleet.start(APP, "--processes", 2, ready=False)
    assert worker.metrics_port
    # The fleet would clear away a dead worker's process group itself.
    with worker._lock:
        os.kill(worker.pid, signal.SIGKILL)
        wait_for(lambda: len(children(worker)) == 2 and all(map(is_gone, children(worker))))


@pytest.mark.parametrize("arguments", [(), ("--processes", 2)])
def test_an_app_that_fails_to_import_gives_one_line(cli, tmp_path, arguments):
    broken = tmp_path / "broken.py"
    broken.write_text("import json\njson.loads('{')\n")
    done = cli("worker", broken, *arguments, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith(f"Error: the app {broken} failed to import at {broken}:2: JSONDecodeError: Expecting")


@pytest.mark.slow
@pytest.mark.parametrize("service", ["kafka", "mongo"])
def test_a_service_that_is_down_at_the_start_is_named_once_and_waited_for(fleet, request, service):
    proxy = request.getfixturevalue(f"{service}_proxy")
    fleet.settings = proxy.settings
    proxy.cut()
    worker = fleet.start(APP, ready=False)

    def complaints():
        return [entry for entry in worker.events() if entry["level"] != "info" and service in entry["event"]]

    wait_for(complaints)
    assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 503)
    proxy.restore()
    worker.wait_ready()
    assert len(complaints()) == 1
    assert len(worker.log.splitlines()) == len(worker.events())
