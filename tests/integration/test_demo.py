"""`headrace demo`, as a newcomer runs it."""

import os
import signal
import site
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import wait_for
from tests.support.processes import HEADRACE, ROOT, environment

pytestmark = pytest.mark.slow


def processes_in(directory):
    """Whatever the demo starts inherits its TMPDIR, even once it is an orphan."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if (process.info["environ"] or {}).get("TMPDIR") == str(directory)
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


@contextmanager
def demo(command, tmp_path):
    scratch, output = tmp_path / "scratch", tmp_path / "output"
    scratch.mkdir()
    # A setting meant for the user's own fleet must not reach the demo.
    variables = environment(throttle__hard="1/h") | {"TMPDIR": str(scratch), "PYTHONPATH": ""}
    with output.open("wb") as file:
        process = subprocess.Popen(
            [*command, "demo"], cwd=tmp_path, env=variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process, output, scratch
    finally:
        process.kill()
        process.wait()
        for leftover in processes_in(scratch):
            with suppress(psutil.NoSuchProcess):
                leftover.kill()


def install_wheel(tmp_path):
    """Into an environment of its own, which borrows only the dependencies from this one."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    found = subprocess.check_output(
        [python, "-c", "import headrace; print(headrace.__file__)"], cwd=tmp_path, text=True
    )
    assert Path(found.strip()).is_relative_to(packages)
    return python.with_name("headrace")


def test_it_passes_its_checks_from_a_wheel_outside_the_checkout(tmp_path):
    with demo([install_wheel(tmp_path)], tmp_path) as (process, output, scratch):
        assert process.wait(600) == 0, output.read_text()
        text = output.read_text()
        for expected in ("SIGKILL to replica-1", "LAG", "HELD", "1,000 of 1,000 orders", "3,000 steps in the journals"):
            assert expected in text
        assert "FAILED" not in text and "\x1b" not in text
        assert not processes_in(scratch) and not list(scratch.glob("headrace-*"))


@pytest.mark.parametrize(
    ("number", "moment"),
    [(signal.SIGINT, "HELD"), (signal.SIGTERM, "Starting two replicas"), (signal.SIGKILL, "Sending")],
    ids=["ctrl-c", "sigterm", "sigkill"],
)
def test_however_it_is_stopped_it_leaves_no_process_and_no_data(tmp_path, number, moment):
    with demo(HEADRACE, tmp_path) as (process, output, scratch):
        wait_for(lambda: moment in output.read_text(), 300, what=output.read_text)
        assert {"java", "mongod"} <= {each.name() for each in processes_in(scratch)}
        os.killpg(process.pid, number)
        if number == signal.SIGKILL:
            wait_for(lambda: not processes_in(scratch))
        else:
            assert process.wait(60) == 130
        assert not processes_in(scratch) and not list(scratch.glob("headrace-*"))
        assert "Traceback" not in output.read_text()
