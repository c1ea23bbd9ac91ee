import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.integration.web.conftest import make_key
from tests.support import wait_for
from tests.support.web import reach, run_path, start

JSON = {"content-type": "application/json"}
IDS = ["a/b", "a%2Fb", "two words", "100%", "🌊", ".", "..", ".,", "x/signal", "x", "q?a=1#f", "\x00\n", "+", "é" * 128]


def test_a_start_can_wait_for_its_result(api):
    response = api.post("/workspaces/acme/runs?wait=60", json={"workflow": "fulfil", "input": {"total": 3}})
    assert (response.status_code, response.json()["status"], response.json()["result"]) == (200, "COMPLETED", "shipped")
    timeline = api.get(run_path("acme", response.json()["run_id"]) + "/timeline").json()
    assert {span["name"] for span in timeline["spans"] if span["kind"] != "queued"} == {"price", "reserve", "charge"}
    assert [child["workflow"] for child in timeline["children"]] == ["reserve"]


def test_a_wait_that_runs_out_says_where_the_run_is(api, server):
    response = api.post("/workspaces/acme/runs?wait=0.01", json={"workflow": "approval", "run_id": "a/slow"})
    assert response.status_code == 202
    location = server.url + response.headers["location"][1:]
    assert "approve" in reach(api, location, "WAITING")["waiting_for"]
    assert api.post(f"{location}/signal", json={"name": "approve", "payload": [1]}).status_code == 202
    assert api.get(f"{location}?wait=60").json()["result"] == [1]


def test_every_valid_id_is_addressable(api):
    paths = {run_id: start(api, "odd/..", "approval", run_id=run_id) for run_id in IDS}
    for run_id, path in paths.items():
        assert api.post(f"{path}/signal", json={"name": "approve", "payload": run_id}).status_code == 202
    for run_id, path in paths.items():
        run = api.get(f"{path}?wait=60").json()
        assert (run["workspace"], run["run_id"], run["result"]) == ("odd/..", run_id, run_id)
    assert api.get(f"/workspaces/{quote('odd/..', safe='')}/runs/%2E%2E").json()["run_id"] == ".."


def test_payloads_pass_through_unchanged(api):
    value = '{"big": 9223372036854775808, "\\u0000": "\\u0000🌊", "$ref": 1.10}'.encode()
    body = b'\xef\xbb\xbf{"workflow": "echo", "input": %s}' % value
    response = api.post("/workspaces/acme/runs?wait=60", content=body, headers=JSON)
    assert value in response.content
    assert response.json()["result"] == json.loads(value)


def test_an_idempotency_key_starts_one_run(api):
    def post(key):
        headers = {"idempotency-key": key}
        return api.post("/workspaces/once/runs", json={"workflow": "newsletter"}, headers=headers).json()["run_id"]

    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(post, ["k1", "k2"] * 8))
    assert len(ids) == 2
    for run_id in ids:
        reach(api, run_path("once", run_id), "COMPLETED")
    assert {run["run_id"] for run in api.get("/workspaces/once/runs").json()["items"]} == ids


def test_a_manual_run_takes_the_button_lane(api):
    def end():
        lanes = {lane["lane"]: lane for lane in api.get("/lag").json()["lanes"]}
        return sum(partition["end"] for partition in lanes["WorkFlow-Button"]["partitions"])

    before = end()
    reach(api, start(api, "acme", "echo", lane="button"), "COMPLETED")
    assert end() == before + 1


def test_lists_are_filtered_and_paged(api):
    for index in range(5):
        reach(api, start(api, "paged", "echo", run_id=f"r{index}"), "COMPLETED")
    reach(api, start(api, "paged", "approval"), "WAITING")
    seen, cursor = [], ""
    while cursor is not None:
        page = api.get("/workspaces/paged/runs", params={"status": "COMPLETED", "limit": 2, "cursor": cursor}).json()
        seen, cursor = seen + [run["run_id"] for run in page["items"]], page["cursor"]
    assert seen == ["r4", "r3", "r2", "r1", "r0"]


