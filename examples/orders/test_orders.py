"""The order's whole life, with no Kafka and no MongoDB."""

from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
from orders import Order, app, register, send_confirmation

import headrace
from headrace.testing import Kit

BOLTS = {"sku": "bolt", "count": 100, "unit_price": "0.25"}
NUTS = {"sku": "nut", "count": 50, "unit_price": "0.10"}


@pytest.fixture
def kit():
    with Kit(app, start=datetime(2030, 1, 1, tzinfo=UTC)) as kit:
        kit.replace(register, lambda customer: "SO-1")
        yield kit


@pytest.fixture
def order(kit):
    return kit.client.start(Order, "acme")


def test_each_change_answers_with_the_new_total(order):
    assert order.update("add_item", BOLTS) == "25.00"
    assert order.update("add_item", NUTS) == "30.00"
    assert order.update("apply_discount", 10) == "27.00"
    assert order.update("delete_item", "bolt") == "4.50"
    assert order.query("summary")["items"] == [NUTS]


@pytest.mark.parametrize(("name", "argument"), [("add_item", NUTS), ("delete_item", "bolt"), ("apply_discount", 5)])
def test_changes_are_refused_once_it_is_in_work(order, name, argument):
    order.update("add_item", BOLTS)
    order.signal("stage_changed", "in_work")
    with pytest.raises(headrace.Rejected, match="in work"):
        order.update(name, argument)
    assert order.query("summary")["total"] == "25.00"


def test_an_impossible_discount_is_answered_with_its_cause(order):
    with pytest.raises(headrace.RunFailed, match="less than or equal to 100"):
        order.update("apply_discount", 120)


def test_documents_come_at_any_time_over_months(kit):
    kit.signal("order-17", "document_received", "quote.pdf")
    kit.signal("order-17", "document_received", "customs.pdf", after=timedelta(days=90))
    kit.signal("order-17", "stage_changed", "delivered", after=timedelta(days=200))
    summary = kit.client.start(Order, "acme", run_id="order-17").result()
    assert summary["documents"] == ["2030-01-01/quote.pdf", "2030-04-01/customs.pdf"]


def test_a_bad_document_is_a_dead_letter_and_the_order_goes_on(kit, order):
    order.signal("document_received", "macro.xls")
    assert [letter.message for letter in kit.dead_letters] == ["documents must be PDF files"]
    assert order.update("add_item", BOLTS) == "25.00"


def test_changes_wait_until_the_order_is_created(kit):
    mailer = Mock(side_effect=[ConnectionError, ConnectionError, None])
    kit.replace(send_confirmation, mailer)
    order = kit.client.start(Order, "acme")
    assert order.state() is None
    order.update("add_item", BOLTS)
    assert (mailer.call_count, order.state()["number"]) == (3, "SO-1")
