"""An order: reserve the stock, have a large one approved, and charge. A failure gives the stock back."""

import logging
from datetime import timedelta

import headrace
from shop import payments, services
from shop.models import Approved, Declined, Order, Receipt

NEEDS_APPROVAL_FROM = 1000
log = logging.getLogger(__name__)
app = headrace.App(lifespan=services.connect, on_failure="page_support")
app.include(payments.app)


@app.step
def reserve(count: int) -> None:
    step = headrace.current_step()
    step.resources.reservations[step.run_id] = count


@app.step
def release() -> None:
    step = headrace.current_step()
    step.resources.reservations.pop(step.run_id, None)


@app.step
def page(text: str) -> None:
    headrace.current_step().resources.pages.append(text)


@app.workflow
async def fulfil(ctx: headrace.Context, order: Order) -> Receipt | Declined:
    ctx.compensate(release)
    await ctx.options(label=f"reserve {order.sku}").step(reserve, order.count)
    if order.total >= NEEDS_APPROVAL_FROM:
        log.info("waiting for approval")
        ctx.set_phase("approval")
        decision = await ctx.wait_for_signal("decision", type=Approved | Declined, timeout=timedelta(days=3))
        if isinstance(decision, Declined):
            await ctx.step(release)
            return decision
    charge_id = await ctx.step(payments.charge, order.card_token, amount=order.total)
    return Receipt(charge_id=charge_id, total=order.total)


@app.workflow
async def page_support(ctx: headrace.Context, failed: headrace.FailedRun[Order]) -> None:
    await ctx.step(page, f"Order {failed.run_id} of {failed.input.sku} failed: {failed.error.code}")
