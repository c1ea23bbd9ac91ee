"""Callbacks over HTTP, to a server that has keys and does not have the app's code. Payloads are encrypted."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from types import SimpleNamespace

import httpx
import pytest
from pymongo import MongoClient

import headrace
from headrace.model.hooks import digest_of
from tests.apps.callbacks import Approval, answered_by_its_step, approve, sign, signed
from tests.integration.web.conftest import make_key
from tests.support import wait_for
from tests.support.fleet import Fleet
from tests.support.personal import holding, new_key
from tests.support.processes import ROOT, changed, run_cli
from tests.support.services import scratch_settings
from tests.support.web import run_path, serving

_SIGNED = """
def test_a_signature(monkeypatch):
    import hmac
    monkeypatch.setenv("PROVIDER_SECRET", "s")
    with Kit(app, public_url="https://example.com") as kit:
        token = kit.hook((run := kit.client.start("payment")).id).token
        kit.client.hooks.forward(token, b'{"n": 1}', {"x-signature": "forgé"})
        kit.client.hooks.forward(token, b'{"n": 2}', {"x-signature": hmac.new(b"s", b'{"n": 2}', "sha256").hexdigest()})
        assert run.result() == {"n": 2}
"""


@pytest.fixture(scope="module")
def site(services, tmp_path_factory):
    directory = tmp_path_factory.mktemp("hooks")
    with scratch_settings(services) as settings, Fleet(settings, directory) as fleet:
        settings = fleet.settings = changed(settings, encryption={"keys": [new_key()]})
        key = make_key(settings)
        with serving(settings, directory) as server, headrace.Client(settings) as client:
            worker = fleet.start("tests.apps.callbacks:app", public_url=server.url, delivery__dead_after_seconds=10)
            with httpx.Client(trust_env=False, timeout=60) as anyone, server.client(key) as api:
                yield SimpleNamespace(**locals())


def opened(site, workflow, *input):
    run = site.client.start(workflow, *input)
    return run, wait_for(run.state)


def test_a_hook_takes_json_and_forms_from_anyone_in_order_and_once_per_id(site):
    run, url = opened(site, approve, 5)
    post, foreign = site.anyone.post, {"origin": "https://other.example", "sec-fetch-site": "cross-site"}
    for _ in range(2):
        first = post(url, json={"approved": True, "amount": 1}, headers={"idempotency-key": "one", **foreign})
        assert (first.status_code, first.json()) == (202, {"id": "one"})
        assert first.headers["access-control-allow-origin"] == "*"
    form = {"approved": "on", "amount": "2", "note": "007 é", "toppings": ["ham", "egg"], "day": "2027-01-02"}
    page = post(url, data=form, headers={"accept": "text/html,*/*", **foreign})
    assert (page.status_code, page.text) == (202, "Thank you. Your answer has been received.\n")
    assert post(url, data={"amount": "3", "toppings": "egg", "day": ""}, files={"scan": b"\xff"}).status_code == 202
    assert post(url, json={"approved": True, "amount": 13}).status_code == 202
    for amount, kind in ((4, "text/plain"), (5, "application/x-www-form-urlencoded")):
        body = json.dumps({"approved": True, "amount": amount})
        assert post(url, content=body, headers={"content-type": kind}).status_code == 202
    assert run.result(timeout=60) == [
        Approval(True, 1),
        Approval(True, 2, "007 é", ["ham", "egg"], date(2027, 1, 2)),
        Approval(False, 3, toppings=["egg"]),
        Approval(True, 4),
        Approval(True, 5),
    ]
    ended = post(url, json={"approved": True})
    assert (ended.status_code, ended.json()["code"]) == (404, "HOOK_NOT_FOUND")
    assert site.anyone.get(url).status_code == 404
    assert url.rpartition("/")[2] not in site.worker.log + site.server.process.log


def test_what_is_refused_or_only_looks_changes_nothing(site):
    run, url = opened(site, approve, 1)
    anyone, as_json = site.anyone, {"content-type": "application/json"}
    wrong = anyone.post(url, json={"approved": "maybe"})
    assert (wrong.status_code, wrong.headers["access-control-allow-origin"]) == (422, "*")
    assert "approved" in wrong.json()["detail"]
    assert anyone.post(url, data={"approved": "on", "amount": "lots"}).status_code == 422
    assert anyone.post(url).status_code == 422
    assert anyone.post(url, content=b'{"approved": tr', headers=as_json).status_code == 400
    assert anyone.post(url, content=b" " * 900_001, headers=as_json).status_code == 413
    assert anyone.post(url, content=iter([b" " * 500_000] * 2), headers=as_json).status_code == 413
    assert anyone.post(url, json={"approved": True}, headers={"idempotency-key": "x" * 300}).status_code == 422
    for token in ("0" * 32, "short", "%ff", url[-32:].upper()):
        assert anyone.post(url[:-32] + token, json={"approved": True}).status_code == 404
    assert "POST" in anyone.get(url, params={"approved": "true"}).json()["detail"]
    assert anyone.head(url).status_code == 200
    assert anyone.post(f"{url}/", data={"approved": "maybe"}).status_code == 422
    assert anyone.put(url, json={"approved": True}).status_code == 405
    preflight = anyone.options(url, headers={"access-control-request-headers": "content-type,x-signature"})
    assert preflight.headers["access-control-allow-headers"] == "content-type,x-signature"
    assert anyone.post(url, json={"approved": False, "note": "x" * 890_000}).status_code == 202
    assert run.result(timeout=60) == [Approval(False, note="x" * 890_000)]


@pytest.mark.parametrize(
    ("body", "kind", "payload"),
    [
        (b'\n{ "a" :\t1.10 }\r\n', "application/json", {"a": 1.1}),
        (b"a=1&b=x+y&b=%C3%A9", "application/x-www-form-urlencoded", {"a": "1", "b": ["x y", "é"]}),
        (b"<paid/>", "application/xml", "<paid/>"),
        (b"\xff\x01" * 450_000, "application/octet-stream", None),
    ],
    ids=["json", "form", "xml", "binary"],
)
def test_a_workflow_checks_a_signature_of_the_very_bytes(site, body, kind, payload):
    run, url = opened(site, signed)
    secrets = {"authorization": "Bearer wrong", "proxy-authorization": "Basic x", "cookie": "a=b"}
    for id, signature in (("forged", "0" * 64), ("real", sign(body))):
        headers = {"content-type": kind, "X-Signature": signature, "idempotency-key": id, **secrets}
        assert site.anyone.post(url, content=body, headers=headers).status_code == 202
    seen = run.result(timeout=60)
    assert (seen["payload"], seen["id"]) == (payload, "real")
    assert "user-agent" in seen["headers"] and secrets.keys().isdisjoint(seen["headers"])


def test_a_step_can_use_the_token_at_once(site):
    assert [run.result(timeout=60) for run in site.client.start_many(answered_by_its_step, [None] * 5)] == [7] * 5


def test_an_operator_finds_a_hook_and_answers_it(site):
    run, url = opened(site, approve, 1)
    path = f"{run_path('default', run.id)}/hooks"
    (hook,) = site.api.get(path).json()["items"]
    assert (hook["name"], hook["url"], hook["awaited"], hook["schema"]["required"]) == (
        "Approval",
        url,
        True,
        ["approved"],
    )
    assert site.anyone.get(f"{site.server.url}api/v1{path}").status_code == 401
    assert hook["token"] in run_cli("hooks", "list", run.id, settings=site.settings).stdout
    refused = run_cli("hooks", "send", url, '{"approved": 1}', check=False, settings=site.settings)
    assert refused.returncode == 1 and "approved" in refused.stderr
    run_cli("hooks", "send", url, '{"approved": true}', settings=site.settings)
    assert run.result(timeout=60) == [Approval(True)]
    assert site.api.get(path).json() == {"items": []}


def test_only_a_hooks_route_relaxes_the_checks(site):
    run, url = opened(site, approve, 1)
    signal, body = f"{run_path('default', run.id)}/signal", b'{"name": "go"}'
    foreign = {"origin": "https://other.example", "content-type": "application/json"}
    assert site.api.post(signal, content=body, headers=foreign).json()["code"] == "FOREIGN_ORIGIN"
    assert site.api.post(signal, content=body, headers={"content-type": "text/plain"}).status_code == 415
    assert site.api.post(signal, data={"name": "go"}).status_code == 415
    # These only look like it.
    for path in (f"{url}/signal", f"{site.server.url}api/v1/workspaces/hooks/runs", f"{site.server.url}api/v1/hooks"):
        refused = site.anyone.post(path, content=body, headers=foreign)
        assert refused.status_code == 403 and "access-control-allow-origin" not in refused.headers
        assert site.anyone.post(path, json={}).status_code == 401
    assert site.anyone.post(url, content=b'{"approved": true}', headers=foreign).status_code == 202
    assert run.result(timeout=60) == [Approval(True)]


def test_repeats_that_come_together_count_once(site):
    run, url = opened(site, approve, 2)

    def send(amount, id="same"):
        return site.anyone.post(url, json={"approved": True, "amount": amount}, headers={"idempotency-key": id})

    with ThreadPoolExecutor(8) as threads:
        assert {each.status_code for each in threads.map(send, [1] * 16)} == {202}
    assert send(2, "other").status_code == 202
    assert run.result(timeout=60) == [Approval(True, 1), Approval(True, 2)]


def test_a_hook_and_its_callbacks_are_encrypted_and_go_with_their_run(site):
    run, url = opened(site, approve, 2)
    token, marker = url[-32:], "Zq7marker"
    assert site.anyone.post(url, data={"note": marker}, headers={"x-secret": marker}).status_code == 202
    wait_for(lambda: [span.status for span in run.timeline() if span.kind == "callback"] == ["completed"])
    with MongoClient(site.settings.mongo.uri) as mongo:
        database = mongo[site.settings.mongo.database]

        def stored(text):
            return holding(text, (each for name in database.list_collection_names() for each in database[name].find()))

        assert stored(digest_of(token)) and not stored(token) and not stored(marker)
        run.cancel()
        wait_for(lambda: run.describe().status == "CANCELLED")
        assert site.anyone.post(url, data={"note": marker}).status_code == 404
        run.delete()
        wait_for(lambda: not stored(digest_of(token)[:16]))


def test_the_manuals_examples_work(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "hooks.md").read_text(), re.DOTALL)
    app, signing, tests = blocks
    (tmp_path / "app.py").write_text(f"import hmac, os\n{app}{signing}")
    (tmp_path / "test_app.py").write_text(f"{tests}{_SIGNED}")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout + done.stderr
