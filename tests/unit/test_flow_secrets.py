"""Secrets on the kit: where they may go, and that they show nowhere."""

import base64
import json
import logging
import random
import re
from urllib.parse import parse_qs, quote, quote_plus

import httpx
import pytest
from typer.testing import CliRunner

import headrace
from headrace.cli import secrets as command
from headrace.fleet.flows.http.scrubbing import Scrubber
from headrace.model.secrets import check_hosts, may_go_to
from headrace.testing import Kit
from tests.apps import offering
from tests.support.personal import documents_in, holding, new_key, records_in
from tests.support.processes import ROOT
from tests.unit.test_flow_http import URL, answering, error_of, moved
from tests.unit.test_flows import publish, start, value_of

CORE = "Zq81xKw7"
VALUE = f'{CORE}/+ "é&?>~'
SECRET = "${{ secrets.key }}"


@pytest.fixture
def kit():
    with Kit(offering.app, encryption={"keys": [new_key()]}) as kit:
        kit.client.secrets.set("key", VALUE, hosts=["api.test"])
        yield kit


def test_a_secret_is_put_into_each_part_of_a_request(kit):
    sent = answering(kit)
    first = {
        "url": f"https://ann:{SECRET}@api.test/{SECRET}",
        "query": {"key": SECRET},
        "headers": {"X-Key": f"Bearer {SECRET}"},
        "json": {"keys": [SECRET], "theirs": "${{ input }}"},
    }
    others = [{"url": URL, "form": {"key": SECRET}}, {"url": URL, "text": f"is {SECRET}"}]
    start(kit, [{"http": each} for each in (first, *others)], input=SECRET).result()
    assert sent[0].url.raw_path.decode() == "/{0}?key={0}".format(quote(VALUE, safe=""))
    assert sent[0].headers["x-key"] == f"Bearer {VALUE}"
    assert base64.b64decode(sent[0].headers["authorization"][6:]).decode() == f"ann:{VALUE}"
    assert json.loads(sent[0].content) == {"keys": [VALUE], "theirs": SECRET}
    assert (parse_qs(sent[1].content.decode()), sent[2].content.decode()) == ({"key": [VALUE]}, f"is {VALUE}")


def test_a_secret_may_be_the_whole_url(kit):
    kit.client.secrets.set("hook", f"https://api.test/services/{CORE}", hosts="api.test")
    sent = answering(kit, httpx.Response(404, text=f"Cannot GET /services/{CORE}"))
    assert error_of(kit, {"url": "${{ secrets.hook }}"}).endswith("Cannot GET /[secret]")
    assert sent[0].url.path == f"/services/{CORE}"


@pytest.mark.parametrize(
    "url", ["https://other.test/", "https://api.test.other.test/", "https://api.test@other.test/", "https://x.api.test"]
)
def test_a_secret_goes_only_to_its_hosts(kit, url):
    sent = answering(kit)
    error = error_of(kit, {"url": "${{ input }}", "json": [SECRET]}, url)
    assert "the secret key may go to api.test, and not to " in error
    assert sent == []


@pytest.mark.parametrize(
    ("listed", "host", "port", "expected"),
    [
        (" API.test. ", "api.test.", 8443, True),
        ("api.test:8443", "api.test", 8443, True),
        ("api.test:8443", "api.test", 443, False),
        ("*.api.test", "a.b.api.test", 443, True),
        ("*.api.test", "api.test", 443, False),
        ("*.api.test", "notapi.test", 443, False),
        ("[0::1]:80", "::1", 80, True),
    ],
)
def test_how_hosts_match(listed, host, port, expected):
    assert may_go_to(check_hosts(listed), host, port) is expected


