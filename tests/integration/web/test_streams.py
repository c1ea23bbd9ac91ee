"""Streams as server-sent events, and the addresses that read them with no key."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import islice
from urllib.parse import urlsplit

import psutil
import pytest
from pymongo import MongoClient

import headrace
from headrace.web.paths import to_segment
from tests.formats import fixture
from tests.integration.web.conftest import ALLOWED_ORIGIN, make_key, with_keys
from tests.support import wait_for
from tests.support.processes import changed
from tests.support.web import reach, run_path, serving, start

HELD = ["one", ["gate", "go"], "two"]


def events_of(response):
    """Each event as (kind, id, data), parsed as a browser would."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
    rest, fields = b"", {}
    for data in response.iter_bytes():
        *lines, rest = (rest + data).replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            name, _, value = line.decode().partition(": ")
            if name == "data":
                assert "data" not in fields
            fields[name] = value
            if not line:
                if "data" in fields:
                    yield fields.get("event", "message"), fields.get("id"), json.loads(fields["data"])
                fields = {}


@contextmanager
def reading(http, url, **options):
    with http.stream("GET", url, **options) as response:
        yield events_of(response)


def read(http, url, **options):
    with reading(http, url, **options) as events:
        return list(events)


def values(events):
    return [data["value"] if kind == "message" else data.get("code", kind) for kind, _, data in events]


def new_url(http, path, name="tokens", **body):
    response = http.post(f"{path}/streams/{to_segment(name)}/urls", json=body)
    assert response.status_code == 201, response.text
    return response.json()["url"]


def silent_reader(url):
    """A socket that has asked for a stream, and reads nothing."""
    parts = urlsplit(url)
    opened = socket.create_connection((parts.hostname, parts.port), timeout=60)
    opened.sendall(f"GET {parts.path} HTTP/1.1\r\nhost: {parts.netloc}\r\n\r\n".encode())
    return opened


@pytest.fixture(scope="module")
def nobody(server):
    with server.client() as http:
        yield http


@pytest.fixture(scope="module")
def client(server, shop_settings):
    with headrace.Client(changed(shop_settings, public_url=server.url)) as opened:
        yield opened


def test_values_arrive_whole_and_a_reader_goes_on_from_any_id(api, workspace):
    written = ["a\nb\r\n\ndata: x\u2028", "", None, 2**63, {"é": [1.5]}]
    path = start(api, workspace, "narrate", [[*written, ["bytes", "/wAK"], ["stream", "a/b c"], 1]])
    *chunks, binary, end = events = read(api, url := f"{path}/streams/tokens")
    assert values(chunks) == written
    assert binary == ("message", binary[1], {"id": binary[1], "call": "tell#1", "base64": "/wAK"})
    assert read(api, url, params={"after": events[1][1]}) == events[2:]
    assert read(api, url, params={"after": events[1][1]}, headers={"last-event-id": binary[1]}) == [end]
    assert api.get(url, headers={"last-event-id": end[1]}).status_code == 204
    assert api.get(f"{path}/streams").json() == {"streams": ["tokens", "a/b c"]}
    assert values(read(api, f"{path}/streams/a%2Fb%20c")) == [1, "end"]
    assert values(read(api, f"{path}/streams/unwritten")) == ["end"]
    for wrong in ("7", "0000009999-00000"):
        assert api.get(url, params={"after": wrong}).status_code == 422
    assert api.get(f"{run_path(workspace, 'none')}/streams").status_code == 404


def test_a_reset_names_the_chunks_that_it_voids(api, workspace, shop_fleet):
    path = start(
        api, workspace, "narrate", [[["first time", "void"], ["gate", "go"], ["fail once"], "again"], ["kept"]]
    )
    with reading(api, f"{path}/streams/tokens") as events:
        early = {data["value"]: data for _, _, data in islice(events, 2)}
        shop_fleet.ledger.open_gate(f"{workspace}-go")
        (kind, id, reset), *rest = events
    assert (kind, reset) == ("reset", {"id": id, "call": "tell#1", "since": early["void"]["id"]})
    assert (early["kept"]["call"], values(rest)) == ("tell#2", ["again", "end"])
    assert values(read(api, f"{path}/streams/tokens")) == ["kept", "again", "end"]


