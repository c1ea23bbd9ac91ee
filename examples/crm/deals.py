"""The CRM: it edits and prints the deals in MongoDB, and knows nothing of flows."""

import argparse
import os
import sys
from decimal import Decimal
from typing import Any

from bson import Decimal128
from pymongo import MongoClient


def money(text: str) -> Decimal128:
    try:
        return Decimal128(Decimal(text).quantize(Decimal("0.01")))
    except ArithmeticError:
        raise argparse.ArgumentTypeError("write it like 1200.50") from None


parser = argparse.ArgumentParser(description=__doc__)
commands = parser.add_subparsers(dest="command", required=True)
add = commands.add_parser("add")
add.add_argument("tenant")
add.add_argument("deal")
add.add_argument("amount", type=money)
commands.add_parser("win").add_argument("deal")
commands.add_parser("list")
given = parser.parse_args()

if not (uri := os.environ.get("HEADRACE_MONGO__URI")):
    sys.exit('Run this first, to find MongoDB: eval "$(headrace stack env)"')

with MongoClient[Any](uri) as mongo:
    # To keep the example small, the deals are in Headrace's own database.
    deals = mongo.headrace.deals
    if given.command == "add":
        row = {"tenant": given.tenant, "amount": given.amount, "stage": "open"}
        deals.replace_one({"_id": given.deal}, row, upsert=True)
    elif given.command == "win":
        if not deals.update_one({"_id": given.deal}, {"$set": {"stage": "won"}}).matched_count:
            sys.exit(f"There is no deal named {given.deal}")
    else:
        for deal in deals.find({}, {"_cause": False}).sort("tenant"):
            print(deal.pop("_id"), *(f"{field}={value}" for field, value in deal.items()), sep="  ")
