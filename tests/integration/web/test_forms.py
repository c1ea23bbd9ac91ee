"""Forms and webhooks over HTTP, on a server that has keys. Payloads are encrypted."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from pymongo import MongoClient

import headrace
from tests.integration.web.conftest import make_key
from tests.support import wait_for
from tests.support.browser import fits, watched_page
from tests.support.fleet import Fleet
from tests.support.personal import holding, new_key
from tests.support.processes import ROOT, changed, run_cli
from tests.support.services import scratch_settings
from tests.support.web import run_path, serving

ACME = {"workspace": "acme"}
FORMS, FLOWS = "/workspaces/acme/forms", "/workspaces/acme/flows"
HOSTILE = '"><script>alert(1)</script></textarea>'
APPROVAL = {"approved": {"type": "boolean"}, "note": {"type": "text", "required": False}}


@pytest.fixture(scope="module")
def site(services, tmp_path_factory):
    directory = tmp_path_factory.mktemp("forms")
    with scratch_settings(services) as settings, Fleet(settings, directory) as fleet:
        settings = changed(settings, encryption={"keys": [new_key()]})
        keys = make_key(settings, "acme", manage=True), make_key(settings, "acme"), make_key(settings, "b", manage=True)
        with serving(settings, directory) as server:
            settings = fleet.settings = changed(settings, public_url=server.url.rstrip("/"))
            worker = fleet.start("tests.apps.offering:app", delivery__dead_after_seconds=10)
            with (
                headrace.Client(settings) as client,
                httpx.Client(trust_env=False, timeout=60) as anyone,
                server.client(keys[0]) as manager,
                server.client(keys[1]) as plain,
                server.client(keys[2]) as stranger,
            ):
                yield SimpleNamespace(**locals())


def opened(site, name, fields=APPROVAL, title="Approve?", **options):
    step = {"id": "review", "form": {"title": title, "fields": fields, **options}}
    site.client.flows.publish({"name": name, "steps": [step], "result": "${{ steps.review }}"}, **ACME)
    run = site.client.start(name, **ACME)
    return run, wait_for(lambda: site.client.forms.list(run_id=run.id, **ACME))[0]


def webhook(site, name, **top):
    flow = {"name": name, "trigger": {"webhook": {}}, "steps": [], "result": "${{ input }}", **top}
    site.client.flows.publish(flow, **ACME)
    return site.manager.get(f"{FLOWS}/{name}/webhook").json()["url"]


def stored(site, text):
    with MongoClient(site.settings.mongo.uri) as mongo:
        database = mongo[site.settings.mongo.database]
        return holding(text, (each for name in database.list_collection_names() for each in database[name].find()))


def test_a_person_answers_on_a_phone_with_no_script(site, browser, tmp_path):
    fields = APPROVAL | {
        "discount": {"type": "decimal", "label": HOSTILE},
        "due": {"type": "date", "default": "2030-01-31"},
        "call_at": {"type": "datetime"},
        "region": {"type": "choice", "options": [HOSTILE, *"abcdef"]},
        "copy_to": {"type": "list", "required": False},
    }
    run, form = opened(site, "phone", fields, f"Approve {HOSTILE} {'W' * 60}?", timeout="3d")
    with watched_page(browser, "phone") as page:
        page.goto(form.url)
        assert page.locator("h1").inner_text() == form.title and not page.locator("script").count()
        page.get_by_label("Note").fill(f"\n{HOSTILE}\nZoë")
        page.get_by_label(HOSTILE).first.fill("1,5")
        page.get_by_label("Call at").fill("2030-02-01T09:30")
        page.get_by_label("Region").select_option(HOSTILE)
        page.get_by_label("Copy to").fill("amy\n\nbob")
        page.get_by_role("button", name="Send").click()
        page.get_by_role("alert").wait_for()
        faults = page.get_by_role("alert").locator("li").all_inner_texts()
        assert faults == ["Approved is missing", f"{HOSTILE} must be a number such as 12.50"]
        assert page.locator("[name=discount]").input_value() == "1,5" and fits(page)
        page.screenshot(path=tmp_path / "form.png", full_page=True)
        page.get_by_label("No", exact=True).check()
        page.locator("[name=discount]").fill("1.50")
        page.get_by_role("button", name="Send").click()
        page.get_by_role("heading", name="Thank you").wait_for()
        assert run.result(60) == {
            "approved": False,
            "note": f"\n{HOSTILE}\nZoë",
            "discount": "1.50",
            "due": "2030-01-31T00:00:00Z",
            "call_at": "2030-02-01T09:30:00Z",
            "region": HOSTILE,
            "copy_to": ["amy", "bob"],
        }
        assert page.goto(form.url).status == 404 and page.locator("h1").inner_text() == "This form is closed"


def test_a_get_never_answers_and_of_many_posts_one_counts(site):
    run, form = opened(site, "together")
    assert site.anyone.head(form.url).status_code == site.anyone.get(f"{form.url}?approved=true").status_code == 200
    assert site.anyone.post(form.url, content=b"note=%ff").status_code == 422
    assert site.anyone.post(form.url, data={"note": "x" * 900_000}).status_code == 413

    def send(number):
        return site.anyone.post(
            form.url, **{"json" if number % 2 else "data": {"approved": "yes", "note": str(number)}}
        )

    with ThreadPoolExecutor(8) as threads:
        statuses = [each.status_code for each in threads.map(send, range(8))]
    (winner,) = [number for number, status in enumerate(statuses) if status not in (404, 409)]
    assert run.result(60) == {"approved": True, "note": str(winner)}
    assert [span.by for span in run.timeline() if span.kind == "answer"] == ["link"]


def test_only_a_key_that_manages_lists_and_answers(site):
    run, form = opened(site, "keys", assignee="amy")
    (listed,) = site.manager.get(FORMS, params={"assignee": "amy"}).json()["items"]
    assert listed.keys() == {"id", "run_id", "flow", "title", "assignee", "fields", "opened", "expires", "url"}
    assert (listed["url"], listed["fields"]) == (form.url, APPROVAL)
    path, yes = f"{FORMS}/{form.id}/answer", {"approved": True}
    for api in (site.plain, site.stranger):
        assert api.get(FORMS).status_code == api.post(path, json=yes).status_code == 403
        assert api.get(f"{FLOWS}/keys/webhook").status_code == 403
        assert api.post(f"{FLOWS}/keys/webhook/renew").status_code == 403
    assert site.stranger.post(f"/workspaces/b/forms/{form.id}/answer", json=yes).status_code == 404
    assert "has no webhook" in site.manager.get(f"{FLOWS}/keys/webhook").json()["detail"]
    wrong = site.manager.post(path, json={"approved": "perhaps", "ntoe": ""})
    assert wrong.status_code == 422 and "`approved` must be true or false; `ntoe` is not" in wrong.json()["detail"]
    assert site.manager.post(path, json=yes).status_code == 202
    assert site.manager.post(path, json=yes).status_code in (404, 409)
    assert run.result(60)["approved"]
    spans = site.manager.get(f"{run_path('acme', run.id)}/timeline").json()["spans"]
    key_id = site.manager.get("/caller").json()["key_id"]
    assert [span["by"] for span in spans if span["kind"] == "answer"] == [f"key {key_id}"]


def test_no_route_gives_a_link_to_another_key(site):
    tell = {"name": "tell", "tags": {"url": "${{ input }}"}, "steps": [{"stop": {"error": "no mail for ${{ input }}"}}]}
    site.client.flows.publish(tell, **ACME)
    notify = [
        {"flow": {"name": name, "input": "${{ form.url }}"}, "continue_on_error": True} for name in ("greet", "tell")
    ]
    run, form = opened(site, "leaky", notify=notify)
    wait_for(lambda: [span.status for span in run.timeline() if span.child_id] == ["completed", "failed"])
    runs = [run.id, *(span.child_id for span in run.timeline() if span.child_id)]
    paths = [run_path("acme", each) + end for each in runs for end in ("", "/timeline", "/hooks", "/state", "/path")]
    paths.append("/workspaces/acme/runs")
    secret = form.url[-32:]
    assert sum(secret in site.manager.get(path).text for path in paths) >= 4
    assert [path for path in paths if secret[:12] in site.plain.get(path).text] == []
    assert site.anyone.post(f"{site.server.url}api/v1/hooks/{secret}", json={"approved": True}).status_code == 404
    assert secret not in site.server.process.log + site.worker.log


def test_a_form_is_encrypted_and_goes_with_its_run(site):
    run, form = opened(site, "private", title="${{ 'Zq7' + 'title' }}", assignee="${{ 'Zq7' + 'person' }}")
    assert stored(site, form.id) and not any(stored(site, each) for each in (form.url[-32:], "Zq7title", "Zq7person"))
    run_cli("forms", "answer", form.url, '{"approved": true, "note": "Zq7note"}', settings=site.settings)
    assert run.result(60)["note"] == "Zq7note" and not stored(site, "Zq7note")
    run.delete()
    wait_for(lambda: not stored(site, form.id[:16]))


def test_a_webhook_takes_json_forms_and_text(site):
    url = webhook(site, "echo")

    def result(**body):
        return site.anyone.post(url, params={"wait": 30}, headers={"origin": "https://other.example"}, **body).json()

    assert result(json={"n": [1]})["result"] == {"n": [1]}
    assert result(data={"a": "é", "b": ["1", "2"]})["result"] == {"a": "é", "b": ["1", "2"]}
    assert result(data={"a": "1"}, files={"file": b"\xff"})["result"] == {"a": "1"}
    assert result(content="plain words")["result"] == "plain words"
    assert result()["status"] == "COMPLETED"
    assert result(content=b"\xff\xfe")["status"] == 422
    assert result(content=b"x" * 900_001)["status"] == 413
    assert site.anyone.post(url, content=b"{", headers={"content-type": "application/json"}).status_code == 400
    assert site.anyone.get(url).status_code == 200
    assert site.anyone.put(url).headers["allow"] == "GET, HEAD, OPTIONS, POST"
    assert site.client.runs.count(workflow="echo", **ACME) == 5
    assert not stored(site, url[-32:]) and url[-32:] not in site.server.process.log + site.worker.log


def test_a_webhook_checks_its_input_and_drops_repeats(site):
    steps = [{"if": "input.n == 0", "stop": {"error": "zero"}}, {"if": "input.n == 9", "set": "${{ input.hidden }}"}]
    url = webhook(site, "typed", input={"n": {"type": "integer"}, "tags": {"type": "list", "default": []}}, steps=steps)
    wrong = site.anyone.post(url, json={"n": "many"})
    assert wrong.status_code == 422 and "`n` must be a whole number" in wrong.json()["detail"]
    key = {"idempotency-key": "event-1"}
    first = site.anyone.post(url, data={"n": "1", "tags": "a"}, headers=key)
    again = site.anyone.post(f"{url}?wait=30", json={"n": 2}, headers=key).json()
    assert (first.status_code, first.json()["run_id"]) == (202, again["run_id"])
    assert again["result"] == {"n": 1, "tags": ["a"]}
    assert site.anyone.post(webhook(site, "other"), headers=key).json()["run_id"] != again["run_id"]
    stopped, erred = (site.anyone.post(f"{url}?wait=30", json={"n": n}).json()["error"] for n in (0, 9))
    assert stopped == {"code": "FLOW_STOPPED", "message": "zero"}
    assert erred["code"] == "EXPRESSION_FAILED" and "hidden" not in erred["message"]


def test_a_wait_follows_a_batch(site):
    url = webhook(site, "batched", batch={"max_size": 2, "max_wait": "50s"})
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(lambda n: site.anyone.post(f"{url}?wait=40", json=n).json(), (1, 2))
    assert one == other and sorted(one["result"]) == [1, 2]


@pytest.mark.slow
def test_an_address_outlives_a_publish_and_not_a_renewal_or_a_deletion(site):
    flows, first = site.client.flows, webhook(site, "moving")
    assert webhook(site, "moving", description="changed") == first == flows.webhook("moving", **ACME)
    second = site.manager.post(f"{FLOWS}/moving/webhook/renew").json()["url"]
    assert [site.anyone.post(url).status_code for url in (first, second)] == [404, 202]
    flows.disable("moving", **ACME)
    assert site.anyone.post(second).status_code == 404
    flows.enable("moving", **ACME)
    assert site.anyone.post(second).status_code == 202
    flows.publish({"name": "moving", "steps": []}, **ACME)
    assert site.anyone.post(second).status_code == 404
    flows.delete("moving", **ACME)
    assert webhook(site, "moving") != second and site.anyone.post(second).status_code == 404


@pytest.mark.slow
def test_the_manuals_example_works(site, tmp_path):
    manual = (ROOT / "docs" / "flow-forms.md").read_text()
    (tmp_path / "refund.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])

    def command(*arguments):
        return run_cli(*arguments, settings=site.settings, cwd=tmp_path).stdout.strip()

    command("flows", "publish", "refund.yaml")
    old, url = command("flows", "webhook", "refund"), command("flows", "webhook", "refund", "--renew")
    assert old != url
    run = site.client.run(site.anyone.post(url, data={"order": "A7", "amount": "12.50"}).json()["run_id"])
    (form,) = wait_for(lambda: json.loads(command("forms", "list", "--assignee", "amy", "--json")))
    assert form["title"] == "Refund 12.50 for order A7?" and form["url"] in command("forms", "list")
    command("forms", "answer", form["id"], '{"approved": true}')
    assert run.result(60) == "refunded"
    assert "by client" in command("runs", "show", run.id)
