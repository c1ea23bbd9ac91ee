"""Streams in a real browser: the console's, and the page that docs/browser.md gives."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.integration.web.test_streams import new_url
from tests.support.processes import ROOT, changed
from tests.support.proxy import MongoProxy
from tests.support.web import reach, serving, start

MARKUP = "<img src=x onerror=alert(1)>\n"


def test_the_console_shows_streams_live_with_resets_and_progress(console, api, workspace, shop_fleet):
    others = [["stream", "<b>/"], {"n": 2**63}, ["bytes", "/wAK"], ["stream", "long"], ["many", 12_000, 30]]
    script = [
        MARKUP,
        ["first time", "void"],
        ["progress", {"page": 3}],
        ["gate", "go"],
        ["fail once"],
        "again",
        *others,
    ]
    reach(api, start(api, workspace, "narrate", [script], run_id="it"), "RUNNING")
    console.visit("run", workspace=workspace, id="it")
    card = console.card("Streams")
    text, note = card.locator("pre"), card.locator("live-stream small")
    expect(text).to_have_text(f"{MARKUP}void")
    expect(note).to_have_text("Live · 2 chunks")
    expect(console.span("tell")).to_contain_text('Progress {"page":3}')
    shop_fleet.ledger.open_gate(f"{workspace}-go")
    expect(note).to_contain_text("Ended · 2 chunks · 1 reset")
    assert text.text_content() == f"{MARKUP}again"

    console.button("<b>/").click()
    expect(text).to_have_text('{"n":9223372036854775808}\n(3 bytes)')
    console.button("long").click()
    expect(note).to_have_text("Ended · only the last 3,333 chunks")
    assert text.text_content().endswith("x11999 ")


def test_the_console_shows_open_hooks_and_answers_them(console, api, workspace):
    reach(api, path := start(api, workspace, "consult", "<b>boss", run_id="it"), "WAITING")
    console.visit("run", workspace=workspace, id="it")
    rows = console.card("Open hooks").locator("tbody tr")
    expect(rows.locator(".badge")).to_have_text(["Awaited", "Open"])
    expect(rows.first).to_contain_text("<b>boss")
    token = rows.first.get_by_text(api.get(f"{path}/hooks").json()["items"][0]["token"])
    expect(token).to_be_hidden()
    rows.first.locator("summary").click()
    expect(token).to_be_visible()

    console.act("Answer", rows.last, payload="2")
    expect(console.toast).to_have_text("Answered later")
    console.act("Answer", rows.first, payload='{"approved": "perhaps"}')
    expect(console.dialog.get_by_role("alert")).to_contain_text(re.compile("Nothing was changed.*approved"))
    console.confirm(payload='{"approved": true, "amount": 40}')
    expect(console.card("Result")).to_contain_text("42")
    expect(console.card("Open hooks")).to_be_hidden()
    expect(console.span("<b>boss").filter(has_text="callback · received")).to_contain_text('"amount"')


def test_the_console_offers_a_large_value_as_a_file(console, api, workspace):
    reach(api, start(api, workspace, "echo", large := "x" * 1_500_000, run_id="it"), "COMPLETED")
    console.visit("run", workspace=workspace, id="it")
    expect(console.card("Result")).to_contain_text("(a large value of 1,500,002 bytes)")
    with console.page.expect_download() as download:
        console.act("Download", console.card("Result"))
    assert json.loads(Path(download.value.path()).read_text())["result"] == large


@pytest.mark.slow
def test_the_documented_page_loses_nothing_to_a_drain_an_outage_or_a_reset(
    page, server, api, shop_settings, shop_fleet, workspace, tmp_path
):
    scripts = [[["first time", "void "], ["gate", "a"], ["fail once"], "two ", ["gate", "b"], "three"], ["one "]]
    path = start(api, workspace, "narrate", scripts)
    [follow] = re.findall(r"```js\n(function follow.*?)```", (ROOT / "docs/browser.md").read_text(), re.DOTALL)
    settings = changed(shop_settings, allowed_origins=[server.url])

    def shows(*texts):
        page.wait_for_function("texts => texts.includes(window.text)", arg=texts)

    with MongoProxy(settings) as mongo:
        with serving(mongo.settings, tmp_path) as first:
            # An answer of the API has no content security policy, so it can stand in for another site's page.
            page.goto(f"{server.url}api/v1/caller")
            page.add_script_tag(content=follow)
            page.evaluate(
                """url => {
                    window.source = follow(url, (chunks) => (window.text = chunks.map((each) => each.value).join("")));
                    source.addEventListener("interrupted", ({ data }) => (window.trouble = JSON.parse(data).detail));
                }""",
                new_url(api, path).replace(server.url, first.url),
            )
            shows("void one ", "one void ")
            assert first.process.terminate(timeout=8) == 0
        shop_fleet.ledger.open_gate(f"{workspace}-a")
        (tmp_path / "serve.log").unlink()
        mongo.cut()
        with serving(mongo.settings, tmp_path, "--port", str(urlsplit(first.url).port)):
            page.wait_for_function("window.trouble === 'The stream cannot be read at the moment'")
            mongo.restore()
            shows("one two ")
            mongo.cut()
            shop_fleet.ledger.open_gate(f"{workspace}-b")
            reach(api, path, "COMPLETED")
            mongo.restore()
            page.wait_for_function("source.readyState === EventSource.CLOSED")
    assert page.evaluate("text") == "one two three"
