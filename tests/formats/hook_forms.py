"""The run that the fixture of hooks holds."""

from tests.integration.fairness.tenant import PATIENT, reach
from tests.support import wait_for

APP = "tests.formats.hook_app:app"


def token_of(tenant, run):
    return wait_for(lambda: tenant.client.hooks.list(run.id, workspace=tenant.name), 90)[0].token


def leave_a_hook(fleet, tenant):
    worker, hooks = fleet.start(APP, public_url="https://example.com", **PATIENT), tenant.client.hooks
    token = token_of(tenant, run := tenant.start("hooked", run_id="hooked"))
    hooks.send(token, {"n": 1}, id="read")
    wait_for(lambda: run.timeline()[-1].kind == "callback")
    reach(run, "WAITING")
    worker.kill()
    hooks.forward(token, b"n=2", {"content-type": "application/x-www-form-urlencoded", "x-signature": "s"}, id="unread")
