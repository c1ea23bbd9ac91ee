"""examples/crm, run by the commands in its README, with the form answered in a real browser."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.processes import free_ports
from tests.support import wait_for
from tests.support.browser import Console, chromium, watched_page
from tests.support.fleet import Worker
from tests.support.processes import ROOT, environment

EXAMPLE = ROOT / "examples" / "crm"
README = (EXAMPLE / "README.md").read_text()


@pytest.mark.slow
def test_each_tenant_gets_its_own_flows_and_a_write_starts_the_next_flow_but_not_its_own(tmp_path, home):
    dev, billing, publish, win, list_forms, list_deals, list_runs, _ = re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    [promised] = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    console_port, billing_port, metrics_port = free_ports(3)
    copy = shutil.copytree(EXAMPLE, tmp_path / "crm")
    for file in (copy / "billing.py", copy / "acme/invoice.yaml"):
        file.write_text(file.read_text().replace("8098", str(billing_port)))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = environment() | {"HEADRACE_HOME": str(home), "PATH": path, "HEADRACE_METRICS_PORT": str(metrics_port)}

    def start(command, name):
        return Worker(["sh", "-c", f'cd "$0" && exec {command}', copy], variables, tmp_path / f"{name}.log")

    def run(commands):
        done = subprocess.run(
            ["sh", "-ec", commands], cwd=copy, env=variables, capture_output=True, text=True, timeout=180
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def loops_stopped():
        metrics = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False, timeout=60).text
        return sum(map(float, re.findall(r"^headrace_trigger_loops_stopped_total\S* (.*)", metrics, re.MULTILINE)))

    def runs(workspace):
        return sorted(
            re.findall(r"\b(invoice|follow-up|commission) +([A-Z]+)", run(list_runs.replace("acme", workspace)))
        )

    dev, billing = start(f"{dev.strip()} --port {console_port}", "dev"), start(billing, "billing")
    try:
        signs = ("worker.started", "watching", "The console is at")
        wait_for(lambda: not dev.alive or all(sign in dev.log for sign in signs), 180, what=lambda: dev.log)
        assert dev.alive, dev.log
        wait_for(lambda: "Listening" in billing.log, what=lambda: billing.log)
        run(publish)
        run(win)
        [link] = wait_for(lambda: re.findall(r"http://\S+", run(list_forms)), what=lambda: dev.log)
        assert "Issued" not in billing.log
        with chromium() as browser, watched_page(browser, "phone") as page:
            page.goto(link)
            page.get_by_role("heading", name="Invoice teapots for 12000.50?").wait_for()
            page.get_by_label("Yes", exact=True).check()
            page.get_by_role("button", name="Send").click()
            page.get_by_role("heading", name="Thank you").wait_for()
            wait_for(lambda: loops_stopped() == 2, what=lambda: dev.log)
            console = Console(page, f"http://127.0.0.1:{console_port}/")
            console.visit("runs", workspace="acme")
            console.rows.filter(has_text="follow-up").wait_for()
        assert run(f"{win.splitlines()[0]}\n{list_deals}") == promised
        wait_for(lambda: runs("acme") == [("follow-up", "COMPLETED"), ("invoice", "COMPLETED")], what=lambda: dev.log)
        assert runs("globex") == [("commission", "COMPLETED")]
    finally:
        billing.kill()
        # It stops its worker, its watcher and the stack.
        dev.terminate()
        print(dev.log, billing.log)

    assert re.findall("Issued.*", billing.log) == ["Issued INV-1 for teapots: 14280.60"]
    assert "trigger.loop_stopped" in dev.log
    assert "example-token" not in dev.log
