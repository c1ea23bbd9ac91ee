"""A business-to-business order that lives for months, as one entity."""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, Field

import headrace

app = headrace.App()

Percent = Annotated[int, Field(ge=0, le=100)]
Stage = Literal["open", "in_work", "delivered"]


class Item(BaseModel):
    sku: str
    count: Annotated[int, Field(gt=0)]
    unit_price: Annotated[Decimal, Field(ge=0)]


class Summary(BaseModel):
    number: str
    stage: Stage
    items: list[Item]
    total: Decimal
    documents: list[str]


# A real shop's steps would call its other systems here, and pass them the idempotency key.


@app.step(timeout=30)
def register(customer: str) -> str:
    return f"SO-{headrace.current_step().idempotency_key[:8].upper()}"


@app.step(retry=headrace.Retry(max_attempts=10))
def send_confirmation(customer: str, number: str) -> None:
    print(f"{customer}: your order is {number}")


@app.step
def scan(name: str) -> None:
    if not name.lower().endswith(".pdf"):
        raise headrace.Fatal("documents must be PDF files")


@app.workflow
async def create_order(ctx: headrace.Context, customer: str) -> str:
    number = await ctx.step(register, customer)
    await ctx.step(send_confirmation, customer, number)
    return number


@app.workflow
async def file_document(ctx: headrace.Context, name: str) -> str:
    await ctx.step(scan, name)
    return f"{ctx.now():%Y-%m-%d}/{name}"


@app.entity
class Order(headrace.Entity):
    number: str = ""
    stage: Stage = "open"
    items: tuple[Item, ...] = ()
    discount: Percent = 0
    documents: tuple[str, ...] = ()

    async def run(self, ctx: headrace.Context, customer: str) -> None:
        self.number = await ctx.child(create_order, customer)

    @headrace.update
    async def add_item(self, ctx: headrace.Context, item: Item) -> Decimal:
        self._check_open()
        if any(each.sku == item.sku for each in self.items):
            raise headrace.Rejected(f"{item.sku} is already on the order")
        self.items += (item,)
        return self._total()

    @headrace.update
    async def delete_item(self, ctx: headrace.Context, sku: str) -> Decimal:
        self._check_open()
        if all(each.sku != sku for each in self.items):
            raise headrace.Rejected(f"{sku} is not on the order")
        self.items = tuple(each for each in self.items if each.sku != sku)
        return self._total()

    @headrace.update
    async def apply_discount(self, ctx: headrace.Context, percent: Percent) -> Decimal:
        self._check_open()
        self.discount = percent
        return self._total()

    @headrace.signal
    async def stage_changed(self, ctx: headrace.Context, stage: Literal["in_work", "delivered"]) -> None:
        self.stage = stage
        if stage == "delivered":
            ctx.finish(self.summary())

    @headrace.signal
    async def document_received(self, ctx: headrace.Context, name: str) -> None:
        self.documents += (await ctx.child(file_document, name),)

    @headrace.query
    def summary(self) -> Summary:
        items, documents = list(self.items), list(self.documents)
        return Summary(number=self.number, stage=self.stage, items=items, total=self._total(), documents=documents)

    def _check_open(self) -> None:
        if self.stage != "open":
            raise headrace.Rejected("the order is in work, and can no longer be changed")

    def _total(self) -> Decimal:
        gross = sum((item.count * item.unit_price for item in self.items), Decimal())
        return round(gross * (100 - self.discount) / 100, 2)
