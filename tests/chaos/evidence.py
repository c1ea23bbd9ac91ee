"""Waiting for the fleet to go quiet, and collecting what the checkers judge."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec
from confluent_kafka import Consumer, TopicPartition
from pymongo.errors import PyMongoError

from headrace.model import records
from headrace.model.journal import AnyEntry, decode_entries
from headrace.model.runs import OPEN
from headrace.model.topics import DEAD_LETTER

UNSETTLED = {"$or": [{"status": {"$in": list(OPEN)}}, *({name: {"$exists": True}} for name in ("owner", "due"))]}


class Start(msgspec.Struct, gc=False):
    """One start of one step, as the step itself wrote it in the ledger."""

    step: str = msgspec.field(name="event")
    run: str
    token: str
    after: str | None
    key: str
    owner: str
    epoch: int
    delivery: int
    attempt: int
    pid: int
    time: float


class Recorded(NamedTuple):
    """A journal entry, with the epoch of its page."""

    epoch: int
    entry: AnyEntry


@dataclass
class Evidence:
    runs: list
    heads: dict
    journal: dict
    starts: list
    tickets: list = field(default_factory=list)
    dead_letters: list = field(default_factory=list)
    # Owners whose runs the fleet took back, and those that the harness did kill or freeze.
    recovered: set = field(default_factory=set)
    harmed: set = field(default_factory=set)
    # Owners whose drains ran out of time.
    cut_short: set = field(default_factory=set)
    exit_codes: list = field(default_factory=list)
    killed_by_memory: int = 0
    max_attempts: int = 64

    @cached_property
    def steps(self):
        """Per run and step, its starts in the ledger's order."""
        steps = defaultdict(dict)
        for start in self.starts:
            steps[start.run].setdefault(start.step, []).append(start)
        return steps


def settle(database, load, patience_seconds=120):
    """Wait until every run has ended and been let go. False if there is no progress for that long."""
    least, progress_at = None, time.monotonic()
    while time.monotonic() - progress_at < patience_seconds:
        try:
            missing = max(0, load.heads - database.runs.count_documents({}))
            left = missing + database.runs.count_documents(UNSETTLED) + len(_tickets(database))
        except PyMongoError:
            left = least
        if left == 0:
            return True
        if left is not None and (least is None or left < least):
            least, progress_at = left, time.monotonic()
        time.sleep(1)
    return False


def _tickets(database):
    """A run that found its lock free has none, and is known only as the holder."""
    holders = [{"lock": lock["_id"], **holder} for lock in database.locks.find() for holder in lock.get("holders", ())]
    return [*database.tickets.find(), *(holder for holder in holders if "on_conflict" in holder)]


def gather(settings, database, fleet, load, **known):
    journal = defaultdict(list)
    for page in database.journal.find({"entries": {"$exists": True}}).sort("_id"):
        journal[page["_id"].rpartition("/")[0]] += [
            Recorded(page["epoch"], each) for each in decode_entries(page["entries"])
        ]
    ledger = fleet.ledger.path.read_bytes() if fleet.ledger.path.exists() else b""
    return Evidence(
        runs=load.runs(),
        heads={head["_id"]: head for head in database.runs.find()},
        journal=journal,
        starts=msgspec.json.Decoder(Start).decode_lines(ledger[: ledger.rfind(b"\n") + 1]),
        tickets=_tickets(database),
        dead_letters=_dead_letters(settings),
        recovered={event["worker"] for worker in fleet.workers for event in worker.events("worker.recovered")},
        exit_codes=[code for worker in fleet.workers for code in worker.exit_codes],
        max_attempts=settings.delivery.max_attempts,
        **known,
    )


def _dead_letters(settings):
    """The key of the run that each one is about."""
    prefix = settings.kafka.topic_prefix
    topic = prefix + DEAD_LETTER
    options = {"group.id": f"{prefix}checker", "enable.partition.eof": True, "enable.auto.commit": False}
    consumer = Consumer({"bootstrap.servers": settings.kafka.bootstrap_servers, "log_level": 0, **options})
    try:
        unread = set(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, 0) for partition in unread])
        keys = []
        while unread:
            message = consumer.poll(60)
            assert message is not None, f"Could not read the end of {topic}"
            if message.error():
                unread.discard(message.partition())
            else:
                headers = dict(message.headers() or ())
                keys.append("/".join(headers.get(name, b"?").decode() for name in (records.WORKSPACE, records.RUN_ID)))
        return keys
    finally:
        consumer.close()


def diagnose(database, evidence, keys):
    """All that is known about these runs."""
    return {
        "workers": list(database.workers.find()),
        "locks": list(database.locks.find().limit(200)),
        "tickets": evidence.tickets[:200],
        "runs": {
            key: {
                "head": evidence.heads.get(key),
                "journal": [f"epoch {epoch}: {entry!r}" for epoch, entry in evidence.journal.get(key, ())],
                "mail": list(database.mail.find({"_id": {"$gt": f"{key}/", "$lt": f"{key}0"}})),
                "ledger": [msgspec.to_builtins(each) for starts in evidence.steps[key].values() for each in starts],
            }
            for key in keys
        },
    }
