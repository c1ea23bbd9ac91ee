"""Explaining, forking and restarting runs over HTTP."""

import re

from tests.support import wait_for
from tests.support.web import reach, run_path, start


def test_only_an_operator_gets_a_traceback_by_any_route(server, api, keys):
    path = start(api, "acme", "refund", "declined")
    assert "in fail_once" in reach(api, path, "FAILED")["error"]["traceback"]
    [step] = (span for span in api.get(f"{path}/timeline").json()["spans"] if span["call"])
    assert "in fail_once" in step["failures"][0]["error"]["traceback"]
    assert "fail_once" not in api.get("/runs").text

    routes = api.get(f"{server.url}openapi.json").json()["paths"]
    run_id = path.rpartition("/")[2]
    with server.client(keys["acme"]) as acme:
        # One connection serves both callers in turn.
        assert "traceback" in acme.get(path, headers={"authorization": f"Bearer {keys[None]}"}).text
        urls = [server.url + route[1:].replace("{workspace}", "acme") for route in routes if "get" in routes[route]]
        answers = [acme.get(re.sub(r"\{\w+\}", run_id, url)) for url in urls]
        answers.append(acme.post("/workspaces/acme/runs?wait=30", json={"workflow": "refund", "input": "declined"}))
        assert sum("declined" in answer.text for answer in answers) >= 4
        assert [answer.url for answer in answers if "shop.py" in answer.text] == []
        # A tenant's own data is left alone.
        echo = acme.post("/workspaces/acme/runs?wait=30", json={"workflow": "echo", "input": {"traceback": "mine"}})
        assert echo.json()["result"] == {"traceback": "mine"}


def test_a_fork_and_a_restart_are_linked_and_safe_to_repeat(api):
    path = start(api, "acme", "fulfil", {"total": 5})
    old = reach(api, path, "COMPLETED")
    unknown = api.post(f"{path}/fork", json={"from_step": "pay#1"})
    assert (unknown.status_code, "price#1" in unknown.json()["detail"]) == (422, True)
    assert api.post(f"{path}/restart", json={"run_id": old["run_id"]}).status_code == 409
    assert api.post(f"{run_path('acme', 'nothing')}/restart").status_code == 404

    ids = []
    for verb, body in (("fork", {"from_step": "charge#1"}), ("restart", {"input": {"total": 7}})):
        first = api.post(f"{path}/{verb}", json=body)
        assert (first.status_code, first.json()["existed"]) == (202, False)
        ids.append(first.json()["run_id"])
        new = reach(api, run_path("acme", ids[-1]), "COMPLETED")
        assert (new["origin_id"], new["origin_step"]) == (old["run_id"], body.get("from_step"))
        assert new["input"] == body.get("input", old["input"])
        assert api.post(f"{path}/{verb}", json=body).json() == first.json() | {"existed": True, "status": "COMPLETED"}
    assert api.get(path).json() == old | {"rerun_ids": ids}
    price = api.get(f"{run_path('acme', ids[0])}/timeline").json()["spans"][0]
    assert (price["name"], price["result"], price["reused"]) == ("price", 5, True)


def test_a_run_names_the_signals_that_it_awaits_and_shows_their_exact_payloads(api):
    path = start(api, "acme", "approval")
    assert reach(api, path, "WAITING")["awaits_signals"] == ["approve"]
    assert api.get(f"{path}/state").json() == {"state": None}
    for id in ("in time", "late"):
        body = f'{{"name": "approve", "id": "{id}", "payload": 1234567890123456.78}}'
        assert api.post(f"{path}/signal", content=body, headers={"content-type": "application/json"}).status_code == 202
        reach(api, path, "COMPLETED")
    timeline = wait_for(lambda: "RUN_FINISHED" in (text := api.get(f"{path}/timeline").text) and text)
    assert timeline.count('"payload":1234567890123456.78,') == 2


def test_the_state_of_an_entity_is_read(api):
    path = start(api, "acme", "Cart")
    api.post(f"{path}/update", json={"name": "add", "payload": "tea"})
    assert api.get(f"{path}/state").json() == {"state": {"items": ["tea"]}}