def test_an_address_reads_one_stream_from_before_its_run_and_goes_with_it(
    server, api, nobody, client, workspace, shop_settings
):
    run = client.run("it", workspace=workspace)
    url = run.stream_url("tokens", ttl=timedelta(minutes=5))
    with reading(nobody, url) as events:
        start(api, workspace, "narrate", [["mine", ["stream", "other"], "not mine"]], run_id="it")
        assert values(events) == ["mine", "end"]
    token = url.rpartition("/")[2]
    assert nobody.get("/caller", headers={"authorization": f"Bearer {token}"}).status_code == 401
    for wrong in (url[:-1], url[:-4] + "0000", f"{url[:-43]}%FF"):
        assert nobody.get(wrong).json()["code"] == "STREAM_URL_NOT_FOUND"
    with MongoClient(shop_settings.mongo.uri) as mongo:
        stored = mongo[shop_settings.mongo.database].stream_urls
        [document] = stored.find({"workspace": workspace})
        assert token not in str(document) + server.process.log
        run.result(60)
        run.delete()
        assert not stored.find_one({"workspace": workspace})
    assert nobody.get(url).status_code == 404
    with pytest.raises(headrace.Refused, match="has been deleted"):
        run.stream_url("tokens")


def test_every_way_to_lose_the_right_stops_open_readers_and_no_others(
    server, api, nobody, client, workspace, shop_settings, shop_fleet
):
    path, key = start(api, workspace, "narrate", [HELD], run_id="it"), make_key(shop_settings, workspace)
    run = client.run("it", workspace=workspace)
    with server.client(key) as tenant, ExitStack() as held:
        by_python, by_http, of_key, spared = (
            run.stream_url("tokens"),
            new_url(api, path),
            new_url(tenant, path),
            new_url(api, path),
        )
        urls = [
            by_python,
            by_http,
            of_key,
            new_url(api, path, "other"),
            run.stream_url("third"),
            new_url(api, path, ttl=4),
        ]
        *stopped, goes_on = (held.enter_context(reading(nobody, url)) for url in (*urls[::-1], spared))
        keyed = held.enter_context(reading(tenant, f"{path}/streams/quiet"))

        assert not client.run("another", workspace=workspace).revoke_stream_url(by_python)
        assert [run.revoke_stream_url(by_python) for _ in range(2)] == [True, False]
        for name, body, count in (("other", {"url": spared}, 0), ("tokens", {"url": by_http}, 1), ("other", {}, 1)):
            assert api.post(f"{path}/streams/{name}/urls/revoke", json=body).json() == {"revoked": count}
        assert run.revoke_stream_urls("third") == 1
        with_keys(shop_settings, lambda keys: keys.revoke(key.split("_")[1]))

        assert [values(events)[-1] for events in stopped] == ["STREAM_URL_NOT_FOUND"] * len(urls)
        assert [(kind, data["status"]) for kind, _, data in keyed] == [("stopped", 401)]
        assert {nobody.get(url).status_code for url in urls} == {404}
        shop_fleet.ledger.open_gate(f"{workspace}-go")
        assert values(goes_on) == ["one", "two", "end"]


def test_mistakes_in_making_or_revoking_an_address_name_their_cause(api, client, workspace, shop_settings):
    run, urls = client.run("it", workspace=workspace), f"{run_path(workspace, 'it')}/streams/tokens/urls"
    for ttl in (0, -1, "1h", None, True, 1e12):
        with pytest.raises(headrace.BadInput, match="ttl"):
            run.stream_url("tokens", ttl=ttl)
        assert "ttl" in api.post(urls, json={"ttl": ttl}).json()["detail"]
    with pytest.raises(headrace.BadInput, match="name"):
        run.stream_url("")
    for url in ("tokens", None):
        with pytest.raises(headrace.BadInput, match="not a stream's address"):
            run.revoke_stream_url(url)
        assert api.post(f"{urls}/revoke", json={"url": url}).status_code == 422
    with headrace.Client(shop_settings) as unset, pytest.raises(headrace.ConfigError, match="public_url"):
        unset.run("it").stream_url("tokens")
    behind_a_proxy = api.post(urls, headers={"host": "api.example"})
    assert (behind_a_proxy.status_code, "public_url" in behind_a_proxy.text) == (409, True)


