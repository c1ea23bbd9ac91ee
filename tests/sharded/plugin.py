"""A pytest plugin that shards each test's scratch database before the test sees it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.store.sharding import apply_shards

# These are about a replica set itself: its status, or its profiler, which mongos does not have.
REPLICA_SET_ONLY = (
    "test_status_and_a_conflicting_index",
    "test_commands_are_durable_few_and_read_only_what_they_need",
    "test_no_query_scans_or_reads_far_more_than_it_gives",
    "test_finding_by_tag_reads_a_bounded_part_of_the_store",
)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if item.name in REPLICA_SET_ONLY])
    items[:] = [item for item in items if item.name not in REPLICA_SET_ONLY]


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    value = yield
    if fixturedef.argname in ("settings", "module_settings") and "services" in fixturedef.argnames:
        # This thread may have a running loop already, such as a browser driver's.
        with ThreadPoolExecutor(1) as thread:
            plans = thread.submit(asyncio.run, apply_shards(value)).result()
        assert all(len(plan.shards) == 2 for plan in plans), plans
    return value
