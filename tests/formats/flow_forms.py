"""The flows and the runs that the fixtures of flows hold."""

from datetime import UTC, datetime, timedelta

from tests.formats.hook_forms import APP
from tests.integration.fairness.tenant import PATIENT, reach
from tests.support import wait_for

_FLOW = """
name: approve
trigger: {webhook: {}}
input: {amount: {type: decimal}}
steps:
  - id: gross
    set: ${{ input.amount * 1.19 }}
  - id: review
    form:
      title: Pay ${{ steps.gross }}?
      assignee: amy
      fields: {tip: {type: decimal}}
      notify: [{set: "${{ form.url }}"}]
      timeout: 365000d
  - id: thanks
    flow: {name: thank, input: "${{ steps.gross + steps.review.tip }}"}
result: ${{ steps.thanks }}
"""
_SUB_PROCESS = {"name": "thank", "steps": [], "result": "paid ${{ input }}"}


def leave_a_flow_with_forms_and_a_webhook(fleet, tenant):
    worker, client = fleet.start(APP, public_url="https://example.com", **PATIENT), tenant.client
    here = {"workspace": tenant.name}
    for flow in (_SUB_PROCESS, _FLOW):
        client.flows.publish(flow, **here)
    client.flows.webhook("approve", **here)
    for run_id in ("done", "open", "answered"):
        run = client.start("approve", {"amount": "100"}, run_id=run_id, **here)
        (form,) = wait_for(lambda run=run: client.forms.list(run_id=run.id, **here), 90)
        reach(run, "WAITING")
        if run_id == "done":
            client.forms.answer(form.id, {"tip": 0}, **here)
            run.result(90)
    worker.kill()
    client.forms.answer(form.id, {"tip": "0.10"}, **here)


WORKSHEETS = {"worksheets": {"deals": {"workspace_field": "tenant"}}}
_COUNT = """
name: count
steps:
  - id: deal
    upsert_row: {worksheet: deals, where: {name: a}, add: {times: 1}, set: {price: "${{ decimal('0.10') }}"}}
result: ${{ string(steps.deal.price * steps.deal.times) }}
"""
_REMIND = """
name: remind
trigger:
  - row_date: {worksheet: deals, field: due}
  - row: {worksheet: deals, events: [updated], fields: [stage]}
steps: []
result: ${{ input.row_id }}
"""


def leave_a_receipt_and_a_flows_date(fleet, tenant):
    worker, client, database = fleet.start(APP, flows=WORKSHEETS, **PATIENT), tenant.client, tenant.database
    here = {"workspace": tenant.name}
    database.deals.insert_one({"_id": "dated", "tenant": tenant.name, "due": datetime(2999, 1, 1, tzinfo=UTC)})
    for flow in (_COUNT, _REMIND):
        client.flows.publish(flow, **here)
    wait_for(lambda: database.dates.find_one() and not database.flows.find_one({"look": {"$exists": True}}), 90)
    run = client.start("count", run_id="written", at=datetime.now(UTC) + timedelta(seconds=10), **here)
    unbegun = wait_for(database.runs.find_one)
    run.result(90)
    assert worker.terminate() == 0
    # As if the worker had died between the row's write and the journal's.
    database.runs.replace_one({}, unbegun)
    database.journal.delete_many({})
