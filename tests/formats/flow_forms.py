"""The flow and the runs that the fixture of flows holds."""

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
