"""A published flow, its forms and its webhook, as the fixture has them."""

import asyncio

from headrace.client import webhooks
from headrace.client.connection import Connection
from headrace.model.hooks import digest_of
from headrace.store.worksheets import RECEIPTS
from tests.formats import fixture
from tests.formats.flow_forms import WORKSHEETS
from tests.formats.hook_forms import APP
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.support import wait_for


async def _flow_at(settings, url):
    connection = Connection.to(settings)
    try:
        return (await webhooks.find(connection, url.rpartition("/")[2])).flow
    finally:
        await connection.close()


def test_a_stored_flow_finishes_its_runs_and_keeps_its_address(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(path := fixture.DIRECTORY / "format-1-flows.jsonl"))
    client, here = tenant.client, {"workspace": tenant.name}
    # A fixture has no indexes, until a worker makes them.
    fleet.start(APP, **SETTINGS)
    (form,) = client.forms.list(assignee="amy", **here)
    assert (form.run_id, form.title) == ("open", "Pay 119.00?")
    client.forms.answer(form.url, {"tip": 1})
    assert [tenant.run(each).result(90) for each in ("open", "answered")] == ["paid 120.00", "paid 119.10"]
    url = client.flows.webhook("approve", **here)
    assert digest_of(url[-32:]) in path.read_text() and asyncio.run(_flow_at(fleet.settings, url)) == "approve"


def test_a_stored_receipt_stops_a_second_write_and_stored_row_triggers_fire(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-flow-rows.jsonl"))
    database = tenant.database
    # They would have expired by now.
    assert database[RECEIPTS].update_many({}, {"$unset": {"expires": ""}}).modified_count
    # As when the day has come.
    assert database.dates.update_many({"due": {"$exists": True}}, {"$set": {"due": 1}}).matched_count == 1
    fleet.start(APP, flows=WORKSHEETS, **SETTINGS)
    tenant.client.rows.changed("deals", "edited", "updated", {"stage": 2}, before={"stage": 1}, workspace=tenant.name)
    assert tenant.run("written").result(90) == "0.10"
    assert database.deals.find_one({"name": "a"})["times"] == 1
    wait_for(lambda: tenant.count("COMPLETED") == 3)
    reminded = [tenant.run(head["run_id"]).result() for head in database.runs.find({"workflow": "remind"})]
    assert sorted(reminded) == ["dated", "edited"]