def test_a_secret_follows_no_redirect_to_another_host(kit):
    kit.client.secrets.set("key", VALUE, hosts=["api.test", "other.test"])
    sent = answering(kit, moved(302, "https://other.test/file"), httpx.Response(200))
    value_of(kit, {"http": {"url": URL, "headers": {"X-Key": SECRET}, "query": {"k": SECRET}, "json": SECRET}})
    assert CORE not in f"{sent[1].url} {sent[1].headers.raw} {sent[1].content}"
    for redirect, options in [
        (moved(307, "https://other.test/"), {"json": SECRET}),
        (moved(302, f"https://other.test/?k={quote(VALUE)}"), {"query": {"k": SECRET}}),
    ]:
        sent = answering(kit, redirect)
        assert "a secret would go with the request" in error_of(kit, {"url": URL, **options})
        assert len(sent) == 1
    sent = answering(kit, moved(307, "/same"), httpx.Response(200))
    value_of(kit, {"http": {"url": URL, "headers": {"X-Key": SECRET}, "text": SECRET}})
    assert (sent[1].headers["x-key"], sent[1].content.decode()) == (VALUE, VALUE)


def echoes_of(secret):
    data = secret.encode()
    return [
        secret,
        quote(secret),
        quote_plus(secret),
        quote(quote(secret, safe="")),
        "".join(f"%{byte:02x}" for byte in data),
        json.dumps(secret)[1:-1],
        json.dumps(secret)[1:-1].replace("/", "\\/").replace("&", "\\u0026"),
        json.dumps(json.dumps(secret)[1:-1])[1:-1],
        "".join(f"\\u{ord(each):04X}" for each in secret),
        quote(json.dumps(secret)[1:-1]),
        base64.b64encode(data).decode(),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        quote(base64.b64encode(data).decode(), safe=""),
    ]


def test_every_form_of_echo_is_scrubbed():
    chance = random.Random(1)
    for _ in range(200):
        secret = "k" + "".join(chance.choices('abXY019 /+=&"\\é>?~-_.', k=chance.randrange(8, 30))) + "k"
        scrub = Scrubber([secret, secret[:7]])
        for echo in echoes_of(secret):
            assert Scrubber([secret])(f"<{echo}>").replace("%3D", "") == "<[secret]>", (secret, echo)
        assert scrub(f"<{secret}>") == "<[secret]>"
        for before in ("a:", "ab:", "abc:"):
            left = scrub(base64.b64encode(f"{before}{secret}:z".encode()).decode())
            assert len(left.replace("[secret]", "")) <= 14
        assert scrub(innocent := '50%25 "a\\nb\\u00e9" a+b') == innocent


def test_echoes_reach_no_value_error_log_or_store(kit, caplog):
    caplog.set_level(logging.DEBUG)
    said = {"echoes": echoes_of(VALUE), VALUE: 'a "quoted" 100%25'}
    headers = {"X-Echo": quote(VALUE), "X-Plain": VALUE.encode()}
    answering(kit, *(httpx.Response(status, json=said, headers=headers) for status in (200, 200, 500, 401)))
    sending = {"url": URL, "headers": {"X-Key": SECRET}}
    steps = [
        {"id": "sent", "http": sending},
        {"id": "later", "http": {"url": URL}},
        {"id": "bad", "http": sending, "continue_on_error": True},
    ]
    run = start(kit, steps, "${{ [steps.sent, steps.later, errors.bad] }}")
    sent, later, error = run.result()
    assert sent == later
    assert sent["json"]["echoes"] == ["[secret]"] * 13
    assert sent["json"]["[secret]"] == said[VALUE]
    assert json.loads(sent["text"]) == sent["json"]
    assert (sent["headers"]["x-echo"], sent["headers"]["x-plain"]) == ("[secret]", "[secret]")
    assert "401 Unauthorized" in error["message"]
    assert CORE not in f"{sent} {error} {run.timeline()} {run.describe()} {caplog.text} {kit.client.secrets.list()}"
    assert holding(CORE, documents_in(kit)) == holding(CORE, records_in(kit)) == []
    # Tools such as Sentry read the variables of an error's frames.
    [logged] = [record.exc_info[1] for record in caplog.records if record.exc_info]
    assert logged.__context__ is None
    assert logged.__traceback__ is not None
    frame = logged.__traceback__
    while frame:
        assert CORE not in repr(frame.tb_frame.f_locals)
        frame = frame.tb_next


