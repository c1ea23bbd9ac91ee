"""The shop on the kit, with no services, and with Sentry's events caught before they would be sent."""

import logging
from datetime import timedelta
from decimal import Decimal

import pytest
import sentry_sdk
from fastapi.testclient import TestClient
from pydantic import SecretStr
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport
from shop import orders, payments
from shop.api import api, get_client
from shop.services import CardRefused, Services

from headrace.testing import Kit

SMALL = {"sku": "tea", "count": 2, "unit_price": "4.50", "card_token": "tok_good"}
LARGE = SMALL | {"count": 500}


@pytest.fixture
def services():
    return Services()


@pytest.fixture
def kit(services):
    with Kit(orders.app, resources=services) as made:
        yield made


@pytest.fixture
def http(kit):
    api.dependency_overrides[get_client] = lambda: kit.async_client
    yield TestClient(api)
    api.dependency_overrides.clear()


@pytest.fixture(params=[[], [LoggingIntegration(event_level=logging.ERROR)]], ids=["as it comes", "with logging"])
def sentry_events(request):
    events = []

    class Kept(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    sentry_sdk.init(
        "http://key@127.0.0.1/1", transport=Kept, integrations=request.param, auto_enabling_integrations=False
    )
    yield events
    sentry_sdk.get_global_scope().set_client(None)


def test_a_small_order_is_charged_once_however_often_it_is_placed(http, services):
    for _ in range(2):
        http.put("/orders/17", json=SMALL)
    assert http.get("/orders/17").json()["total"] == "9.00"
    assert (list(services.charges.values()), services.reservations) == ([Decimal("9.00")], {"17": 2})


@pytest.mark.parametrize(("verdict", "charges"), [("approve", 1), ("decline", 0)])
def test_a_large_order_waits_for_a_decision(http, services, verdict, charges):
    http.put("/orders/17", json=LARGE)
    assert http.get("/orders/17").status_code == 409
    http.post(f"/orders/17/{verdict}", params={"by": "sales"})
    assert http.get("/orders/17").status_code == 200
    assert len(services.charges) == len(services.reservations) == charges


def test_an_order_that_nobody_approves_gives_its_stock_back(http, kit, services):
    http.put("/orders/17", json=LARGE)
    kit.skip(timedelta(days=4))
    assert (services.reservations, services.pages) == ({}, ["Order 17 of tea failed: WORKFLOW_ERROR"])


def test_a_refused_card_is_undone_paged_and_reported_to_sentry(http, services, sentry_events):
    http.put("/orders/17", json=SMALL | {"card_token": "stolen"})
    assert http.get("/orders/17").status_code == 402
    assert (services.reservations, services.pages) == ({}, ["Order 17 of tea failed: STEP_FAILED"])
    reported = [(each["exception"]["values"][-1]["type"], each["extra"]["run"]) for each in sentry_events]
    assert reported == [("CardRefused", "17"), ("StepFailed", "17")]


def test_the_charge_step_alone(kit):
    assert kit.call(payments.charge, SecretStr("tok_good"), amount=Decimal(1)).startswith("ch_")
    with pytest.raises(CardRefused):
        kit.call(payments.charge, SecretStr("stolen"), amount=Decimal(1))
