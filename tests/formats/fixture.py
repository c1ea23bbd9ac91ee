"""A fleet's stored documents and unread messages, as one file."""

import asyncio
import base64
from pathlib import Path

from bson import json_util
from pymongo import MongoClient

from headrace.broker.kafka import KafkaBroker
from headrace.model.controls import FOREVER
from headrace.model.records import Outgoing, Position
from headrace.model.topics import LANES
from headrace.store.schema import COLLECTIONS, LAPSING, grouped
from tests.support.processes import ROOT

APP = "tests.formats.app:app"
LARGE_VALUE = "x" * 900_000
WORKSPACE = "acme"
EVENT_TIME_MS = 1_700_000_000_000
KEYS = {"keys": [base64.b64encode(b"not a secret, and for tests only").decode()]}
STREAM_TOKEN = "not-a-secret-and-for-tests-only".ljust(43, "0")
_ANY_BYTES = "surrogateescape"
DIRECTORY = Path(__file__).parent


def shortcut_forms(database):
    """Whether a lock has a holder with no ticket, and whether a meter has a lease."""
    found = (
        database.locks.find_one({"holders.on_conflict": "queue"}),
        database.meters.find_one({"leases.0": {"$exists": True}}),
    )
    return tuple(map(bool, found))


def save(settings, path):
    with MongoClient(settings.mongo.uri) as mongo:
        database = mongo[settings.mongo.database]
        passing = {name for name, each in COLLECTIONS.items() if not each.in_fixtures}
        names = sorted(set(database.list_collection_names()) - passing)
        lines = [{"collection": name, "document": each} for name in names for each in database[name].find().sort("_id")]
    # Tracebacks name the folder that the fixture was made in.
    for page in (line["document"] for line in lines if "entries" in line["document"]):
        page["entries"] = page["entries"].replace(bytes(ROOT), b"/app")
    lines += asyncio.run(_unread(settings))
    path.write_text("".join(json_util.dumps(line) + "\n" for line in lines))


def read(path):
    return [json_util.loads(line) for line in path.read_text().splitlines()]


def restore(settings, lines):
    """Dedupe ids and answers would have expired by now, so their time is extended."""
    with MongoClient(settings.mongo.uri) as mongo:
        stored = grouped((line["collection"], line["document"]) for line in lines if "collection" in line)
        for name, documents in stored.items():
            extended = [
                each | {"expires": FOREVER} if name in LAPSING and "expires" in each else each for each in documents
            ]
            mongo[settings.mongo.database][name].insert_many(extended)
    asyncio.run(_send(settings, [line for line in lines if "lane" in line]))


async def _unread(settings):
    broker, lines = KafkaBroker(settings), []
    for lane in LANES:
        unread = await broker.unread(lane)
        async for record in broker.records(lane):
            if record.offset in unread[record.partition]:
                headers = {name: value.decode() for name, value in (record.headers or {}).items()}
                lines.append(
                    {
                        "lane": lane,
                        "key": record.key.decode(),
                        "value": record.value.decode(errors=_ANY_BYTES),
                        "headers": headers,
                    }
                )
    await broker.close()
    return lines


async def _send(settings, lines):
    broker = KafkaBroker(settings)
    await broker.ensure_topics()
    for line in lines:
        headers = {name: value.encode() for name, value in line["headers"].items()}
        (sent,) = await broker.send(
            [Outgoing(line["lane"], line["key"].encode(), line["value"].encode(errors=_ANY_BYTES), headers or None)]
        )
        assert isinstance(sent, Position), sent
    await broker.close()
