"""Flows in a real browser: writing, trying, publishing and rolling back, and the path of a run."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.integration.web.conftest import make_key
from tests.support.browser import Console, fits
from tests.support.web import reach, start

MARKUP = "<img src=x onerror=alert(1)>"
GROSS = f"""name: gross
description: {MARKUP}
input:
  amount: {{type: number}}
steps:
  - id: big
    if: input.amount > 1000
    set: {MARKUP}
  - id: total
    set: ${{{{ input.amount * 2 }}}}
result: ${{{{ steps.total }}}}
"""


def node(console, name):
    return console.page.locator(".node", has=console.page.locator("b", has_text=re.compile(f"^{name}$")))


def text_box(console):
    return console.page.get_by_label("The flow, as YAML or JSON")


def publish(api, workspace, text):
    name = re.match(r"\s*name: (.*)", text)[1]
    answer = api.put(
        f"/workspaces/{workspace}/flows/{name}", content=text, headers={"content-type": "application/yaml"}
    )
    assert answer.status_code == 200, answer.text


@pytest.fixture
def tenant(page, server, shop_settings, workspace):
    return Console(page, server.url, make_key(shop_settings, workspace, manage=True))


def test_a_tenant_writes_tries_publishes_and_runs_a_flow(tenant, page, api, workspace):
    tenant.visit("flows")
    page.get_by_role("link", name="New flow").click()
    text_box(tenant).fill(GROSS.replace("steps.total", "steps.totl"))
    mistake = page.get_by_role("button", name=re.compile("^Line 11 .*totl.*did you mean"))
    expect(page.locator(".copy .mistaken")).to_have_text("result: ${{ steps.totl }}")
    page.reload()
    mistake.press("Enter")
    for _ in "l }}":
        page.keyboard.press("Backspace")
    page.keyboard.type("al }}")
    expect(page.locator("#verdict")).to_have_text("No mistakes")
    expect(text_box(tenant)).to_have_value(GROSS)

    page.keyboard.press("Control+Enter")
    expect(tenant.card("Trial")).to_contain_text("The trial completed2")
    expect(node(tenant, "big").locator(".badge")).to_have_text("Skipped")
    assert not api.get(f"/workspaces/{workspace}/runs").json()["items"]
    assert fits(page)

    tenant.act("Publish")
    expect(tenant.toast).to_have_text("Published version 1 of gross")
    expect(page.locator(".description")).to_have_text(MARKUP)
    assert not page.evaluate("Object.keys(localStorage).filter(key => key.includes('draft'))")
    tenant.act("Start", input='{"amount": 2000}')
    tenant.dialog.get_by_role("link", name="Go to the run").click()
    expect(node(tenant, "total").locator(".badge")).to_have_text("Done")
    node(tenant, "big").locator("summary").press("Enter")
    expect(node(tenant, "big").locator("pre")).to_have_text(f'"{MARKUP}"')


@pytest.mark.slow
def test_versions_are_compared_and_rolled_back_and_a_draft_outlives_them(tenant, page, api, workspace):
    publish(api, workspace, GROSS)
    tenant.visit("flow-editor", name="gross")
    expect(text_box(tenant)).to_have_value(GROSS)
    page.route("**/flow-check", lambda route: route.abort())
    text_box(tenant).fill(draft := GROSS.replace("* 2", "* 4"))
    expect(page.locator("#verdict")).to_contain_text("It cannot be checked now")
    page.unroute("**/flow-check")
    expect(page.locator("#verdict")).to_have_text("No mistakes")

    publish(api, workspace, GROSS.replace("* 2", "* 3"))
    tenant.visit("flow", name="gross")
    page.get_by_role("link", name="Compare with 2").click()
    changes = tenant.card("From version 1 to 2").locator("del, ins")
    expect(changes).to_have_text(["- set: ${{ input.amount * 2 }}", "+ set: ${{ input.amount * 3 }}"])
    page.get_by_role("link", name="Edit the draft").click()
    expect(text_box(tenant)).to_have_value(draft)
    tenant.open("Publish")
    expect(tenant.dialog).to_contain_text("The flow has changed since you began")
    tenant.button("Back").click()

    other = Console(page.context.new_page(), tenant.url, tenant._key)
    other.visit("flow-editor", name="gross")
    expect(text_box(other)).to_have_value(draft)
    text_box(other).fill(draft + "# more")
    expect(text_box(tenant)).to_have_value(draft + "# more")
    other.page.close()
    tenant.act("Discard")
    expect(text_box(tenant)).to_have_value(GROSS.replace("* 2", "* 3"))

    tenant.visit("flow", name="gross")
    tenant.act("Roll back")
    expect(tenant.toast).to_have_text("Version 1 of gross is in force")
    for label, enabled in (("Disable", False), ("Enable", True)):
        tenant.act(label)
        expect(tenant.toast).to_have_text(f"{label}d gross")
        flow = api.get(f"/workspaces/{workspace}/flows/gross").json()
        assert (flow["version"], flow["enabled"]) == (1, enabled)
    tenant.act("Delete")
    expect(tenant.main).to_contain_text(f"{workspace} has no flows")


@pytest.mark.slow
def test_the_editor_draws_whatever_is_typed(console, page, workspace):
    console.visit("flow-editor", workspace=workspace)
    odd = [
        "",
        "[1]",
        "name: a\n\tsteps: []",
        "trigger: [1, {row: 2}, {constructor: {}}]\ninput: 3",
        "steps: [1, null, {}, {switch: [1, null]}, {parallel: {a: 1}}]",
        "steps: [{id: {a: 1}, form: {notify: 1}, retry: 1}, {for_each: null}, {constructor: 1}, {stop: []}]",
        "steps: " + "[{while: {steps: " * 14 + "[]" + "}}]" * 14,
        "name: " + "x" * 70_000,
    ]
    for text in odd:
        text_box(console).fill(text)
        expect(page.locator("#verdict:not([aria-busy])")).to_contain_text(re.compile(r"\d mistake"))
        console.button("Guess samples").click()
        console.button("Try it").click()
        expect(page.locator("button[aria-busy]")).to_have_count(0)
        expect(console.card("Trial")).to_contain_text("It could not be tried")
        assert fits(page)


def test_a_key_without_manage_gets_no_trial_and_only_the_shape_of_a_flow(server, api, keys):
    name = f"gross{os.urandom(3).hex()}"
    publish(api, "acme", GROSS.replace("gross", name))
    reach(api, path := start(api, "acme", name, {"amount": 2000}), "COMPLETED")
    with server.client(keys["acme"]) as plain:
        assert plain.post("/workspaces/acme/flow-trial", json={"flow": GROSS}).status_code == 403
        seen = plain.get(f"{path}/path")
    assert "onerror" in api.get(f"{path}/path").text
    assert "onerror" not in seen.text
    assert [step["counts"] for step in seen.json()["steps"]] == [{"completed": 1}] * 2
