"""The console's frame in headless Chromium, against a real server and worker: keys, addresses, refreshes, dialogs."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import wait_for
from tests.support.browser import WIDTHS, fits
from tests.support.web import reach, start

MARKUP = "<img src=x onerror=alert(1)>"


def test_signing_in_and_signalling_take_only_a_keyboard(page, console, api, keys, workspace):
    path = start(api, "acme", "fulfil", {"total": 2000, "flaky": True}, run_id=workspace)
    reach(api, start(api, "acme", "echo", run_id=".."), "COMPLETED")
    response = page.goto(f"{console.url}#/run?workspace=acme&id={workspace}")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    for key, outcome in (("wrong", "unknown or has been revoked"), (keys["acme"], "signal approve")):
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.insert_text(key)
        page.keyboard.press("Enter")
        expect(console.main).to_contain_text(outcome)
    links = page.get_by_role("navigation").get_by_role("link")
    expect(links).to_have_text(["Runs", "Workflows", "Flows", "Workspaces", "Locks"])
    expect(console.span("charge")).to_contain_text("2 attempts")
    expect(console.span("charge").locator(".bar")).to_have_count(2)
    expect(console.card("Children")).to_contain_text("reserve")

    wait_for(lambda: page.keyboard.press("Tab") or page.evaluate("document.activeElement.textContent") == "Signal")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Payload")).to_be_focused()
    page.keyboard.insert_text(str(2**63 + 1))
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(console.card("Result")).to_contain_text(str(2**63 + 1))
    assert api.get(path).json()["result"] == 2**63 + 1
    # The button that had the focus is gone, and its neighbour has taken over.
    expect(console.button("Restart")).to_be_focused()

    page.goto(f"{console.url}#/run?workspace=acme&id=..")
    expect(page.get_by_role("heading", level=1)).to_have_text(".. Completed")


def test_markup_stays_text_through_list_retry_and_cancel(page, console, api, workspace):
    name, run_id = MARKUP + workspace, f"{MARKUP}/%\x1b\u202e🌊{workspace}"
    reach(api, start(api, name, "refund", f"{MARKUP}\x07", run_id=run_id, tags={"note": MARKUP}), "FAILED")
    waiting = start(api, name, "approval", run_id="waits")
    console.visit("runs", workspace=name)
    page.get_by_label("Status").select_option("Failed")
    console.filter()
    expect(console.rows).to_have_count(1)
    page.get_by_role("link", name=f"{MARKUP}/%\\u001b\\u202e🌊").click()
    expect(console.main.locator(".notice")).to_contain_text(f"{MARKUP}\\u0007")
    expect(console.main.locator(".tag")).to_have_text(f"note={MARKUP}")
    assert page.locator("main img").count() == 0
    console.act("Retry")
    expect(console.card("Result")).to_contain_text("mended")
    console.visit("run", workspace=name, id="waits")
    console.act("Cancel run")
    reach(api, waiting, "CANCELLED")


@pytest.mark.parametrize("page", WIDTHS, indirect=True)
def test_charts_draw_and_every_page_fits_in_both_themes(page, console, api, workspace):
    wait_for(lambda: api.get("/lag/history").json()["series"])
    long = workspace.ljust(256, "x")
    reach(api, start(api, long, "echo", "y" * 300, run_id=long, tags={"z" * 64: long}), "COMPLETED")
    console.visit("overview")
    page.get_by_role("link", name="WorkFlow", exact=True).click()
    expect(page.get_by_role("cell", name="Partition 1")).to_be_visible()
    expect(page.locator(".plot canvas")).to_have_count(2)
    pages = [(name, {}) for name in ("overview", "runs", "workflows", "workspaces", "locks", "dead-letters")]
    pages += [("workspace", {"workspace": long}), ("run", {"workspace": long, "id": long})]
    for name, parameters in pages:
        console.visit(name, **parameters)
        expect(page).to_have_title(re.compile(f"^{name.replace('-', ' ')} ", re.IGNORECASE))
        expect(page.locator("[aria-busy], [role=alert]:visible")).to_have_count(0)
        assert fits(page), name
    console.open("Restart")
    page.keyboard.press("Escape")

    def background(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert background("light") != background("dark")
    page.get_by_role("button", name="Theme").click()
    assert background("light") == background("dark")


def test_a_mistaken_address_says_so_and_shows_no_figures(page, console, keys, workspace):
    console.visit("run", workspace="acme", id="nobody")
    expect(console.main).to_contain_text("has no run nobody")
    console.visit("overview", lane="WorkFlwo")
    expect(console.main).to_contain_text("There is no lane WorkFlwo")
    expect(page.locator(".tiles, .plot:visible")).to_have_count(0)
    console.visit("runs", customer="amy")
    expect(console.main).to_contain_text("Ignored in the address: customer=amy")
    for name in ("runs", "workflows", "locks", "workspace"):
        console.visit(name, workspace=f"{workspace} ")
        expect(page).to_have_title(re.compile(f"^{name} ", re.IGNORECASE))
        expect(console.main).to_contain_text(f"The workspace “{workspace} ” has no runs")
    console.visit("runs", keys["acme"], workspace="other")
    expect(console.main).to_contain_text("This key reaches only acme")


def test_a_press_and_the_focus_outlive_refreshes_that_move_their_row(page, console, api, workspace):
    def add(workflow):
        api.post(f"/workflows/{workspace}-{workflow}/disable", json={"workspace": workspace}).raise_for_status()

    add("m")
    console.visit("workflows", workspace=workspace, search=workspace)
    pause = console.button("Pause", console.row(f"{workspace}-m"))
    pause.focus()
    add("b")
    expect(console.rows).to_have_count(2)
    expect(pause).to_be_focused()

    pause.hover()
    page.mouse.down()
    add("a")
    with page.expect_response(lambda response: "/workflows?" in response.url and f"{workspace}-a" in response.text()):
        # A refresh that began too soon to see it would wait for the press to end, and no other would follow.
        page.evaluate('dispatchEvent(new Event("refresh"))')
    page.mouse.up()
    expect(console.dialog.get_by_role("heading")).to_contain_text(f"Pause {workspace}-m")
    expect(console.rows).to_have_count(3)
    page.keyboard.press("Escape")
    expect(pause).to_be_focused()


def test_a_selection_stays_and_the_page_goes_on_or_says_that_it_has_stopped(page, console, api, workspace):
    chosen = start(api, workspace, "approval", run_id="chosen")
    console.visit("runs", workspace=workspace, status="WAITING")
    page.get_by_role("link", name="chosen").select_text()
    start(api, workspace, "approval", run_id="newer")
    expect(console.rows).to_have_count(2)
    expect(console.warning).to_be_empty()

    api.post(f"{chosen}/cancel").raise_for_status()
    expect(console.warning).to_contain_text(re.compile("Out of date.*Clear the selection"))
    assert page.evaluate("String(getSelection())") == "chosen"
    page.evaluate("getSelection().empty()")
    expect(console.rows).to_have_count(1)
    expect(console.warning).to_be_empty()


def test_figures_look_old_at_the_top_when_requests_fail_or_hang(page, console):
    page.clock.install()
    console.visit("overview")
    expect(page.locator(".tiles")).to_contain_text("LAG")
    page.context.set_offline(True)
    page.clock.fast_forward(3000)
    expect(console.warning).to_contain_text(re.compile(r"Out of date: this page is from \d\d:.*not answering"))
    for y in (0, 10_000):
        page.evaluate(f"scrollTo(0, {y})")
        expect(console.warning).to_be_in_viewport(ratio=1)
    expect(console.main).to_have_css("filter", "grayscale(1)")
    page.context.set_offline(False)
    page.clock.fast_forward(3000)
    expect(console.warning).to_be_empty()
    expect(console.main).to_have_css("filter", "none")

    hanging = []
    page.route("**/api/v1/lag", lambda route: hanging.append(route))
    page.clock.fast_forward(3000)
    wait_for(lambda: page.evaluate("0") or hanging)
    page.clock.fast_forward(8000)
    expect(console.warning).to_contain_text("has not answered")


def test_a_request_in_flight_shows_its_failure_after_escape_or_leaving(page, console, api, workspace):
    reach(api, start(api, workspace, "echo"), "COMPLETED")
    held = []
    page.route("**/api/v1/limits/*", lambda route: held.append(route))
    for leave in (lambda: [page.keyboard.press("Escape") for _ in range(3)], lambda: console.visit("locks")):
        console.visit("workspaces", search=workspace)
        console.act("Set limits", soft="fast")
        wait_for(lambda: page.evaluate("0") or held)
        leave()
        held.pop().continue_()
        expect(console.dialog.get_by_role("alert")).to_contain_text(re.compile("Nothing was changed.*is not a rate"))
        page.keyboard.press("Escape")
        expect(console.dialog).to_have_count(0)