def test_a_large_answer_is_scrubbed_too(kit):
    answering(kit, httpx.Response(200, json=["x" * 100_000, VALUE]))
    assert value_of(kit, {"http": {"url": URL}})["json"][1] == "[secret]"


def test_secrets_are_their_workspaces_own_and_a_change_holds_at_once(kit):
    secrets, sent = kit.client.secrets, answering(kit)
    steps = [{"http": {"url": URL, "text": SECRET}}]
    with pytest.raises(headrace.InvalidFlow, match="the workspace has no secret named `key`"):
        publish(kit, steps, workspace="default/key")
    secrets.set("key", "theirs", hosts="*.other.test", workspace="default/key")
    start(kit, steps).result()
    info = secrets.set("key", "renewed", hosts=["api.test", "API.test"])
    assert secrets.list() == [info]
    assert (info.name, info.hosts) == ("key", ("api.test",))
    kit.client.start("flow").result()
    assert [each.content.decode() for each in sent] == [VALUE, "renewed"]
    secrets.delete("key")
    with pytest.raises(headrace.RunFailed, match="the workspace has no secret named key"):
        kit.client.start("flow").result()
    with pytest.raises(headrace.Refused, match="has no secret named key"):
        secrets.delete("key")
    assert len(secrets.list(workspace="default/key")) == 1
    kit.client.workspaces.erase("default/key")
    assert secrets.list(workspace="default/key") == []
    with pytest.raises(headrace.Refused, match="closed"):
        secrets.set("key", "again", hosts="api.test", workspace="default/key")


def test_what_cannot_be_a_secret(kit):
    for name, value, hosts, expected in [
        (VALUE, VALUE, ["api.test"], "a secret's name"),
        ("key", "abc ", ["api.test"], "at least 4"),
        ("key", VALUE.encode(), ["api.test"], "is text"),
        ("key", CORE + "\ud800", ["api.test"], "not valid Unicode"),
        ("key", CORE * 1025, ["api.test"], "8,192 bytes"),
        ("key", VALUE, [], "1 to 20 hosts"),
        *(("key", VALUE, [each], "host 1 must be like") for each in ("https://api.test", "*", "*.com", "a:99999", "")),
    ]:
        with pytest.raises(headrace.BadInput, match=expected) as refused:
            kit.client.secrets.set(name, value, hosts=hosts)
        assert CORE not in str(refused.value)
    for number in range(99):
        kit.client.secrets.set(f"more{number}", CORE * 1024, hosts="api.test")
    with pytest.raises(headrace.Refused, match="may have 100 secrets"):
        kit.client.secrets.set("last", VALUE, hosts="api.test")
    kit.client.secrets.set("key", VALUE, hosts="api.test")
    assert "may come to 100,000" in error_of(kit, {"url": URL, "text": "${{ secrets.more0 }}" * 13})
    [mistake] = kit.client.flows.check({"name": "f", "steps": [{"http": {"url": f"https://{SECRET}.api.test"}}]})
    assert "cannot be part of a host's name" in mistake.message


def test_secrets_need_a_key():
    with Kit(offering.app) as kit:
        with pytest.raises(headrace.Refused, match=r"`encryption\.keys` has no key"):
            kit.client.secrets.set("key", VALUE, hosts="api.test")
        assert holding(CORE, documents_in(kit)) == []


@pytest.mark.parametrize(
    ("arguments", "piped", "expected"),
    [
        (["key", CORE], b"", "pipe the value in"),
        ([f"key={CORE}"], b"", "pipe the value in"),
        (["key"], CORE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_the_command_takes_a_value_only_as_text_on_stdin(arguments, piped, expected):
    refused = CliRunner().invoke(command.app, ["set", *arguments, "--host", "api.test"], input=piped)
    assert expected in str(refused.exception)
    assert CORE not in f"{refused.output} {refused.exception}"


def test_the_manuals_example(tmp_path, monkeypatch):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/flow-http.md").read_text(), re.DOTALL))
    (tmp_path / "invoice.yaml").write_text(blocks["yaml"])
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], names := {})
    names["test_invoice"]()
