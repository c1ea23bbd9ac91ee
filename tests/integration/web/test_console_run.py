"""A run's page in a browser: what it explains, and its dialogs."""

import re

import pytest
from playwright.sync_api import expect

import headrace
from tests.apps.back_office import Login, sign_in
from tests.integration.web.conftest import in_thread, make_key
from tests.support.web import reach, run_path, start


@pytest.fixture
def show(console, api, workspace):
    """Start the run `it`, and open its page once it has a status."""

    def go(workflow, input=None, *, status, **fields):
        reach(api, path := start(api, workspace, workflow, input, run_id="it", **fields), status)
        console.visit("run", workspace=workspace, id="it")
        return path

    return go


def lose_one_answer(page, pattern):
    """The next such request takes effect, but the browser sees its connection break."""
    page.route(pattern, lambda route: (route.fetch(), route.abort()), times=1)


def test_a_failure_shows_every_attempt_and_tracebacks_only_to_operators(console, show, shop_settings, workspace):
    show("invoice", "ES", status="FAILED")
    expect(console.main.locator(".notice pre")).to_contain_text(re.compile(r"back_office.py.*in rate_of", re.DOTALL))
    expect(console.span("quote")).to_contain_text('Result {"net":100,"country":"ES"}')
    attempts = [f"Attempt {number}: KeyError: 'ES'" for number in (1, 2, 3)]
    expect(console.span("add_tax").locator(".fault")).to_have_text(attempts)
    console.span("add_tax").get_by_text(attempts[0]).click()
    expect(console.span("add_tax").locator("pre:visible")).to_contain_text("rates[country]")
    expect(console.main.locator(".facts")).to_contain_text("Delivery1")
    expect(console.main.locator(".facts")).not_to_contain_text(re.compile("attempt", re.IGNORECASE))

    console.visit("run", make_key(shop_settings, workspace), id="it")
    expect(console.span("add_tax").locator(".fault")).to_have_text(attempts)
    expect(console.main).not_to_contain_text("back_office.py")
    expect(console.button("Delete")).to_have_count(0)


def test_a_run_shows_its_tags_state_and_the_step_that_is_running(console, show, shop_fleet, workspace):
    show("ship", workspace, status="RUNNING", tags={"customer": "amy"})
    expect(console.span("pack")).to_contain_text("step · running")
    expect(console.card("State")).to_contain_text('"parcels": 2')
    shop_fleet.ledger.open_gate(workspace)
    expect(console.span("pack")).to_contain_text('Result "packed"')
    console.page.get_by_role("link", name="customer=amy").click()
    expect(console.row("it")).to_be_visible()


def test_numbers_are_shown_as_they_were_written(console, api, workspace):
    amount, nested = "1234567890123456.78", '{"a":[0.10000000000000000001,9223372036854775809]}'

    def post(path, body):
        api.post(path, content=body, headers={"content-type": "application/json"}).raise_for_status()

    post(f"/workspaces/{workspace}/runs?wait=60", f'{{"workflow": "pay", "run_id": "paid", "input": {amount}}}')
    console.visit("run", workspace=workspace, id="paid")
    for title in ("Input", "Result"):
        expect(console.card(title)).to_contain_text(amount)
    reach(api, path := start(api, workspace, "collect", run_id="it"), "WAITING")
    post(f"{path}/signal", f'{{"name": "item", "payload": {nested}}}')
    console.visit("run", workspace=workspace, id="it")
    expect(console.span("received")).to_contain_text(f"Payload {nested}")


def test_a_secret_stays_masked_and_a_restart_keeps_it(page, console, api, shop_settings, shop_fleet, workspace):
    def start_typed():
        with headrace.Client(shop_settings) as client:
            client.start(sign_in, Login(user="amy", token="hunter2"), workspace=workspace, run_id="it").result(60)

    in_thread(start_typed)
    console.visit("run", workspace=workspace, id="it")
    for part in (console.card("Input"), console.card("State"), console.card("Result"), console.span("renew")):
        expect(part).to_contain_text("**********")
    console.open("Restart")
    assert "hunter2" not in page.content()
    shown = page.get_by_label("Input").input_value()
    console.confirm(input=shown.replace("amy", "bob"))
    expect(console.dialog.get_by_role("alert")).to_contain_text("in place of the asterisks")
    console.confirm(input=shown, run_id="again")
    reach(api, run_path(workspace, "again"), "COMPLETED")
    assert [each["token"] for each in shop_fleet.ledger.entries("renewed", workspace=workspace)] == ["hunter2"] * 2


