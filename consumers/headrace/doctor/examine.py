"""Takes the measurements. It only reads, and reports whatever it can while a service is down."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from typing import cast

import msgspec

from headrace.broker.kafka import KafkaBroker
from headrace.client.connection import Connection
from headrace.doctor import health
from headrace.doctor.bottleneck import drain_seconds, drains, find_bottleneck, queues_of
from headrace.doctor.facts import BacklogReading, Finding, Heartbeat, Report, Sample
from headrace.doctor.mongodb import judge_mongo
from headrace.doctor.stoppages import judge_silent, judge_stoppages
from headrace.doctor.stored import read_stored
from headrace.doctor.topics import judge_durability, judge_topics
from headrace.model.errors import ConfigError, Unavailable
from headrace.model.lag import GroupMember
from headrace.model.settings import Settings
from headrace.store.database_id import read_database_id
from headrace.store.mongo import MongoDatabase

_BEAT_POLL_SECONDS = 0.4
_REMEDIES = {
    "kafka": "Check kafka.bootstrap_servers, kafka.options and the network. `headrace stack up` starts a local one.",
    "mongodb": "Check mongo.uri, its user's rights and the network. `headrace stack up` starts a local one.",
}


async def examine(settings: Settings, seconds: float) -> Report:
    """Check Kafka, MongoDB and the workers, and report. If there is a backlog, it is watched for `seconds`."""
    async with AsyncExitStack() as closing:
        return await _Examination(settings, closing).report(seconds)


class _Examination:
    def __init__(self, settings: Settings, closing: AsyncExitStack) -> None:
        self._settings = settings
        self._closing = closing
        self._findings: list[Finding] = []
        self._broker: KafkaBroker | None = None
        self._stored: Connection | None = None
        # Workers whose heartbeats have lapsed, and that no other worker has declared dead.
        self._silent: list[Heartbeat] = []
        self._beats: dict[str, dict[int, Heartbeat]] = {}

    async def report(self, seconds: float) -> Report:
        await asyncio.gather(self._ask("kafka", self._connect_kafka()), self._ask("mongodb", self._connect_mongo()))
        first = last = await self._read()
        await self._ask("mongodb", self._listen(0))
        if self._broker and self._stored and queues_of(first):
            await self._ask("mongodb", self._listen(seconds))
            last = await self._read()
        workers = [list(beats.values()) for beats in self._beats.values()]
        await self._ask("kafka", self._check_groups(last))
        self._findings += health.judge_backlog(last)
        latest = [beats[-1] for beats in workers]
        self._findings += health.judge_workers(latest, self._settings)
        self._findings += judge_stoppages(latest, self._settings)
        findings = sorted(self._findings, key=lambda each: (("error", "warning", "ok").index(each.level), each.check))
        healthy = all(each.level != "error" for each in findings)
        if not (self._broker and self._stored):
            return Report(healthy, findings)
        sample = Sample(first, last, workers)
        queues = drains(sample)
        return Report(healthy, findings, queues, drain_seconds(queues), find_bottleneck(sample))

    async def _ask(self, service: str, request: Awaitable[None]) -> None:
        """Make a request of a service. One that fails is reported once, and not asked again."""
        try:
            await request
        except (Unavailable, ConfigError) as error:
            self._findings = [each for each in self._findings if (each.level, each.check) != ("ok", service)]
            self._findings.append(Finding("error", service, str(error), _REMEDIES[service]))
            if service == "kafka":
                self._broker = None
            else:
                self._stored = None

    async def _connect_kafka(self) -> None:
        self._broker = KafkaBroker(self._settings)
        self._closing.push_async_callback(self._broker.close)
        plans = await self._broker.plan_topics()
        self._findings += judge_topics(plans)
        self._findings.append(Finding("ok", "kafka", "Kafka answers."))
        self._findings += [
            Finding(each.level, "kafka", each.message, each.remedy) for each in await self._broker.version_weaknesses()
        ]
        state = await self._broker.cluster_state()
        self._findings += judge_durability(state, self._broker.weaknesses(state))
        if (factor := self._settings.kafka.replication_factor) is not None and factor < 3:
            message = f"kafka.replication_factor is {factor}, so losing one broker can lose acknowledged starts."
            self._findings.append(Finding("warning", "kafka", message, "Use 3 in production."))

    async def _connect_mongo(self) -> None:
        database = MongoDatabase(self._settings, wait_out_outages=False)
        self._closing.push_async_callback(database.close)
        status = await database.status()
        self._findings += judge_mongo(status)
        if status.topology != "standalone":
            # Only its store is used, so it serves while Kafka is down.
            self._stored = Connection(self._settings, database, cast(KafkaBroker, self._broker))

    async def _check_groups(self, reading: BacklogReading) -> None:
        if self._broker:
            members = await self._broker.members(list(dict.fromkeys(each.lane for each in reading.partitions)))
            self._findings += health.judge_groups(members, reading)
            if any(members.values()) and not self._beats:
                self._findings += judge_silent(self._silent)
            await self._ask("mongodb", self._check_strangers(members))

    async def _check_strangers(self, members: dict[str, list[GroupMember]]) -> None:
        if self._stored:
            self._findings += health.judge_strangers(members, await read_database_id(self._stored.store.database))

    async def _read(self) -> BacklogReading:
        reading = BacklogReading(time.monotonic())

        async def read_mongo() -> None:
            nonlocal reading
            if self._stored:
                reading = await read_stored(self._stored)

        async def read_kafka() -> None:
            nonlocal reading
            if self._broker:
                reading = msgspec.structs.replace(reading, partitions=await self._broker.lag())

        await self._ask("mongodb", read_mongo())
        await self._ask("kafka", read_kafka())
        return reading

    async def _listen(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._stored:
            store = self._stored.store
            beats = [msgspec.convert(document, Heartbeat) for document in await store.workers.all()]
            # A worker may freeze on its first run, before a heartbeat has told of its lanes.
            self._silent = [beat for beat in beats if beat.expires <= store.now() and beat.role != "quarantine"]
            for beat in beats:
                if beat.expires > store.now() and beat.lanes:
                    self._beats.setdefault(beat.id, {})[beat.expires] = beat
            if time.monotonic() >= until:
                return
            await asyncio.sleep(_BEAT_POLL_SECONDS)
