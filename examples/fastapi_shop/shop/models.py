"""What the API takes and gives, and what the workflows pass around."""

from dataclasses import dataclass
from decimal import Decimal

from pydantic import BaseModel, Field, SecretStr


class Order(BaseModel):
    sku: str
    count: int = Field(gt=0)
    unit_price: Decimal = Field(gt=0)
    card_token: SecretStr

    @property
    def total(self) -> Decimal:
        return self.count * self.unit_price


@dataclass
class Approved:
    by: str


@dataclass
class Declined:
    by: str


class Receipt(BaseModel):
    charge_id: str
    total: Decimal