def test_the_awaited_signal_is_offered_and_its_fate_is_shown(page, console, show, api):
    path = show("review", status="WAITING")
    console.open("Signal")
    expect(page.get_by_label("Name")).to_have_value("approve")
    console.confirm()
    expect(page.locator("dialog textarea:invalid")).to_be_focused()
    console.confirm(payload="yes")
    expect(console.dialog.get_by_role("alert")).to_contain_text("The payload is not JSON")
    console.confirm(payload='"maybe"')
    expect(console.toast).to_contain_text('Sent approve with the payload "maybe"')
    expect(console.main.locator(".notice.warn")).to_contain_text("approve was refused")
    expect(console.span("refused")).to_contain_text('Payload "maybe"')

    console.open("Signal")
    page.get_by_label("Name").fill("aprove")
    expect(console.dialog).to_contain_text("does not await aprove")
    console.confirm(payload="true")
    expect(console.main.locator(".notice.warn")).to_contain_text("aprove is not awaited")

    console.act("Signal", name="approve ", payload="true")
    expect(console.card("Result")).to_contain_text("approved")
    expect(console.span("received")).to_contain_text("Payload true")
    assert api.get(path).json()["result"] == "approved"


def test_a_signal_that_comes_too_late_is_shown_as_refused(console, show, api):
    path = show("review", status="WAITING")
    console.open("Signal")
    api.post(f"{path}/signal", json={"name": "approve", "payload": False}).raise_for_status()
    reach(api, path, "COMPLETED")
    console.confirm(payload="true")
    expect(console.main.locator(".notice.warn")).to_contain_text("approve was refused")
    expect(console.span("refused")).to_contain_text("Payload true")


def test_a_signal_whose_answer_was_lost_arrives_once_however_it_is_repeated(page, console, show, api):
    path = show("collect", status="WAITING")
    lose_one_answer(page, "**/signal")
    console.act("Signal", payload="1")
    expect(console.dialog.get_by_role("alert")).to_contain_text("It may have taken effect")
    expect(page.get_by_label("Payload")).to_be_disabled()
    page.keyboard.press("Escape")
    console.act("Signal")
    expect(console.toast).to_contain_text("Sent item with the payload 1")
    for payload in ("1", "null"):
        console.act("Signal", payload=payload)
        expect(console.dialog).to_have_count(0)
    assert reach(api, path, "COMPLETED")["result"] == [1, 1]


def test_a_retry_whose_answer_was_lost_is_made_once(page, console, show, api):
    path = show("invoice", "ES", status="FAILED")
    lose_one_answer(page, "**/retry")
    console.act("Retry")
    expect(console.dialog).to_contain_text("It may have taken effect")
    reach(api, path, "FAILED")
    console.confirm()
    expect(console.toast).to_contain_text("has been retried already")
    assert api.get(path).json()["retries"] == 1
    expect(console.main.locator(".facts")).to_contain_text("Operator retries1")


def test_a_cancel_spares_detached_children_as_it_says_and_delete_does_too(console, show, api, workspace):
    show("campaign", status="WAITING")
    awaited, detached = (run_path(workspace, run_id) for run_id in ("awaited", "detached"))
    expect(console.card("Children").get_by_text("Waiting", exact=True)).to_have_count(2)
    expect(console.button("Delete")).to_have_count(0)
    console.open("Cancel run")
    expect(console.dialog).to_contain_text("Children that it awaits are cancelled with it. Detached children go on.")
    console.confirm()
    reach(api, awaited, "CANCELLED")
    console.act("Delete")
    expect(console.toast).to_have_text("Deleted it and 1 run under it")
    expect(console.rows.get_by_role("link")).to_have_text(["detached"])
    assert (api.get(awaited).status_code, api.get(detached).json()["status"]) == (404, "WAITING")


def test_a_fork_reuses_earlier_steps_and_is_linked_to_its_origin(page, console, show, shop_fleet, workspace):
    show("invoice", "ES", status="FAILED")
    shop_fleet.ledger.open_gate(workspace)
    lose_one_answer(page, "**/fork")
    console.act("Fork", console.span("add_tax"))
    expect(console.dialog).to_contain_text("It may have taken effect")
    console.confirm()
    console.dialog.get_by_role("link").click()
    expect(console.card("Result")).to_contain_text("121")
    expect(console.span("quote")).to_contain_text("reused")
    assert shop_fleet.ledger.count("quoted", workspace=workspace) == 1
    facts = console.main.locator(".facts")
    expect(facts).to_contain_text("Forked fromit at add_tax#1")
    facts.get_by_role("link").click()
    expect(facts.get_by_role("link")).to_have_text([re.compile("it-fork-")])


def test_a_compensated_run_is_not_retried_or_forked_but_restarts(console, show, shop_fleet, workspace):
    show("booking", "ES", status="FAILED")
    console.open("Retry")
    expect(console.dialog).to_contain_text("It cannot be retried")
    expect(console.dialog.get_by_role("button")).to_have_text(["Back"])
    console.button("Back").click()
    console.act("Fork", console.span("add_tax"))
    expect(console.dialog.get_by_role("alert")).to_contain_text(re.compile("Nothing was changed.*[Rr]estart"))
    console.button("Back").click()
    console.act("Restart", run_id=" german ", input='"DE"')
    console.dialog.get_by_role("link", name="german", exact=True).click()
    expect(console.card("Result")).to_contain_text("119")
    expect(console.main.locator(".facts")).to_contain_text("Restart ofit")
