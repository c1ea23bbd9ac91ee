"""Edit an order in MongoDB, as any program might, and print it. It knows nothing of workflows."""

import argparse
import json
import os
from typing import Any

from pymongo import MongoClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("id")
parser.add_argument("--status")
parser.add_argument("--total", type=float)
fields = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
order = {"_id": fields.pop("id")}

with MongoClient[Any](os.environ["HEADRACE_MONGO__URI"]) as mongo:
    orders = mongo[os.environ.get("SHOP_DATABASE", "shop")].orders
    if fields:
        orders.update_one(order, {"$set": fields}, upsert=True)
    print(json.dumps(orders.find_one(order), default=str))