def test_only_allowed_origins_may_read_and_only_by_address(server, api, nobody, workspace):
    reach(api, path := start(api, workspace, "narrate", [["one"]]), "COMPLETED")
    url, allowed, header = new_url(api, path), {"origin": ALLOWED_ORIGIN}, "access-control-allow-origin"
    for response, status in ((nobody.get(url, headers=allowed), 200), (nobody.get(url[:-1], headers=allowed), 404)):
        assert (response.status_code, response.headers[header], response.headers["vary"]) == (
            status,
            ALLOWED_ORIGIN,
            "origin",
        )
    assert "last-event-id" in nobody.options(url, headers=allowed).headers["access-control-allow-headers"]
    assert nobody.get(url, headers={"origin": server.url.rstrip("/")}).status_code == 200
    for origin in (f"{ALLOWED_ORIGIN}.test", "http://app.example", "null"):
        refused = nobody.get(url, headers={"origin": origin})
        assert (refused.status_code, "allowed_origins" in refused.text, header in refused.headers) == (403, True, False)
    assert header not in api.get(f"{path}/streams/tokens", headers=allowed).headers


@pytest.mark.slow
def test_readers_are_bounded_for_each_workspace_and_hold_up_neither_requests_nor_a_drain(
    shop_settings, api, keys, workspace, tmp_path
):
    path = start(api, workspace, "narrate", [[["many", 200, 100_000]]])
    with (
        serving(shop_settings, tmp_path, open_files=296) as small,
        small.client(keys[None]) as http,
        ExitStack() as held,
    ):
        # It has 148 connections: 111 for readers, of which a workspace gets the larger half.
        url, other = new_url(http, path), new_url(http, run_path(f"{workspace}-other", "unborn"))
        reach(api, path, "COMPLETED")
        assert len(read(http, url)) == 201
        process = psutil.Process(small.process.pid)
        before = process.memory_info().rss

        def admitted(url, count):
            opened = [held.enter_context(silent_reader(url)) for _ in range(count)]
            return [each for each in opened if each.recv(12) == b"HTTP/1.1 200"]

        stalled, waiting = admitted(url, 60), admitted(other, 30)
        assert (len(stalled), len(waiting)) == (56, 28)
        assert http.get(path).json()["status"] == "COMPLETED"
        assert http.get(url).json()["code"] == "BUSY"
        assert [(kind, id) for kind, id, _ in read(http, url, headers={"accept": "text/event-stream"})] == [
            ("interrupted", None)
        ]
        assert process.memory_info().rss - before < 56 * 2_000_000, "each was sent a stream of 20 MB"

        for each in (*waiting, *stalled[:6]):
            each.close()
        wait_for(lambda: admitted(url, 1))
        assert small.process.terminate(timeout=8) == 0
    assert [each for each in small.process.events() if each["level"] != "info"] == []


def test_an_address_of_the_fixture_opens_and_the_first_key_stops_keyless_readers(settings, tmp_path):
    fixture.restore(settings, fixture.read(fixture.DIRECTORY / "format-1-stream-urls.jsonl"))
    with serving(settings, tmp_path) as server, server.client() as http:
        with reading(http, f"{run_path('acme', 'unborn')}/streams/tokens") as events:
            make_key(settings)
            assert values(events) == ["UNAUTHORIZED"]
        assert values(read(http, f"/streams/{fixture.STREAM_TOKEN}")) == ["end"]


@pytest.mark.slow
def test_a_quiet_stream_is_pinged_and_outlasts_a_stalled_reader(api, nobody, workspace):
    reach(api, path := start(api, workspace, "narrate", [[["many", 200, 100_000]]]), "COMPLETED")
    with silent_reader(new_url(api, path)) as stalled, nobody.stream("GET", new_url(api, f"{path}-unborn")) as quiet:
        assert len(list(islice((line for line in quiet.iter_lines() if line == ": ping"), 3))) == 3
        with suppress(ConnectionResetError):
            assert sum(map(len, iter(lambda: stalled.recv(2**20), b""))) < 10_000_000
