"""Switches, limits, retention and erasure in a browser. Each dialog must do what it says."""

import re

from playwright.sync_api import expect

from tests.integration.web.conftest import make_key
from tests.support import wait_for
from tests.support.web import reach, start


def test_a_purge_cancels_only_the_held_runs_that_were_agreed_to(console, api, workspace):
    def held():
        return api.get(f"{(path := start(api, workspace, 'newsletter'))}?wait=0.2").json().get("status"), path

    console.visit("workflows")
    console.filter(workspace=f"{workspace} ", search="newsletter")
    console.act("Pause")
    expect(console.toast).to_have_text(f"Paused newsletter in {workspace}, until it is resumed")
    # Workers learn of a pause a moment after it is stored.
    wait_for(lambda: held()[0] == "NOT_STARTED")
    console.open("Purge")
    agreed = int(re.search(r"cancels (\d+) held", console.dialog.inner_text())[1])
    late = [start(api, workspace, "newsletter") for _ in range(3)]
    for path in late:
        reach(api, path, "NOT_STARTED")
    console.confirm()
    expect(console.toast).to_contain_text(f"Cancelled {agreed} held run")
    console.act("Resume")
    for path in late:
        reach(api, path, "COMPLETED")
    assert api.get(f"/workspaces/{workspace}/run-count?status=CANCELLED").json()["count"] == agreed

    console.visit("run", workspace=workspace, id=late[0].rpartition("/")[2])
    expect(console.span("queued")).to_be_visible()


def test_resuming_everywhere_names_the_pauses_of_single_workspaces(page, console, api, workspace):
    workflow = f"flow-{workspace}"

    def pause(where):
        api.post(f"/workflows/{workflow}/pause", json={"workspace": where}).raise_for_status()

    def paused():
        (row,) = api.get("/workflows", params={"search": workflow}).json()["items"]
        return row["paused"], row["paused_in"]

    pause(None)
    console.visit("workflows", workspace="other", search=workflow)
    console.open("Resume")
    expect(console.dialog).to_contain_text("It is paused in every workspace, and stays so here")
    expect(console.dialog.get_by_role("button")).to_have_text(["Back"])
    pause("acme")
    console.dialog.get_by_role("link").click()
    expect(console.main).to_contain_text("switches in every workspace")
    console.open("Resume")
    expect(console.dialog).to_contain_text("It is also paused separately in acme")
    console.confirm()
    expect(console.toast).to_have_text(f"Resumed {workflow}, except in acme")
    assert paused() == (False, ["acme"])

    pause(None)
    console.open("Resume")
    page.get_by_label("Those workspaces").select_option("Resume them too")
    console.confirm()
    expect(console.toast).to_have_text(f"Resumed {workflow} in every workspace, including acme")
    assert paused() == (False, [])


def test_the_limits_that_the_form_shows_are_the_ones_that_are_saved(page, console, api):
    def limits():
        found = api.get("/workspaces/default/limits").json()
        return found["soft"], found["hard"]

    console.visit("workspace", workspace="default")
    console.open("Set limits")
    expect(page.get_by_label("Hard limit")).to_have_value("unlimited")
    console.confirm(soft=" 7000/h ")
    expect(console.toast).to_have_text("The limits of default are now: soft 7000/h, hard unlimited")
    assert limits() == ("7000/h", "unlimited")
    console.open("Reset")
    expect(console.dialog).to_contain_text("soft unlimited, hard unlimited")
    console.confirm()
    expect(console.button("Reset")).to_have_count(0)
    assert limits() == ("unlimited", "unlimited")


def test_retention_is_set_for_a_workspace_and_a_workflow_and_warns_of_deleting(page, console, api, workspace):
    def rules():
        found = api.get(f"/workspaces/{workspace}/retention").json()["rules"]
        return {rule["workflow"]: rule["seconds"] for rule in found if rule["workspace"]}

    console.visit("workspace", workspace=workspace)
    console.open("Set retention")
    page.get_by_label("Keep for").fill("400")
    expect(console.dialog.locator(".notice")).to_have_text("They will be kept for 400 days")
    console.confirm()
    expect(console.card("Retention")).to_contain_text("400 days")
    # On a phone it lies over the buttons.
    expect(console.toast).to_have_css("pointer-events", "none")

    console.visit("workflows", workspace=workspace, search="invoice")
    console.open("Retention")
    page.get_by_label("Unit").select_option("hours")
    console.confirm(amount="0.5")
    expect(console.dialog.get_by_role("alert")).to_contain_text("Nothing was changed")
    page.get_by_label("Keep for").fill("12")
    expect(console.dialog).to_contain_text("deleted within a minute, for good")
    console.confirm()
    expect(console.row("invoice")).to_contain_text("kept 12 hours")
    assert rules() == {None: 400 * 86_400, "invoice": 12 * 3600}

    console.act("Retention", amount="")
    expect(console.toast).to_have_text(f"Finished runs of invoice in {workspace} are kept for 400 days")
    assert rules() == {None: 400 * 86_400}


def test_only_a_key_that_may_manage_is_offered_what_deletes(console, api, shop_settings, workspace):
    reach(api, start(api, workspace, "echo", run_id="it"), "COMPLETED")
    for manage in (False, True):
        key = make_key(shop_settings, workspace, manage=manage)
        for name, parameters, sign, labels in (
            ("workspace", {}, "Kept for", ["Erase", "Set retention"]),
            ("workflows", {"search": "echo"}, "kept", ["Retention"]),
            ("run", {"id": "it"}, "Completed", ["Delete"]),
        ):
            console.visit(name, key, **parameters)
            expect(console.main).to_contain_text(sign)
            assert [console.button(label).count() for label in labels] == [manage] * len(labels)


def test_a_workspace_is_erased_once_its_name_is_typed_and_can_be_reopened(console, api, workspace):
    reach(api, path := start(api, workspace, "approval"), "WAITING")
    console.visit("workspace", workspace=workspace)
    console.act("Erase", confirm="acme")
    expect(console.dialog).to_contain_text(re.compile("It has 1 run now.*That is not the workspace's name"))
    assert not api.get(f"/workspaces/{workspace}/erasure").json()["closed"]
    console.confirm(confirm=f"{workspace} ")
    expect(console.main.get_by_role("heading", level=1)).to_have_text(f"{workspace} Closed")

    console.visit("runs", workspace=workspace)
    expect(console.main).to_contain_text(f"The workspace {workspace} is closed")
    console.visit("workspaces", search=workspace)
    console.card("Closed").get_by_role("link", name=workspace).click()
    expect(console.main).to_contain_text("Nothing of it is left")
    assert api.get(path).status_code == 404
    console.act("Reopen")
    expect(console.button("Erase")).to_be_visible()
    assert not api.get(f"/workspaces/{workspace}/erasure").json()["closed"]
