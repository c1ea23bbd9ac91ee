"""Limits on steps over HTTP, and in a browser."""

from playwright.sync_api import expect

from tests.support.browser import Console, fits
from tests.support.web import reach, serving, start


def test_an_operator_sees_a_limit_and_lifts_it(fleet, page):
    worker = fleet.start("tests.apps.limited:app", ready=False)
    with serving(fleet.settings, fleet.directory) as server, server.client() as api:
        worker.wait_ready()
        reach(api, start(api, "<b>acme", "reporting", "account"), "COMPLETED")
        reach(api, waiting := start(api, "<b>acme", "reporting", "account"), "WAITING")
        assert api.get("/step-limits/one%2Fplace").json()["concurrency"] == 1
        assert api.get("/step-limits/none").status_code == 404
        for wrong in ({}, {"rate": "fast"}, {"concurrency": 0}, {"burst": 1}):
            assert api.patch("/step-limits/daily", json=wrong).status_code in (400, 422)

        console = Console(page, server.url)
        console.visit("overview")
        expect(console.main).to_contain_text("steps wait for their turn")
        console.visit("step-limits")
        console.main.get_by_role("link", name="daily").click()
        expect(console.card("Divisions")).to_contain_text("<b>acme")
        fits(page)
        console.act("Change", rate="2/d", concurrency="4")
        expect(console.toast).to_have_text("The limit daily is now: rate 2/d, concurrency 4")
        reach(api, waiting, "COMPLETED")
        console.act("Reset")
        expect(console.toast).to_have_text("The limit daily is now: rate 1/d, concurrency unlimited")
