import re

import pytest
from pymongo import MongoClient

from tests.integration.web.conftest import make_key
from tests.support import wait_for
from tests.support.proxy import KafkaProxy, MongoProxy
from tests.support.web import reach, serving, start

START = {"workflow": "echo"}


def test_a_workspace_key_reaches_no_route_outside_its_workspace(server, api, keys):
    paths = api.get(f"{server.url}openapi.json").json()["paths"]
    open_to_any = ("/api/v1/caller", *(f"/api/v1/{each}/{{token}}" for each in ("streams", "hooks", "webhooks")))
    routes = [(method, path) for path, methods in paths.items() for method in methods if path not in open_to_any]
    assert len(routes) > 25
    with server.client(keys["acme"]) as acme, server.client() as nobody:
        for method, path in routes:
            url = server.url + re.sub(r"\{\w+\}", "other", path[1:])
            assert (acme.request(method, url).status_code, nobody.request(method, url).status_code) == (403, 401), path
        assert acme.patch("/limits/acme", json={"soft": "unlimited"}).status_code == 403


def test_workspaces_with_similar_names_stay_apart(server, api, keys):
    reach(api, start(api, "a", "echo", run_id="b/c"), "COMPLETED")
    with server.client(keys["a/b"]) as client:
        assert client.get("/workspaces/a%2Fb/runs/c").status_code == 404
        assert client.get("/workspaces/a%2Fb/runs").json()["items"] == []
        for other in ("a/b/runs/c", "a/runs/b%2Fc", "a%252Fb/runs/c"):
            assert client.get(f"/workspaces/{other}").status_code == 403
        assert client.post("/workspaces/a%2Fb/runs", json={**START, "workspace": "a"}).status_code == 422


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://shop.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"content-type": "Application/JSON; charset=utf-8"}, 202),
    ],
)
def test_an_action_must_be_json_from_this_site(api, headers, status):
    assert api.post("/workspaces/acme/runs", json=START, headers=headers).status_code == status


def test_keys_close_an_open_server_and_can_be_revoked(settings, cli, tmp_path):
    refused = cli("serve", "--host", "0.0.0.0", "--port", "0", check=False)
    assert refused.returncode == 1
    assert "headrace keys create" in refused.stderr
    with serving(settings, tmp_path) as server, server.client() as anyone:
        assert anyone.get("/caller").json() == {"key_id": None, "workspace": None}
        for url, status in (("/runs", 403), (server.url, 403), (f"{server.url}healthz", 200)):
            assert anyone.get(url, headers={"host": "localhost.shop.example"}).status_code == status

        made = cli("keys", "create", "--workspace", "acme", "--json").json()
        with MongoClient(settings.mongo.uri) as mongo:
            assert made["key"].split("_")[2] not in str(mongo[settings.mongo.database].keys.find().to_list())
        wait_for(lambda: anyone.get("/caller").status_code == 401, 10)
        with server.client(made["key"]) as acme:
            assert acme.get("/caller", headers={"host": "api.shop.example"}).json()["workspace"] == "acme"
            cli("keys", "revoke", made["id"])
            wait_for(lambda: acme.get("/caller").status_code == 401, 10)
        assert anyone.get("/caller").status_code == 401
        assert [key["revoked"] is not None for key in cli("keys", "list", "--json").json()] == [True]
        assert server.process.terminate() == 0
        assert made["key"] not in server.process.log


def test_an_outage_gives_503_and_passes(shop_settings, server, tmp_path):
    key = make_key(shop_settings)
    with (
        KafkaProxy(shop_settings) as kafka,
        MongoProxy(kafka.settings) as mongo,
        serving(mongo.settings, tmp_path) as behind,
        behind.client(key) as api,
    ):
        path = start(api, "acme", "approval")
        reach(api, path, "WAITING")
        for proxy, name, request in (
            (kafka, "Kafka", lambda: api.post("/workspaces/acme/runs", json=START)),
            (mongo, "MongoDB", lambda: api.get(f"{path}?wait=60")),
        ):
            proxy.cut()
            response = request()
            assert (response.status_code, response.headers["retry-after"]) == (503, "2")
            assert name in response.json()["detail"]
            assert response.elapsed.total_seconds() < 30, "it waited for the outage to end"
            assert api.get(f"{behind.url}healthz").status_code == 200
            proxy.restore()
        reach(api, start(api, "acme", "echo"), "COMPLETED")
