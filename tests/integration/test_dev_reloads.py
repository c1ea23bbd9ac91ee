import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from headrace.stack.server import servers_in
from tests.support import Ledger, wait_for
from tests.support.processes import HEADRACE, environment

APP = """
import headrace
from tests.support import record

app = headrace.App()

@app.workflow
async def hello(ctx: headrace.Context) -> None: ...

record("loaded", edition={edition})
"""


@contextmanager
def dev(directory, variables):
    """Gives the process, its ledger and a function that reads its output."""
    ledger, log = Ledger(directory / "ledger"), directory / "log"
    (directory / "flows.py").write_text(APP.format(edition=1))
    with log.open("wb") as output:
        variables = {**variables, "HEADRACE_TEST_LEDGER": str(ledger.path)}
        process = subprocess.Popen([*HEADRACE, "dev", "flows.py"], cwd=directory, env=variables, stderr=output)
    try:
        yield process, ledger, log.read_text
    finally:
        process.terminate()
        process.wait(90)
        print(log.read_text())


def test_dev_reloads_outlives_a_broken_edit_and_stops_its_worker(settings, tmp_path, home):
    with dev(tmp_path, environment(settings) | {"HEADRACE_HOME": str(home)}) as (process, ledger, output):
        wait_for(lambda: "worker.started" in output())
        (tmp_path / "flows.py").write_text("def broken(")
        wait_for(lambda: "Save a change to start it again" in output())
        (tmp_path / "flows.py").write_text(APP.format(edition=2))
        worker = ledger.wait("loaded", edition=2)[0]["pid"]
        wait_for(lambda: output().count("worker.started") == 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert not psutil.pid_exists(worker)
        assert '"event"' not in output()
    assert not (home / "stack").exists(), "servers were named, so it needed none of its own"


@pytest.mark.slow
def test_dev_starts_and_stops_its_own_stack(tmp_path, home):
    with dev(tmp_path, environment(metrics_port=0) | {"HEADRACE_HOME": str(home)}) as (process, _, output):
        wait_for(lambda: "worker.started" in output(), 600)
        assert [server.running for server in servers_in(home / "stack")] == [True, True]
        process.send_signal(signal.SIGINT)
        assert process.wait(90) == 0
    assert [server.running for server in servers_in(home / "stack")] == [False, False]
