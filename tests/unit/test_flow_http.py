"""The `http` step on the kit: what is sent, what an answer means, redirects, and the checks before publishing."""

import asyncio
import gzip
import json
import subprocess
import sys
import tracemalloc
import zlib
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime

import httpx
import pytest
from bson import Decimal128, ObjectId

from headrace.testing import Kit
from tests.apps import offering
from tests.unit.test_flows import failure_of, start, value_of

URL = "https://api.test/things"


@pytest.fixture
def kit():
    with Kit(offering.app) as kit:
        yield kit


def answering(kit, *responses):
    """The requests, as they come. The last response is repeated."""
    requests = []

    def handler(request):
        request.time = kit.now
        requests.append(request)
        return responses[min(len(requests), len(responses)) - 1] if responses else httpx.Response(200)

    kit.http(handler)
    return requests


def error_of(kit, options, input=None, **more):
    return failure_of(start(kit, [{"http": options, **more}], input=input))


def raw(body, status=200, **headers):
    """A response that httpx has not decoded."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.Response(status, headers=named, stream=httpx.ByteStream(body))


def moved(status, location):
    return httpx.Response(status, headers={"location": location})


def test_a_request_has_its_parts_and_the_value_has_the_answer(kit):
    answer = httpx.Response(201, json={"number": 7}, headers=[("X-Tag", "a"), ("x-tag", "b")])
    sent = answering(kit, answer)
    options = {
        "url": "https://api.test/deals/${{ input.id }}?own=1#part",
        "query": {"q": "${{ input.id }}", "tag": [1, True], "none": None},
        "headers": {"X-Name": "${{ input.name }}", "X-Count": 3, "X-None": None, "accept": "text/csv"},
        "json": {"http": {"url": "/${{ input.id }}"}, "id": "${{ input.id }}"},
    }
    text = "../a b?c=${{ run.id }}&d#"
    value = value_of(kit, {"http": options}, {"id": text, "name": "Zoë"})
    assert (value["status"], value["json"], value["text"]) == (201, {"number": 7}, answer.text)
    assert value["headers"]["x-tag"] == "a, b"
    [request] = sent
    encoded = "..%2Fa%20b%3Fc%3D%24%7B%7B%20run.id%20%7D%7D%26d%23"
    assert request.url.raw_path.decode() == f"/deals/{encoded}?own=1&q={encoded}&tag=1&tag=true"
    assert (request.method, request.headers["content-type"]) == ("POST", "application/json")
    assert json.loads(request.content) == {"http": {"url": f"/{text}"}, "id": text}
    assert [request.headers.get(name) for name in ("x-name", "x-count", "x-none", "accept")] == [
        *("Zoë", "3", None, "text/csv")
    ]


def test_each_kind_of_body(kit):
    sent = answering(kit)
    row = {
        "money": Decimal128("1234567890123456.78"),
        "price": Decimal("0.10"),
        "due": datetime(2030, 1, 31, tzinfo=UTC),
        "id": ObjectId("65a000000000000000000001"),
    }
    bodies = [{"json": "${{ input }}"}, {"json": None}, {"form": {"a b": "c&d", "n": [1, 2]}}, {"text": "é\n"}, {}]
    start(kit, [{"http": {"url": URL, "method": "put", **body}} for body in bodies], input=row).result()
    assert [(each.headers.get("content-type"), each.content.decode()) for each in sent] == [
        (
            "application/json",
            '{"money":1234567890123456.78,"price":0.10,"due":"2030-01-31T00:00:00Z","id":"65a000000000000000000001"}',
        ),
        ("application/json", "null"),
        ("application/x-www-form-urlencoded", "a+b=c%26d&n=1&n=2"),
        ("text/plain; charset=utf-8", "é\n"),
        (None, ""),
    ]
    assert {each.method for each in sent} == {"PUT"}


def test_a_value_that_is_the_whole_url_is_not_encoded(kit):
    sent = answering(kit)
    value_of(kit, {"http": {"url": "${{ input }}\n"}}, "https://ann:p%40ss@api.test/a/b?c=d")
    assert (str(sent[0].url), sent[0].headers["authorization"]) == ("https://api.test/a/b?c=d", "Basic YW5uOnBAc3M=")


@pytest.mark.parametrize(
    ("options", "input", "expected"),
    [
        ({"headers": {"X-A": "${{ input }}"}}, "a\r\nX-Admin: yes", "X-A has a line break"),
        ({"headers": {"X-A": "is ${{ input }}"}}, "a\nb", "X-A has a line break"),
        ({"headers": "${{ input }}"}, {"X-A: b\r\nX-Admin": "yes"}, "a header's name has"),
        ({"headers": "${{ input }}"}, {"HOST": "other.test"}, "HOST cannot be set"),
        ({"query": "${{ input }}"}, "a=b", "`query` gave text, not a map"),
        ({"url": "${{ input }}"}, None, "`url` gave null"),
        ({"url": "${{ input }}"}, "file:///notes", "must begin with https://"),
        ({"url": "${{ input }}"}, "https://api.test/\r\nX: y", "not a valid URL"),
        ({"url": "${{ input }}"}, "https://api.test:99999/", "port that is not valid"),
        ({"url": "https://${{ input }}.api.test/"}, "other.test/", "host or a port that is not valid"),
        ({"url": "https://api.test/a/${{ input }}"}, "..", "only dots"),
        ({"url": "https://api.test/a/${{ input }}"}, None, "null or empty"),
    ],
)
def test_a_value_cannot_change_the_shape_of_a_request(kit, options, input, expected):
    sent = answering(kit)
    assert expected in error_of(kit, {"url": URL, **options}, input)
    assert sent == []


def test_the_idempotency_key_is_the_steps_own_on_every_attempt(kit):
    sent = answering(kit, httpx.Response(500), httpx.Response(408), httpx.Response(200))
    own = {"url": URL, "headers": {"idempotency-key": "mine"}}
    start(kit, [{"http": {"url": URL}}, {"http": {"url": URL}}, {"http": own}]).result()
    keys = [each.headers["idempotency-key"] for each in sent]
    assert keys[0] == keys[1] == keys[2] != keys[3]
    assert keys[4:] == ["mine"]


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (404, 1), (408, 4), (429, 4), (500, 4), (503, 4)])
def test_which_statuses_are_tried_again_and_that_accept_takes_any(kit, status, attempts):
    sent = answering(kit, httpx.Response(status, text="it went\nwrong"))
    error = error_of(kit, {"url": f"{URL}?private=1"}, retry={"max_attempts": 4})
    assert f"GET api.test: it answered {status} {httpx.codes.get_reason_phrase(status)}: it went wrong" in error
    assert len(sent) == attempts
    assert value_of(kit, {"http": {"url": URL, "accept": [status]}})["status"] == status


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), (timedelta(minutes=5), 300), ("9" * 40, 3600), ("0", 7), ("-1", 7), ("nan", 7), ("soon", 7)],
)
def test_retry_after_is_followed_up_to_an_hour(kit, header, seconds):
    text = format_datetime(kit.now + header, usegmt=True) if isinstance(header, timedelta) else header
    sent = answering(kit, httpx.Response(429, headers={"Retry-After": text}), httpx.Response(200))
    value_of(kit, {"http": {"url": URL}, "retry": {"delay": "7s"}})
    assert (sent[1].time - sent[0].time).total_seconds() == pytest.approx(seconds, abs=2)


@pytest.mark.parametrize(("timeout", "seconds"), [({}, 30), ({"timeout": "2min"}, 120), ({"timeout": "1d"}, 300)])
def test_the_deadline_covers_all_redirects(kit, timeout, seconds):
    async def handler(request):
        await asyncio.sleep(seconds * 0.4)
        return moved(302, "/slow")

    kit.http(handler)
    began = kit.now
    assert f"within {seconds} s" in error_of(kit, {"url": URL}, retry={"max_attempts": 1}, **timeout)
    assert (kit.now - began).total_seconds() == pytest.approx(seconds, abs=3)


@pytest.mark.parametrize(
    ("response", "text", "parsed"),
    [
        (raw(gzip.compress(b"[1]"), content_encoding="GZIP"), "[1]", [1]),
        (raw(zlib.compress(b"[1]"), content_encoding="deflate"), "[1]", [1]),
        (raw(b"", 204, content_encoding="gzip"), "", None),
        (raw(b"\xef\xbb\xbf[1]"), "[1]", [1]),
        (raw(b"caf\xe9", content_type="text/plain; charset=ISO-8859-1"), "café", None),
        (raw(b"a-\xff", content_type="text/plain; charset=punycode"), "a-\ufffd", None),
        (raw(b"[" * 5000 + b"]" * 5000), "[" * 5000 + "]" * 5000, None),
        (raw(b'["\\ud800", 1e999]'), '["\\ud800", 1e999]', None),
        (raw(b'"' + b"x" * 999_998 + b'"'), '"' + "x" * 999_998 + '"', "x" * 999_998),
    ],
    ids=range(9),
)
def test_answers_as_servers_give_them(kit, response, text, parsed):
    answering(kit, response)
    steps = [{"id": "it", "http": {"url": URL}}]
    shown = "${{ [steps.it.text, steps.it.json] }}" if len(text) < 10**5 else "${{ size(steps.it.json) }}"
    assert start(kit, steps, shown).result() == ([text, parsed] if len(text) < 10**5 else len(parsed))


def test_an_answer_past_the_limit_is_refused_without_being_decompressed(kit):
    bomb = gzip.compress(bytes(50_000_000), 1)
    assert len(bomb) < 1_000_000
    for response, expected in [
        (raw(b"x" * 1_000_001), "may have 1 MB"),
        (raw(gzip.compress(b"x" * 100)[:-9], content_encoding="gzip"), "ends too early"),
        (raw(b"plain", content_encoding="gzip"), "is not compressed as"),
        (raw(gzip.compress(bomb), content_encoding="gzip, gzip"), "other than gzip"),
    ]:
        sent = answering(kit, response)
        assert expected in error_of(kit, {"url": URL})
        assert len(sent) == 1
    answering(kit, raw(bomb, content_encoding="gzip"))
    tracemalloc.start()
    try:
        assert "may have 1 MB" in error_of(kit, {"url": URL})
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("first", "location", "kept"),
    [
        (URL, "/other", True),
        (URL, "https://API.test:443/other", True),
        ("http://api.test/", "https://api.test/", True),
        (URL, "https://other.test/", False),
        (URL, "//sub.api.test/", False),
        (URL, "https://api.test:8443/", False),
        (URL, "http://api.test/", False),
    ],
)
def test_a_redirect_to_another_host_drops_the_headers_for_good(kit, first, location, kept):
    sent = answering(kit, moved(307, location), moved(307, "/again"), moved(307, URL), httpx.Response(200))
    value_of(kit, {"http": {"url": first, "headers": {"X-Key": "k", "Cookie": "c=1"}, "json": 1}})
    assert [{"x-key", "cookie"} & {*each.headers} for each in sent[1:]] == [{"x-key", "cookie"} if kept else set()] * 3
    assert {(each.method, each.content, each.headers["content-type"]) for each in sent} == {
        ("POST", b"1", "application/json")
    }
    assert [each.headers["host"] for each in sent] == [each.url.netloc.decode() for each in sent]


def test_other_redirects(kit):
    sent = answering(kit, moved(303, "/made"), httpx.Response(200))
    value_of(kit, {"http": {"url": URL, "json": 1}})
    assert (sent[1].method, sent[1].content, sent[1].headers.get("content-type")) == ("GET", b"", None)
    sent = answering(kit, moved(302, "/round"))
    assert value_of(kit, {"http": {"url": URL, "accept": [302]}})["headers"]["location"] == "/round"
    assert "redirected more than 5 times" in error_of(kit, {"url": URL})
    assert len(sent) == 1 + 6
    answering(kit, moved(302, "ftp://api.test/"))
    assert "the target of its redirect must begin with https://" in error_of(kit, {"url": URL})


def test_the_kit_makes_no_real_request_and_shows_its_handlers_mistakes(kit):
    assert "answer this one with kit.http(handler)" in error_of(kit, {"url": URL})
    kit.http(lambda request: {"not": "a response"})
    with pytest.raises(TypeError, match=r"must return an httpx\.Response"):
        error_of(kit, {"url": URL})

    def down(request):
        raise httpx.ConnectError("down")

    kit.http(down)
    kit.deploy(offering.app)
    assert "GET api.test: no connection could be made" in error_of(kit, {"url": URL})


@pytest.mark.parametrize(
    ("options", "place", "expected"),
    [
        ({"json": 1, "text": "a"}, "text", "one body"),
        ({"method": "get", "form": {}}, "form", "a GET request has no body"),
        ({"url": "api.test/things"}, "url", "must begin with https://"),
        ({"url": "ftp://api.test"}, "url", "must begin with https://"),
        ({"url": ""}, "url", "must begin with https://"),
        ({"url": "https://api.test:eighty/"}, "url", "host or port is not valid"),
        ({"url": "${{ input.base }}/things"}, "url", "percent-encoded unless it is the whole URL"),
        ({"headers": {"X Key": "a"}}, "headers.X Key", "a header's name"),
        ({"headers": {"Content-Length": 3}}, "headers.Content-Length", "cannot be set"),
        ({"headers": {"X-Key": "a\nb"}}, "headers.X-Key", "line break"),
        ({"headers": "X-Key: a"}, "headers", "must be a map"),
        ({"query": "a=${{ input }}"}, "query", "must be a map"),
    ],
)
def test_mistakes_are_found_before_publishing(kit, options, place, expected):
    [mistake] = kit.client.flows.check({"name": "flow", "steps": [{"http": {"url": URL, **options}}]})
    assert mistake.place == f"steps[0].http.{place}"
    assert expected in mistake.message


def test_a_worker_imports_httpx_only_when_a_flow_needs_it():
    code = "import sys, headrace.testing.kit; sys.exit(bool({'httpx', 'httpcore'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
