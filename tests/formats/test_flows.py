"""A published flow, its forms and its webhook, as the fixture has them."""

import asyncio

from headrace.client import webhooks
from headrace.client.connection import Connection
from headrace.model.hooks import digest_of
from tests.formats import fixture
from tests.formats.hook_forms import APP
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401


async def _flow_at(settings, url):
    connection = Connection.to(settings)
    try:
        return (await webhooks.find(connection, url.rpartition("/")[2])).flow
    finally:
        await connection.close()


def test_a_stored_flow_finishes_its_runs_and_keeps_its_address(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(path := fixture.DIRECTORY / "format-1-flows.jsonl"))
    client, here = tenant.client, {"workspace": tenant.name}
    (form,) = client.forms.list(assignee="amy", **here)
    assert (form.run_id, form.title) == ("open", "Pay 119.00?")
    client.forms.answer(form.url, {"tip": 1})
    fleet.start(APP, **SETTINGS)
    assert [tenant.run(each).result(90) for each in ("open", "answered")] == ["paid 120.00", "paid 119.10"]
    url = client.flows.webhook("approve", **here)
    assert digest_of(url[-32:]) in path.read_text() and asyncio.run(_flow_at(fleet.settings, url)) == "approve"
