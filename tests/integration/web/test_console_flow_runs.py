"""A flow's secrets, webhook, form and path in a real browser, and the pages of starts that are merged."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.integration.web.conftest import make_key
from tests.integration.web.test_console_flows import MARKUP, node, publish
from tests.support.browser import Console, fits
from tests.support.fleet import Fleet
from tests.support.personal import new_key
from tests.support.processes import changed
from tests.support.services import scratch_settings
from tests.support.web import reach, run_path, serving, start

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-of-the-billing-service"
PUBLIC_URL = "https://headrace.example"
DEAL = """
name: invoice-won-deal
description: Asks a manager about large deals, and then sends the invoice.
trigger: {webhook: {}}
steps:
  - id: review
    if: input.amount > 10000
    form:
      title: Approve ${{ input.name }}?
      assignee: amy
      fields: {approved: {type: boolean}}
      timeout: 3d
      notify:
        - id: tell
          http: {method: POST, url: "http://HOST/mail", json: {link: "${{ form.url }}"}}
  - switch:
      - when: steps.review != null && !steps.review.approved
        steps: [{stop: {result: declined}}]
      - steps:
          - id: invoice
            http:
              method: POST
              url: http://HOST/invoices
              headers: {Authorization: "Bearer ${{ secrets.billing }}"}
              json: {gross: "${{ input.amount * 2 }}"}
            retry: {max_attempts: 5}
  - for_each:
      items: [1, 0, 4]
      steps: [{id: share, set: "${{ 100 / item }}", continue_on_error: true}]
on_failure: [{sleep: 1s}]
result: ${{ steps.invoice.json.gross }}
"""


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.authorizations.append(self.headers["authorization"])
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def service():
    with HTTPServer(("127.0.0.1", 0), Echo) as listening:
        listening.authorizations = []
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.fixture(scope="module")
def site(services, tmp_path_factory):
    with scratch_settings(services) as plain:
        flows = {"allow_networks": ["127.0.0.1/32"]}
        settings = changed(plain, encryption={"keys": [new_key()]}, flows=flows, public_url=PUBLIC_URL)
        key = make_key(settings)
        with Fleet(settings, tmp_path_factory.mktemp("flows")) as fleet:
            worker = fleet.start("tests.apps.bursts:app", ready=False)
            with serving(settings, fleet.directory) as server, server.client(key) as api:
                worker.wait_ready()
                yield settings, server, api, key


def test_a_secret_a_webhook_and_a_form_serve_a_run_whose_path_gives_none_away(page, site, service, workspace):
    settings, server, api, _ = site
    console, host = (
        Console(page, server.url, make_key(settings, workspace, manage=True)),
        f"127.0.0.1:{service.server_port}",
    )
    console.visit("secrets")
    console.act("New secret", name="billing", value="old value", hosts=f"{host}, api.example.com")
    expect(console.rows).to_contain_text(host)
    console.act("Replace", value=f" {SECRET} ")
    expect(console.dialog).to_have_count(0)

    publish(api, workspace, DEAL.replace("HOST", host))
    page.get_by_role("navigation", name="Flows").get_by_role("link", name="Flows").click()
    expect(console.row("invoice-won-deal")).to_contain_text("Webhook")
    page.get_by_role("link", name="invoice-won-deal").click()
    address = console.card("Webhook").locator("pre")
    old = address.text_content()
    console.act("Renew")
    expect(address).not_to_have_text(old)
    assert fits(page)

    def call(url):
        return httpx.post(
            url.replace(f"{PUBLIC_URL}/", server.url), json={"name": MARKUP, "amount": 20_000}, trust_env=False
        )

    assert call(old).status_code == 404
    run_id = call(address.text_content()).json()["run_id"]
    console.visit("forms", assignee="amy")
    expect(console.rows).to_contain_text(f"Approve {MARKUP}?")
    link = console.rows.get_by_role("link", name="Open").get_attribute("href")
    console.rows.get_by_role("link", name=run_id).click()
    expect(node(console, "tell").locator(".badge")).to_have_text("Done")
    expect(node(console, "review").locator(".badge")).to_have_text("In progress")
    expect(console.card("Open forms").get_by_role("link", name="Open")).to_have_attribute("href", link)
    path, token = f"{run_path(workspace, run_id)}/path", link.rpartition("/")[2]
    with server.client(make_key(settings, workspace)) as plain:
        assert token in api.get(path).text
        assert token not in plain.get(path).raise_for_status().text

    httpx.post(link.replace(f"{PUBLIC_URL}/", server.url), json={"approved": True}, trust_env=False).raise_for_status()
    expect(node(console, "share").locator(".badge")).to_have_text(["Done ×2", "Failed ×1"])  # noqa: RUF001
    node(console, "invoice").locator("summary").click()
    expect(node(console, "invoice")).to_contain_text('"Authorization": "Bearer ${{ secrets.billing }}"')
    expect(console.span("by link")).to_contain_text('{"approved":true}')
    assert service.authorizations == [None, f"Bearer {SECRET}"]
    assert SECRET not in page.content()
    assert fits(page)
    console.visit("secrets")
    console.act("Delete")
    expect(console.main).to_contain_text("has no secrets")


def test_a_start_in_a_batch_is_not_held_and_once_merged_shows_its_run(page, site, workspace):
    _, server, api, key = site
    console, edit = Console(page, server.url, key), {"row": "a", "value": 1}
    reach(api, start(api, workspace, "export", edit, run_id="first"), "NOT_STARTED")
    console.visit("run", workspace=workspace, id="first")
    expect(page.locator("h1 .badge")).to_have_text("Batching")
    assert "Held" not in console.main.inner_text()
    for _ in range(3):
        start(api, workspace, "export", edit)
    expect(page.locator("h1 .badge")).to_have_text("Merged")
    expect(console.main.locator(".notice .badge")).to_have_text("Completed")
    expect(console.card("Timeline")).to_have_count(0)