def test_runs_are_found_and_changed_by_tag(api, server, shop_settings):
    amy = {"customer": "amy:1 & co"}
    query = {"tag": "customer:amy:1 & co"}
    failed = start(api, "t/u", "refund", "no", tags=amy, run_id="sought")
    waiting, elsewhere = (start(api, workspace, "approval", tags=amy) for workspace in ("t/u", "tagged"))
    for path, status in ((failed, "FAILED"), (waiting, "WAITING"), (elsewhere, "WAITING")):
        reach(api, path, status)
    assert [run["tags"] for run in api.get("/runs", params=query).json()["items"]] == [amy] * 3
    for narrower in ({"status": "failed"}, {"error_code": "step_failed"}, {"run_id": "sought"}):
        assert [run["workspace"] for run in api.get("/runs", params=query | narrower).json()["items"]] == ["t/u"]

    with server.client(make_key(shop_settings, "t/u")) as tenant:
        own = "/workspaces/t%2Fu"
        assert tenant.get("/run-count").status_code == tenant.post("/bulk/cancel").status_code == 403
        for refused in (
            tenant.post(f"{own}/bulk/cancel"),
            tenant.post(f"{own}/bulk/cancel", json={"tag": amy}),
            tenant.post(f"{own}/bulk/cancel", params=query, json={"all": True}),
            tenant.post(f"{own}/bulk/cancel", json={"tags": amy, "bound": "mine"}),
        ):
            assert refused.status_code == 422
        counts = {to: tenant.get(f"{own}/run-count", params=query | {"to": to}).json() for to in ("cancel", "restart")}
        reach(api, late := start(api, "t/u", "approval", tags=amy), "WAITING")
        for to, counted in counts.items():
            done = tenant.post(f"{own}/bulk/{to}", json={"tags": amy, "bound": counted["bound"]}).json()["done"]
            assert done == counted["count"] == 1
    reach(api, waiting, "CANCELLED")
    assert api.get(late).json()["status"] == api.get(elsewhere).json()["status"] == "WAITING"
    assert api.post("/bulk/retry", json={"tags": amy, "run_id": "sought"}).json()["done"] == 1
    reach(api, failed, "COMPLETED")


def test_what_is_ignored_or_may_miss_is_warned_of(api):
    def warnings(response):
        assert response.is_success, response.text
        assert ("headrace-warning" in response.headers) == ("warnings" in response.json())
        return " ".join(response.json().get("warnings", ()))

    for path in ("/runs", "/run-count", "/lag", "/limits", "/caller", "/dead-letters", "/workspaces/acme/locks"):
        assert "`customer` was ignored" in warnings(api.get(path, params={"customer": "amy"}))
        assert not warnings(api.get(path))
    assert "`é\r\n` was ignored" in warnings(api.post("/workspaces/acme/runs?%C3%A9%0D%0A", json={"workflow": "echo"}))
    assert not warnings(api.get("/runs?status=failed&tag=a:b&limit=1&workflow=x"))
    assert "'invoice '" in warnings(api.get("/runs", params={"workflow": "invoice "}))
    paused = api.post("/workflows/unused/pause", json={"workspace": "acme "})
    assert ("'acme '" in warnings(paused), paused.json()["workspace"]) == (True, "acme ")
    assert api.post("/workflows/unused/resume").json()["ended_in"] == ["acme "]
    mistyped = api.get("/lag/history?lane=Workflow")
    assert ("the lanes are: WorkFlow" in warnings(mistyped), mistyped.json()["series"]) == (True, [])
    assert api.get("/lag").json()["workers"] == 1


def test_updates_and_queries_answer(api):
    path = start(api, "acme", "Cart")
    add = {"name": "add", "payload": "tea", "id": "u1"}
    assert [api.post(f"{path}/update", json=add).json()["result"] for _ in range(2)] == [1, 1]
    refused = api.post(f"{path}/update", json={**add, "id": "u2"})
    assert (refused.status_code, refused.json()["detail"]) == (409, "already in the cart")
    assert api.post(f"{path}/query", json={"name": "contents"}).json()["result"] == ["tea"]
    assert api.post(run_path("acme", "nobody") + "/query?wait=0", json={"name": "contents"}).status_code == 404


def test_cancel_and_retry(api):
    waiting, failing = start(api, "acme", "approval"), start(api, "acme", "refund", "no funds")
    assert api.post(f"{waiting}/cancel").status_code == 202
    reach(api, waiting, "CANCELLED")
    assert api.post(f"{waiting}/retry").status_code == 409
    assert "no funds" in reach(api, failing, "FAILED")["error"]["message"]
    assert api.post(f"{failing}/retry").status_code == 200
    assert reach(api, failing, "COMPLETED")["result"] == "mended"


def test_row_events_fire_triggers(api):
    one = {"row_id": "1", "event": "created", "row": {"n": 2**63}}
    for body in (one, {"rows": [{**one, "row_id": "2"}, {**one, "row_id": "3"}]}):
        assert api.post("/workspaces/sheets/rows", json={"worksheet": "orders", **body}).status_code == 202
    runs = wait_for(lambda: len(found := api.get("/workspaces/sheets/runs").json()["items"]) == 3 and found)
    assert reach(api, run_path("sheets", runs[0]["run_id"]), "COMPLETED")["result"] == {"n": 2**63}


