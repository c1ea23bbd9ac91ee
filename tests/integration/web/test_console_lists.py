"""Finding runs, workspaces and dead letters in a browser, and changing many at once."""

import re

from confluent_kafka import Producer
from playwright.sync_api import expect

from tests.support import wait_for
from tests.support.web import reach, start


def statuses(api, workspace):
    return sorted(run["status"] for run in api.get(f"/workspaces/{workspace}/runs").json()["items"])


def test_a_run_id_is_found_in_whichever_workspace_has_it(page, console, api, workspace):
    run_id = f"order-{workspace}"
    reach(api, start(api, workspace, "echo", run_id=run_id), "COMPLETED")
    console.visit("runs", status="FAILED")
    console.filter(id=f" {run_id} ")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{run_id} Completed")
    page.go_back()
    expect(page.get_by_label("Status")).to_have_value("FAILED")

    reach(api, start(api, f"{workspace}-2", "echo", run_id=run_id), "COMPLETED")
    console.filter(id=run_id)
    expect(console.card("2 runs with this id").locator("tbody tr")).to_have_count(2)
    console.filter(id="nothing")
    expect(console.main).to_contain_text("No workspace has a run nothing")


def test_typed_filters_are_trimmed_and_tags_narrow_the_list(page, console, api, workspace):
    for run_id, country, customer in (("a", "ES", "amy"), ("b", "ES", "bob: jr"), ("c", "DE", "amy")):
        path = start(api, workspace, "invoice", country, run_id=run_id, tags={"customer": customer, "to": country})
        reach(api, path, "FAILED" if country == "ES" else "COMPLETED")
    ids = console.rows.locator("td > a")
    console.visit("runs")
    console.filter(workspace=f"{workspace} ", workflow="invoice ", error_code=" step_failed")
    expect(ids).to_have_text(["b", "a"])
    console.filter(error_code="", tag=" customer = amy ")
    expect(ids).to_have_text(["c", "a"])
    expect(console.main.locator(".toolbar h2")).to_have_text("2 runs")
    console.row("c").get_by_role("link", name="to=DE").click()
    expect(ids).to_have_text(["c"])
    page.get_by_role("link", name="Remove the filter to=DE").click()
    expect(ids).to_have_text(["c", "a"])
    console.filter(tag="customer=bob: jr")
    expect(ids).to_have_text(["b"])


def test_the_count_covers_every_page(page, console, api, workspace):
    for _ in range(53):
        start(api, workspace, "newsletter", tags={"batch": workspace})
    console.visit("runs", tag=f"batch:{workspace}")
    expect(console.main.locator(".toolbar h2")).to_contain_text("53 runs")
    expect(console.rows).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(console.rows).to_have_count(3)
    expect(console.main.locator(".toolbar h2")).to_contain_text("53 runs")


def test_bulk_changes_touch_only_the_runs_that_were_agreed_to(console, api, shop_fleet, workspace):
    def add(workflow, status, input=None, customer="amy"):
        reach(api, path := start(api, workspace, workflow, input, tags={"customer": customer}), status)
        return path

    agreed, others = [add("approval", "WAITING") for _ in range(2)], [add("approval", "WAITING", customer="bob")]
    console.visit("runs", workspace=workspace, tag="customer:amy")
    console.open("Cancel matching")
    expect(console.dialog).to_contain_text(f"2 unfinished runs matchworkspace {workspace}, tag customer=amy")
    others.append(add("approval", "WAITING"))
    console.confirm()
    expect(console.toast).to_have_text("Asked 2 runs to stop")
    for path in agreed:
        reach(api, path, "CANCELLED")

    mendable = add("invoice", "FAILED", "ES")
    add("booking", "FAILED", "ES")
    console.open("Retry matching")
    late = add("invoice", "FAILED", "ES")
    shop_fleet.ledger.open_gate(workspace)
    console.confirm()
    expect(console.dialog.get_by_role("alert")).to_contain_text("Retried 1 run, of 21 refused")
    expect(console.dialog.get_by_role("listitem")).to_have_count(1)
    console.button("Close").click()
    reach(api, mendable, "COMPLETED")
    assert [api.get(path).json()["status"] for path in (late, *others)] == ["FAILED", "WAITING", "WAITING"]

    console.visit("runs", workspace=workspace, workflow="booking")
    expect(console.rows).to_have_count(1)
    console.act("Restart matching")
    expect(console.toast).to_have_text("Restarted 1 run")
    expect(console.rows.locator(".badge")).to_have_text(["Completed", "Failed"])


def test_workflows_come_a_page_at_a_time_and_can_be_searched(page, console, api, workspace):
    for number in range(51):
        api.post(f"/workflows/zz{number:02d}/disable", json={"workspace": "paged"}).raise_for_status()
    console.visit("workflows", workspace="paged")
    expect(console.rows).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(console.row("zz50")).to_be_visible()
    expect(console.row("zz00")).to_have_count(0)
    console.filter(search=" Z00")
    expect(console.rows.locator("td > a")).to_have_text(["zz00"])


def test_a_flooding_workspace_comes_first_and_any_can_be_searched(console, api, workspace):
    for number in range(51):
        api.patch(f"/limits/{workspace}-{number:02d}", json={"soft": "9/h"}).raise_for_status()
    flooder = f"{workspace}-Zulu"
    api.patch(f"/limits/{flooder}", json={"soft": "1/d"}).raise_for_status()
    wait_for(lambda: start(api, flooder, "echo") and "NOT_STARTED" in statuses(api, flooder), interval=0.2)
    console.visit("workspaces")
    expect(console.row(flooder)).to_be_visible()
    console.filter(search=workspace)
    expect(console.rows.first).to_contain_text(flooder)
    console.filter(search=f" {workspace}-50".upper())
    expect(console.rows.locator("td > a")).to_have_text([f"{workspace}-50"])


def test_locks_list_their_holders_and_waiters(console, api, workspace):
    for run_id in ("first", "second"):
        reach(api, start(api, workspace, "restock", "sku-1", run_id=run_id), "WAITING")
    console.visit("locks")
    console.filter(workspace=f" {workspace}")
    expect(console.rows.get_by_role("link")).to_have_text(["first", "second"])


def test_an_old_dead_letter_is_found_and_only_those_agreed_to_are_redriven(console, api, shop_settings, workspace):
    producer = Producer({"bootstrap.servers": shop_settings.kafka.bootstrap_servers})

    def letters(name):
        return api.get("/dead-letters", params={"workspace": name, "limit": 500}).json()["items"]

    def spoil(name, number):
        before = len(letters(name))
        for _ in range(number):
            value = f'{{"workspace": "{name}", "workflow": 7, "input": "<img src=x>"}}'
            producer.produce(f"{shop_settings.kafka.topic_prefix}WorkFlow", value)
        producer.flush()
        wait_for(lambda: len(letters(name)) == before + number)

    spoil(workspace, 1)
    spoil(f"{workspace}-newer", 120)
    console.visit("dead-letters")
    console.filter(code="invalid_message ", workspace=f"{workspace} ")
    expect(console.rows).to_have_text([re.compile("<img src=x>")])
    console.act("Redrive", console.rows)
    # It is still invalid, so it comes back as a second letter.
    expect(console.rows).to_have_count(2)
    expect(console.rows.filter(has_text="redriven")).to_have_count(1)

    console.open("Redrive matching")
    expect(console.dialog).to_contain_text("This redrives 1 letter:")
    spoil(workspace, 3)
    console.confirm()
    expect(console.toast).to_have_text("Redrove 1 letter")
    assert sum(letter["redriven"] is not None for letter in letters(workspace)) == 2
