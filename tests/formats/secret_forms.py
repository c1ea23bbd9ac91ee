"""The secret that the fixture of secrets holds."""

from headrace import Client
from tests.formats import fixture
from tests.support.processes import changed

VALUE = "not a secret, and for the fixture only"


def leave_a_secret(fleet, tenant):
    with Client(changed(fleet.settings, encryption=fixture.KEYS)) as client:
        client.secrets.set("billing", VALUE, hosts=["127.0.0.1", "*.example.com"], workspace=tenant.name)
