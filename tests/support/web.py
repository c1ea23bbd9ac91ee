"""A `headrace serve` process, and a browser to point at it."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from headrace.web.paths import to_segment
from tests.support.fleet import Worker
from tests.support.processes import HEADRACE, environment
from tests.support.waiting import wait_for

_BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)


@dataclass
class Server:
    process: Worker
    url: str

    def client(self, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=f"{self.url}api/v1", headers=headers, timeout=90, trust_env=False)


@contextmanager
def serving(settings, directory, *arguments):
    command = [*HEADRACE, "serve", "--port", "0", *arguments]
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


def find_chromium():
    found = next(filter(None, map(shutil.which, (os.environ.get("CHROMIUM", ""), *_BROWSERS))), None)
    if found is None:
        pytest.fail(
            "The console's tests need Chromium or Chrome. Run `sudo apt-get install chromium` (Debian), "
            "`sudo dnf install chromium` (Fedora) or `brew install --cask google-chrome` (macOS), "
            "or set CHROMIUM to a browser's executable.",
            pytrace=False,
        )
    return found


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    executable = find_chromium()
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=quiet) as browser:
        yield browser
