"""What clients can make a real server hold."""

import json
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from headrace.web.bodies import MAX_BODY_BYTES, MAX_HELD_BYTES, MAX_WORKSPACE_BYTES
from tests.support.waiting import wait_for


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)


def test_600_mb_of_headers_are_refused_and_not_kept(server):
    memory = psutil.Process(server.process.pid).memory_info
    before = memory().rss
    with connect(server) as client:
        client.sendall(b"GET /healthz HTTP/1.1\r\nfiller: " + b"a" * 40_000)
        assert client.recv(12) == b"HTTP/1.1 431"
        with suppress(ConnectionError):
            for _ in range(600):
                client.sendall(b"a" * 1_000_000)
        assert memory().rss - before < 20_000_000


def test_one_workspaces_stalled_bodies_keep_out_only_its_own_large_ones(server, keys):
    def post(workspace, size):
        with server.client(keys[workspace]) as api:
            # It has no workflow, so 422 says that the body was read.
            return api.post(f"/workspaces/{workspace.replace('/', '%2F')}/runs", json={"input": "a" * size})

    def stall(stack, workspace):
        client = stack.enter_context(connect(server))
        head = (
            f"POST /api/v1/workspaces/acme/runs HTTP/1.1\r\nauthorization: Bearer {keys[workspace]}\r\n"
            f"content-type: application/json\r\ncontent-length: {MAX_BODY_BYTES}\r\nexpect: 100-continue\r\n\r\n"
        )
        client.sendall(head.encode())
        assert client.recv(12) == b"HTTP/1.1 100"

    share = MAX_WORKSPACE_BYTES // MAX_BODY_BYTES
    with ExitStack() as stack:
        for _ in range(share):
            stall(stack, "acme")
        refused = post("acme", 800_000)
        assert (refused.status_code, refused.json()["code"], refused.headers["retry-after"]) == (503, "BUSY", "1")
        assert (post("acme", 100).status_code, post("a/b", 800_000).status_code) == (422, 422)
        for _ in range(MAX_HELD_BYTES // MAX_BODY_BYTES - share):
            stall(stack, None)
        assert (post("a/b", 100).status_code, post("a/b", 800_000).status_code) == (422, 503)
    wait_for(lambda: post("acme", 800_000).status_code == 422)


@pytest.mark.parametrize(
    ("path", "field", "wrong"),
    [("runs?wait=1", "input", {"workflow": "w", "tags": {"": ""}}), ("runs/r/signal", "payload", {"name": ""})],
)
def test_large_bodies_that_are_refused_are_not_kept(server, keys, path, field, wrong):
    memory = psutil.Process(server.process.pid).memory_info
    body, before = json.dumps({field: "a" * 30_000_000, **wrong}).encode(), memory().rss
    with server.client(keys["acme"]) as api:
        for _ in range(12):
            answer = api.post(f"/workspaces/acme/{path}", content=body, headers={"content-type": "application/json"})
            assert answer.status_code == 422
    assert memory().rss - before < 5 * len(body)
