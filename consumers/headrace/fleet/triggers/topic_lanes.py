"""Users' own topics: each record becomes a start for every workflow that listens."""

import asyncio
import zlib
from collections.abc import Callable, Sequence

from msgspec import Raw
from msgspec.structs import replace

from headrace.broker.ports import Broker, Source
from headrace.engine.rules.matching import PartitionOrder, triggered_run_id
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.intake.arrivals import Arrival
from headrace.fleet.intake.reader import Work
from headrace.fleet.isolation.sandbox import Sandbox
from headrace.fleet.triggers.topic_source import ResolvingSource, TopicListener
from headrace.model import records
from headrace.model.errors import Unavailable
from headrace.model.messages import Start, message_id
from headrace.model.payloads import MAX_NAME_BYTES, types_of
from headrace.model.records import Record
from headrace.model.runs import Failure, scoped
from headrace.model.topics import user_lane
from headrace.sdk.catalog import Catalog
from headrace.sdk.triggers import OnTopic
from headrace.store.listeners import Beginning, settle_beginnings
from headrace.store.schema import grouped
from headrace.store.store import Store

_CLOCK_SKEW_MS = 600_000
# A beginning's offsets hold a digest of their topic's id, under a partition that no topic has.
_WHICH_TOPIC = -1


class TopicLane:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        monotonic: Callable[[], float],
        dead_letters: DeadLetters,
        sandbox: Sandbox,
        listeners: Sequence[TopicListener],
    ) -> None:
        self._store = store
        self._broker = broker
        self._monotonic = monotonic
        self._dead_letters = dead_letters
        self._sandbox = sandbox
        self._listeners = listeners
        self._topic = listeners[0].trigger.topic
        self._beginnings: dict[str, Beginning] = {}
        self._source: ResolvingSource | None = None
        self._order = PartitionOrder()
        self.name = user_lane(self._topic)
        self.has_functions = any(each.trigger.has_functions for each in listeners)
        # Whether the topic was there when the worker started.
        self.existed = False

    async def first_offsets(self) -> dict[int, int]:
        """Where the group starts on partitions that it has not committed: the earliest that any listener wants."""
        unread = None
        while unread is None:
            try:
                topic_id = await self._broker.topic_id(self.name)
                unread = await self._broker.unread(self.name)
            except Unavailable:
                await asyncio.sleep(1)
        self.existed = bool(unread)
        ends = {partition: span.stop for partition, span in unread.items()}
        digest = zlib.crc32((topic_id or "").encode())
        latest = ends | {_WHICH_TOPIC: digest} if topic_id else ends
        wanted = {
            each.workflow: Beginning(latest if each.trigger.start == "latest" else {}, self._store.now())
            for each in self._listeners
        }
        self._beginnings = {
            # All that is in a topic which was made again came after the workflow began to listen.
            workflow: each if each.offsets.get(_WHICH_TOPIC, digest) == digest else Beginning({}, each.at)
            for workflow, each in (await settle_beginnings(self._store.database, self._topic, wanted)).items()
        }
        stored = [each.offsets for each in self._beginnings.values()]
        firsts = {partition: min(offsets.get(partition, 0) for offsets in stored) for partition in ends}
        # An offset past the end is of an earlier topic of this name.
        return {partition: first for partition, first in firsts.items() if 0 < first <= ends[partition]}

    def hear_everything(self) -> None:
        """The topic was made again, so no listener's beginning lies in it."""
        self._beginnings = {workflow: Beginning({}, each.at) for workflow, each in self._beginnings.items()}

    def source(self, subscription: Source) -> Source:
        """Wrap a subscription so that it gives the stand-in records that `translate` expects."""
        self._source = ResolvingSource(self._monotonic, self._sandbox, subscription, self.name, self._listeners_of)
        return self._source

    async def translate(self, batch: Sequence[Record]) -> list[tuple[Record, Work]]:
        assert self._source is not None
        work: list[tuple[Record, Work]] = []
        named: list[Arrival] = []
        now = self._store.now()
        for stand_in in batch:
            for entry in self._source.entries_of(stand_in):
                (listener, value), record, workspace = entry.item, entry.record, entry.request.owner
                identity = entry.request.result
                if isinstance(why := identity or value, Failure):
                    names = {records.WORKFLOW: listener and listener.workflow, records.WORKSPACE: workspace}
                    headers = {header: name.encode() for header, name in names.items() if name}
                    work.append((stand_in, self._dead_letters.of_record(record, why, headers)))
                elif listener is not None and isinstance(value, bytes):
                    workflow, name = listener.workflow, identity and identity[1]
                    run_id = name or triggered_run_id(workflow, workspace, self._topic, message_id(record))
                    if order := self._order.headers(record, workspace, now):
                        record = replace(record, headers=(record.headers or {}) | order)
                    start = Start(
                        workspace=workspace,
                        workflow=workflow,
                        input=Raw(value),
                        types=types_of(value),
                        only_python=True,
                    )
                    arrival = Arrival(record, start, run_id, 1)
                    work.append((stand_in, arrival))
                    if name is not None:
                        named.append(arrival)
        if len(self._beginnings) > 1:
            await self._separate_run_ids(named)
        return work

    def _listeners_of(self, record: Record) -> list[TopicListener]:
        return [each for each in self._listeners if self._listens_to(each, record)]

    def _listens_to(self, listener: TopicListener, record: Record) -> bool:
        headers = record.headers or {}
        # A redriven record is for one workflow and has both headers. The first alone may come from the topic's own
        # producers.
        if records.WORKFLOW in headers and records.MESSAGE_ID in headers:
            return headers[records.WORKFLOW] == listener.workflow.encode()
        offsets, at = self._beginnings[listener.workflow]
        # A beginning that an earlier release stored may be of an earlier topic, so a recent timestamp counts too.
        return record.offset >= offsets.get(record.partition, 0) or record.timestamp_ms > at + _CLOCK_SKEW_MS

    async def _separate_run_ids(self, arrivals: Sequence[Arrival]) -> None:
        """Give each workflow a run when several name the same id: the first keeps it, and the rest add their name."""
        keys = [scoped(each.start.workspace, each.run_id) for each in arrivals]
        stored = await self._store.heads.peek(dict.fromkeys(keys), ("workflow", "workflow_was"))
        owners = {key: head.get("workflow_was", head["workflow"]) for key, head in stored.items()}
        for key, arrival in zip(keys, arrivals, strict=True):
            workspace, workflow = arrival.start.workspace, arrival.start.workflow
            if owners.setdefault(key, workflow) != workflow:
                arrival.run_id = f"{arrival.run_id}:{workflow}"
                if len(arrival.run_id.encode()) > MAX_NAME_BYTES:
                    arrival.run_id = triggered_run_id(workflow, workspace, self._topic, arrival.run_id)


def listeners_by_topic(catalog: Catalog) -> list[list[TopicListener]]:
    by_topic = grouped(
        (trigger.topic, TopicListener(workflow, position, trigger, definition.signature.takes_none))
        for workflow, definition in catalog.newest.items()
        for position, trigger in enumerate(definition.triggers)
        if isinstance(trigger, OnTopic)
    )
    return list(by_topic.values())