def test_limits_and_outside_locks(api):
    assert api.patch("/limits/tight", json={"soft": "3/h"}).json()["soft"] == "3/h"
    assert api.get("/workspaces/tight/limits").json()["soft_left"] == 3
    assert api.delete("/limits/tight").json()["custom"] is False
    lock = "/workspaces/tight/locks/a%2Fb"
    token = api.put(lock, json={"value": "importing"}).json()["token"]
    assert api.put(lock).status_code == 409
    assert [each["key"] for each in api.get("/workspaces/tight/locks").json()["items"]] == ["a/b"]
    assert api.delete(lock, params={"token": token}).json() == {"freed": True}
    assert api.get(lock).status_code == 404


def nested(depth):
    return b'{"workflow": "echo", "input": %s}' % (b"[" * depth + b"]" * depth)


BAD_BODIES = {
    "missing": ("runs", b"{}", 422, "workflow"),
    "mistyped": ("runs", b'{"workflow": 1}', 422, "workflow"),
    "misspelt": ("runs", b'{"workflow": "a", "runId": "b"}', 422, "runId"),
    "long id": ("runs", json.dumps({"workflow": "a", "run_id": "é" * 129}).encode(), 422, "run_id"),
    "lane": ("runs", b'{"workflow": "a", "lane": "fast"}', 422, "lane"),
    "naive time": ("runs", b'{"workflow": "a", "at": "2030-01-01T00:00:00"}', 422, "at"),
    "cut off": ("runs", b'{"workflow": "a"', 400, "truncated"),
    "nan": ("runs", b'{"workflow": "a", "input": NaN}', 400, "byte 27"),
    "latin-1": ("runs", b'{"workflow": "a", "input": "\xe9"}', 400, "UTF-8"),
    "deep": ("runs", nested(101), 422, "`input`"),
    "very deep": ("runs", nested(100_000), 422, "nesting"),
    "large query": ("runs/a/query", b'{"name": "a", "payload": "%s"}' % (b"x" * 950_000), 422, "`payload`"),
    "huge query": ("runs/a/query", b'{"name": "a", "payload": "%s"}' % (b"x" * 1_100_000), 413, "900 KB"),
    "row": ("rows", b'{"worksheet": "w", "rows": [{"row_id": "1", "event": "created", "row": 1}]}', 422, "rows[0]"),
    "no row": ("rows", b'{"worksheet": "w"}', 422, "row_id"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_refused_by_name(api, case):
    target, body, status, named = BAD_BODIES[case]
    response = api.post(f"/workspaces/acme/{target}", content=body, headers=JSON)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert named in response.json()["detail"]


@pytest.mark.parametrize("target", ["runs", "runs/a/restart", "runs/a/signal", "runs/a/update"])
def test_a_value_of_over_32_mb_is_refused(api, target):
    fields = {"runs": b'"workflow": "a", "input"', "runs/a/restart": b'"input"'}.get(target, b'"name": "a", "payload"')
    body = b'{%s: "%s"}' % (fields, b"x" * 32_200_000)
    response = api.post(f"/workspaces/acme/{target}", content=body, headers=JSON)
    assert (response.status_code, response.json()["code"]) == (413, "LIMIT_EXCEEDED")
    assert "32 MB" in response.json()["detail"]


def test_an_input_just_over_32_mb_is_refused_by_name(api):
    response = api.post("/workspaces/acme/runs", json={"workflow": "a", "input": "x" * 32_000_000})
    assert (response.status_code, response.json()["code"]) == (422, "LIMIT_EXCEEDED")
    assert "`input`" in response.json()["detail"]


@pytest.mark.parametrize(("target", "count"), [("rows", 11), ("runs", 322)])
def test_a_body_of_unknown_length_is_limited_too(api, target, count):
    chunks = (b" " * 100_000 for _ in range(count))
    assert api.post(f"/workspaces/acme/{target}", content=chunks, headers=JSON).status_code == 413


@pytest.mark.parametrize(
    ("target", "named"),
    [("runs/%FF", "run_id"), ("runs/" + "x" * 257, "run_id"), ("runs?limit=0", "limit"), ("runs?cursor=z", "cursor")],
)
def test_a_bad_parameter_is_refused_by_name(api, target, named):
    response = api.get(f"/workspaces/acme/{target}")
    assert response.status_code == 422
    assert named in response.json()["detail"]
