"""A `headrace serve` process, and a browser to point at it."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from headrace.web.paths import to_segment
from tests.support.fleet import Worker
from tests.support.processes import HEADRACE, environment
from tests.support.waiting import wait_for


@dataclass
class Server:
    process: Worker
    url: str

    def client(self, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=f"{self.url}api/v1", headers=headers, timeout=90, trust_env=False)


@contextmanager
def serving(settings, directory, *arguments, open_files=None):
    command = [*HEADRACE, "serve", "--port", "0", *arguments]
    if open_files:
        command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
    process = Worker(command, environment(settings, log_format="json"), directory / "serve.log")

    def started():
        assert process.alive, process.log
        return process.events("serve.started")

    try:
        yield Server(process, wait_for(started)[0]["url"])
    finally:
        process.kill()
        print(process.log)


def run_path(workspace, run_id):
    return f"/workspaces/{to_segment(workspace)}/runs/{to_segment(run_id)}"


def start(api, workspace, workflow, input=None, **fields):
    """The path of the new run. A loaded machine may take a while over a producer's first send."""
    body = {"workflow": workflow, "input": input, "run_id": os.urandom(6).hex(), **fields}
    wait_for(lambda: api.post(f"/workspaces/{to_segment(workspace)}/runs", json=body).status_code == 202)
    return run_path(workspace, body["run_id"])


def reach(api, path, status):
    """The run, once it has that status."""
    return wait_for(lambda: (run := api.get(path).json())["status"] == status and run, what=lambda: api.get(path).text)
