import asyncio

import pytest
import uvloop
from confluent_kafka.admin import AdminClient

from tests.integration.broker.lab import Lab


@pytest.fixture
def admin(settings):
    return AdminClient({"bootstrap.servers": settings.kafka.bootstrap_servers, "log_level": 0})


@pytest.fixture
def run(settings):
    """Runs `scenario(lab)` on uvloop with the topics in place. Overrides apply to every broker that it connects."""

    async def main(scenario, overrides):
        async with Lab(settings, **overrides) as lab, asyncio.timeout(150):
            await lab.broker.ensure_topics()
            await scenario(lab)

    return lambda scenario, **overrides: uvloop.run(main(scenario, overrides))
