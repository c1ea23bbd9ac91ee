"""A pytest plugin that shards each test's scratch database before the test sees it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.store.sharding import apply_shards


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    value = yield
    if fixturedef.argname in ("settings", "module_settings") and "services" in fixturedef.argnames:
        # This thread may have a running loop already, such as a browser driver's.
        with ThreadPoolExecutor(1) as thread:
            plans = thread.submit(asyncio.run, apply_shards(value)).result()
        assert all(len(plan.shards) == 2 for plan in plans), plans
    return value
