"""Payments are an app of their own, which the shop includes."""

from decimal import Decimal

from pydantic import SecretStr

import headrace

app = headrace.App()


@app.step(retry=headrace.Retry(max_attempts=2), timeout=10)
def charge(token: SecretStr, *, amount: Decimal) -> str:
    step = headrace.current_step()
    return step.resources.charge(token.get_secret_value(), amount, step.idempotency_key)
