"""The console while Kafka, MongoDB or every worker is away. It has a fleet of its own, to break."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import wait_for
from tests.support.browser import Console
from tests.support.proxy import KafkaProxy, MongoProxy
from tests.support.web import reach, serving, start

APP = "tests.apps.back_office:app"


def live_worker(fleet):
    return next((each for each in fleet.workers if each.alive), None) or fleet.start(APP)


@pytest.fixture(scope="module")
def proxies(module_settings):
    with KafkaProxy(module_settings) as kafka, MongoProxy(kafka.settings) as mongo:
        yield kafka, mongo


@pytest.fixture(scope="module")
def own_server(proxies, module_fleet):
    with serving(proxies[1].settings, module_fleet.directory) as started:
        yield started


@pytest.fixture
def api(own_server):
    with own_server.client() as client:
        yield client


@pytest.fixture
def console(page, own_server):
    return Console(page, own_server.url)


@pytest.fixture
def worker(module_fleet):
    return live_worker(module_fleet)


@pytest.mark.slow
def test_a_signal_that_is_sent_again_while_kafka_stalls_arrives_once(console, api, worker, proxies, workspace):
    reach(api, path := start(api, workspace, "collect", run_id="it"), "WAITING")
    console.visit("run", workspace=workspace, id="it")
    console.act("Signal", payload="1")
    expect(console.span("received")).to_have_count(1)
    console.open("Signal")
    proxies[0].stall()
    console.confirm(payload="2")
    expect(console.dialog.get_by_role("alert")).to_contain_text(re.compile("It may have taken effect.*Kafka"))
    proxies[0].restore()
    expect(console.span("received")).to_have_count(2)
    console.confirm()
    expect(console.toast).to_contain_text("payload 2")
    console.act("Signal", payload="null")
    assert reach(api, path, "COMPLETED")["result"] == [1, 2]


@pytest.mark.slow
def test_figures_look_old_while_mongodb_is_away(console, worker, proxies):
    console.visit("overview")
    expect(console.main).to_contain_text("nothing is unread")
    proxies[1].cut()
    expect(console.warning).to_contain_text(re.compile("Out of date.*MongoDB"))
    expect(console.warning).to_be_in_viewport(ratio=1)
    proxies[1].restore()
    expect(console.warning).to_be_empty()


@pytest.fixture(scope="module")
def deserted(module_fleet, own_server):
    """Leaves a held run, and no worker."""
    worker = live_worker(module_fleet)
    with own_server.client() as api:
        api.patch("/limits/tight", json={"soft": "1/d"}).raise_for_status()
        wait_for(lambda: start(api, "tight", "echo") and api.get("/lag").json()["held"], interval=0.2)
    assert worker.terminate() == 0


def test_the_overview_says_that_no_worker_runs_when_only_held_runs_wait(console, deserted):
    console.visit("overview")
    expect(console.main.locator(".notice")).to_contain_text(re.compile(r"No worker is running.*\d held run"))


@pytest.mark.slow
def test_a_crash_is_shown_as_a_delivery_and_not_as_an_attempt(console, api, worker, module_fleet, workspace):
    path = start(api, workspace, "fragile", run_id="it")
    worker.wait()
    module_fleet.start(APP)
    reach(api, path, "COMPLETED")
    console.visit("run", workspace=workspace, id="it")
    expect(console.span("crash")).to_contain_text(re.compile("its worker died.*delivery 2 follows"))
    expect(console.span("step · completed")).not_to_contain_text("attempt")
