"""One worker and one server with keys, shared by the modules of this package that land in one process."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.store.keys import Keys
from headrace.store.mongo import MongoDatabase
from tests.support.browser import Console, chromium, watched_page
from tests.support.fleet import Fleet
from tests.support.processes import changed
from tests.support.services import scratch_settings
from tests.support.web import serving

ALLOWED_ORIGIN = "https://app.example"


def in_thread(work):
    """Playwright keeps an event loop running in a test's own thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def with_keys(settings, use):
    async def session():
        database = MongoDatabase(settings, wait_out_outages=True)
        try:
            return await use(Keys(database))
        finally:
            await database.close()

    return in_thread(lambda: asyncio.run(session()))


def make_key(settings, workspace=None, **rights):
    return with_keys(settings, lambda keys: keys.create(workspace, **rights))[1]


@pytest.fixture(scope="package")
def shop_settings(services):
    with scratch_settings(services) as settings:
        yield settings


@pytest.fixture(scope="package")
def keys(shop_settings):
    """By workspace; the operator's is under None."""
    return {workspace: make_key(shop_settings, workspace) for workspace in (None, "acme", "a/b")}


@pytest.fixture(scope="package")
def shop_fleet(shop_settings, tmp_path_factory):
    with Fleet(shop_settings, tmp_path_factory.mktemp("shop")) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def server(shop_settings, keys, shop_fleet):
    worker = shop_fleet.start("tests.apps.narrator:app", ready=False, delivery__dead_after_seconds=10)
    with serving(changed(shop_settings, allowed_origins=[ALLOWED_ORIGIN]), shop_fleet.directory) as started:
        worker.wait_ready()
        yield started


@pytest.fixture(scope="package")
def api(server, keys):
    with server.client(keys[None]) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(params=["phone", pytest.param("desktop", marks=pytest.mark.slow)])
def page(browser, request):
    """Every test that asks for it runs at both widths. CI has time for one, and the narrow one breaks more easily."""
    with watched_page(browser, request.param) as opened:
        yield opened


@pytest.fixture
def console(page, server, keys):
    return Console(page, server.url, keys[None])


@pytest.fixture
def workspace():
    """A name that no other test has."""
    return f"w{os.urandom(4).hex()}"
