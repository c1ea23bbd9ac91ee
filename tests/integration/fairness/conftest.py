import pytest

from tests.integration.fairness.tenant import APP, PATIENT, tenants


@pytest.fixture(scope="module")
def replicas():
    return 1


@pytest.fixture(scope="module")
def new_tenant(module_fleet, replicas):
    module_fleet.start_many(replicas, APP, **PATIENT)
    with tenants(module_fleet) as make:
        yield make


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()
