"""Helpers for tests. Apps that workers load import this too, so it stays light."""

from tests.support.ledger import Ledger, record
from tests.support.waiting import wait_for, wait_for_async

__all__ = ["Ledger", "record", "wait_for", "wait_for_async"]
