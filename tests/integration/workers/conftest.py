import pytest

from tests.integration.workers.rig import NO_DEATHS, Rig


@pytest.fixture
def rig(fleet):
    with Rig(fleet) as made:
        yield made


@pytest.fixture(scope="module")
def shared(module_fleet):
    """A rig for the whole file, with one worker running, which is `shared.replica`."""
    with Rig(module_fleet) as made:
        made.replica = made.worker(**NO_DEATHS, quarantine__memory_mb=200)
        yield made
