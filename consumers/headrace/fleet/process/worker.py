"""A worker: its lanes and its chores. It knows nothing of threads, signals or processes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

from headrace.broker.ports import Source
from headrace.fleet.chores import rotation
from headrace.fleet.chores.declarations import LOOK_SECONDS, Declarations
from headrace.fleet.chores.erasures import ErasureFinisher
from headrace.fleet.chores.groups import GroupCloser
from headrace.fleet.chores.polling import ChorePoller
from headrace.fleet.chores.retention import Retention
from headrace.fleet.chores.schedules import ScheduleTicker
from headrace.fleet.chores.throttle import ThrottleReleaser
from headrace.fleet.effects.merges import Merger
from headrace.fleet.effects.resumes import POLL_SECONDS
from headrace.fleet.intake.admission import Admitter
from headrace.fleet.intake.flows import FlowStarts
from headrace.fleet.intake.grouping import Grouping
from headrace.fleet.intake.lane_source import RereadSource
from headrace.fleet.intake.queries import Queries, QuerySource
from headrace.fleet.intake.reader import Intake, Suspects
from headrace.fleet.intake.ungrouped import GroupFinder
from headrace.fleet.isolation.sandbox import Sandbox
from headrace.fleet.process.executor import Executor
from headrace.fleet.process.flow_checks import has_app, join_flows
from headrace.fleet.process.health import Health
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runtime.supervision import SupervisedTask
from headrace.fleet.triggers import flow_dates
from headrace.fleet.triggers.date_firing import DateFirer
from headrace.fleet.triggers.date_writer import DateWriter
from headrace.fleet.triggers.row_lanes import RowLanes
from headrace.fleet.triggers.topic_lanes import TopicLane, listeners_by_topic
from headrace.model import topics
from headrace.model.logs import log
from headrace.model.runs import Head
from headrace.store.chores import Chore
from headrace.store.database import Document
from headrace.store.schema import grouped

WorkerRole = Literal["all", "consumer", "router"]
# Past this commit time, lanes take fewer runs in proportion.
_SLOW_COMMIT_SECONDS = 0.5
_FEWEST_SLOTS = 10
# In an outage, a drain gives up on returning its leased tokens.
_RETURN_SECONDS = 3


class Worker:
    def __init__(self, executor: Executor, role: WorkerRole, suspects: Suspects, sandbox: Sandbox) -> None:
        self.executor = executor
        store, catalog, settings = executor.store, executor.catalog, executor.settings
        self.role = role
        self.sources: dict[str, Source] = {}
        self._suspects = suspects
        self._sandbox = sandbox
        executor.flow_actions.evaluator.sandbox = sandbox
        tasks, supervision, metrics, share = executor.tasks, executor.supervision, executor.metrics, executor.share
        self._merger = Merger(
            store,
            executor.policy,
            executor.stamps,
            metrics,
            share,
            executor.unattended,
            catalog.known_name,
            lambda starts: self._admitter.admit_merged(starts),
        )
        self._closer = GroupCloser(store, tasks, supervision, share, self._merger, settings.max_waiting_starts)
        self._finder = GroupFinder(
            store, executor.flows, tasks, supervision, metrics, share, sandbox, self._closer, executor.unattended
        )
        self._admitter: Admitter = Admitter(
            store,
            catalog,
            executor.policy,
            executor.lease,
            executor.stamps,
            executor.metrics,
            settings.delivery.max_attempts,
            executor.resumes,
            executor.unattended,
            executor.runs,
            executor.dead_letters,
            self._releaser(),
            Grouping(store, executor.flows, executor.policy, sandbox, self._closer, executor.runs.features),
            FlowStarts(executor.flows, executor.policy),
        )
        self._queries = Queries(store, catalog, executor.tasks, executor.monotonic, sandbox)
        self._intakes: dict[str, Intake] = {}
        self._rows = RowLanes(
            settings,
            catalog,
            executor.broker,
            executor.metrics,
            store.now,
            executor.monotonic,
            executor.dead_letters,
            sandbox,
            executor.runs.features,
            executor.policy,
            DateWriter(store, executor.stamps, executor.runs.features, settings.max_pending_dates),
            executor.flows,
        )
        self._dates = DateFirer(
            store,
            executor.broker,
            metrics,
            executor.stamps,
            share,
            executor.policy,
            executor.dead_letters,
            self._rows.index.is_retired,
            executor.flows,
        )
        self._flow_dates = flow_dates.FlowDates(
            store,
            executor.broker,
            tasks,
            executor.stamps,
            share,
            executor.policy,
            executor.flows,
            executor.flow_actions.rows,
        )
        # Each lane's task, with the lock that it holds while a batch is half stored.
        self._readers: list[tuple[asyncio.Lock, SupervisedTask]] = []
        self._lanes: list[Lane] = []
        self._health = Health(
            executor.supervision, store.now, settings.delivery.stall_seconds, self.sources, self._lanes
        )
        user_lanes = (
            TopicLane(store, executor.broker, executor.monotonic, executor.dead_letters, sandbox, listeners)
            for listeners in listeners_by_topic(catalog)
        )
        self._topics = [each for each in user_lanes if self.serves(each.name)]
        keys = settings.encryption.keys
        self._rotation = rotation.KeyRotation(store, executor.share, keys) if keys else None
        # How to stop each chore.
        self._chores: list[Callable[[], object]] = [self._closer.stop, self._finder.stop]
        self._started = False

    @property
    def ready(self) -> bool:
        return self.why_not_ready() is None

    def why_not_ready(self) -> str | None:
        """A user's topic that did not exist at the start has no group to join yet, and is not waited for."""
        if not self._started:
            return "it is starting or draining"
        awaited = {each.name for each in self._topics if not each.existed}
        for name, source in list(self.sources.items()):
            if not source.joined and name not in awaited:
                return f"lane {topics.label(name)} has not joined its group"
        return next(self._health.reasons_not_ready(), None)

    def why_unhealthy(self) -> str | None:
        return next(self._health.reasons_to_restart(), None) if self._started else None

    def serves(self, lane: str) -> bool:
        role = next((topic.role for topic in topics.TOPICS if topic.name == lane), "consumer")
        return self.role in ("all", role)

    async def start(self, resources: object, before_joining: Callable[[], Awaitable[None]] | None = None) -> None:
        """Open the lanes and start the chores. It waits out an outage of either service."""
        executor = self.executor
        if self._needs_sandbox():
            self._chores.append(executor.tasks.spawn(self._sandbox.open()).cancel)
        await asyncio.gather(executor.store.prepare(), executor.broker.ensure_topics())
        if self._rotation is not None:
            await self._rotation.refuse_older_workers()
        await join_flows(executor.store, executor.catalog, executor.settings)
        declarations = Declarations(executor.store, executor.catalog, executor.policy, executor.lease, executor.stamps)
        await asyncio.gather(declarations.publish(), executor.limiter.declare())
        await executor.start(resources)
        if before_joining is not None:
            await before_joining()
        for name in filter(self.serves, (*topics.RUN_LANES, topics.CONTROL)):
            self._open_lane(name)
        for name in filter(self.serves, topics.ROW_LANES):
            source, busy = self._reread(name, self._rows.source(name, self.subscribe(name))), asyncio.Lock()
            self._keep_reading(name, source, busy, partial(self._rows.serve, source, name, busy))
        executor.share.follow(self.sources.get(topics.CONTROL))
        for topic in self._topics:
            self._open_lane(topic.name, topic, await topic.first_offsets())
        if self.serves(topics.CONTROL):
            schedules = ScheduleTicker(
                executor.store,
                executor.broker,
                executor.catalog,
                executor.metrics,
                executor.stamps,
                executor.policy.is_erased,
            )
            await schedules.start()
            self._keep_doing("schedules", schedules.tick, POLL_SECONDS)
        self._keep_doing("declarations", declarations.look, LOOK_SECONDS)
        self._start_chores()
        self._started = True

    async def drain(self) -> None:
        """Stop intake first, so that other replicas get the partitions while steps here are ending."""
        executor = self.executor
        self._started = False
        executor.share.follow(None)
        deadline = executor.monotonic() + executor.settings.drain_seconds
        self.executor.stop_starting()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(1.0, min(5.0, executor.settings.drain_seconds))):
                await asyncio.gather(*(_stop_when_free(busy, reader) for busy, reader in self._readers))
        for stop in (*self._chores, *(reader.stop for _, reader in self._readers)):
            stop()
        closing = asyncio.gather(self._return_leases(), *(source.close() for source in self.sources.values()))
        await self.executor.drain(max(0.0, deadline - executor.monotonic()))
        await closing
        await asyncio.gather(self._sandbox.close(), self.executor.flow_actions.close())

    async def close(self) -> None:
        for lane in self._lanes:
            lane.threads.resize(0)
        await asyncio.gather(self._sandbox.close(), self.executor.flow_actions.close())

    def lane(self, name: str) -> Lane:
        return next(lane for lane in self._lanes if lane.name == name)

    async def _return_leases(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_RETURN_SECONDS):
                await self.executor.store.meters.return_leases(self.executor.stamps, every=True)

    def about(self) -> Document:
        """What the heartbeat tells `doctor`. It is called from the heartbeat's thread."""
        about = {"role": self.role, "commit_seconds": self.executor.runs.commit_seconds, **self._health.report()}
        about["retention_days"] = self.executor.settings.retention_days
        about["has_app"] = has_app(self.executor.catalog)
        return about | ({"master_keys": self._rotation.fingerprints} if self._rotation else {})

    def subscribe(
        self,
        name: str,
        lane: Lane | None = None,
        first_offsets: Mapping[int, int] | None = None,
        on_replaced: Callable[[], None] | None = None,
    ) -> Source:
        executor = self.executor
        label = topics.label(name)
        executor.metrics.lost.labels(label)

        def assigned() -> None:
            count = len(self.sources[name].partitions)
            executor.metrics.partitions.labels(label).set(count)
            if lane is not None:
                lane.follow_partitions(count)

        def lost(partition: int, count: int) -> None:
            executor.metrics.lost.labels(label).inc(count)
            log.error("lane.messages_lost", lane=label, partition=partition, count=count)

        self.sources[name] = executor.broker.subscribe(
            name, on_assignment=assigned, on_loss=lost, first_offsets=first_offsets, on_replaced=on_replaced
        )
        return self.sources[name]

    def _needs_sandbox(self) -> bool:
        """A query that comes on the Router lane is rare, and may wait for the sandbox to start."""
        has_queries = any(each.is_entity and each.shape.has_queries for each in self.executor.catalog.newest.values())
        has_functions = self._rows.index.has_functions or any(each.has_functions for each in self._topics)
        return has_functions or bool(self.executor.catalog.grouped) or (has_queries and self.serves(topics.CONTROL))

    def _open_lane(
        self, name: str, topic: TopicLane | None = None, first_offsets: Mapping[int, int] | None = None
    ) -> None:
        lane = None if name == topics.CONTROL else self.executor.lane(topics.label(name))
        suspects = self._suspects if name == topics.ROUTER else None
        queries = QuerySource(
            self._queries, self.subscribe(name, lane, first_offsets, topic.hear_everything if topic else None)
        )
        source = self._reread(name, topic.source(queries) if topic else queries)
        executor = self.executor
        intake = self._intakes[name] = Intake(
            executor.store,
            executor.catalog,
            executor.policy,
            executor.metrics,
            executor.mail_delivery,
            executor.claimer,
            self._admitter,
            executor.dead_letters,
            queries.answer,
            source,
            lane,
            suspects,
            topic.translate if topic else None,
        )
        if lane is not None:
            self._lanes.append(lane)
            if topic is None:
                executor.direct.serve(lane)
                executor.orphans.serve(lane, suspects.offer if suspects else None)
        self._keep_reading(name, source, intake.storing, intake.run)

    def _reread(self, name: str, source: Source) -> RereadSource:
        return RereadSource(source, partial(self.executor.supervision.worked, topics.label(name)))

    def _keep_reading(
        self, name: str, source: RereadSource, busy: asyncio.Lock, read: Callable[[], Awaitable[None]]
    ) -> None:
        async def start() -> None:
            source.rewind()
            await read()

        self._readers.append((busy, self.executor.supervision.keep("lane", topics.label(name), start)))

    def _keep_doing(self, name: str, chore: Callable[[], Awaitable[None]], rest_seconds: float = 0) -> None:
        self._chores.append(self.executor.supervision.keep("chore", name, chore, rest_seconds).stop)

    def _start_chores(self) -> None:
        executor = self.executor
        self._keep_doing("recovery", executor.recovery.recover_dead_workers, executor.lease.beat_seconds)
        self._keep_doing("parked-runs", self._claim_parked, 2)
        self._keep_doing("pacing", self._pace, 1)
        self._keep_doing("token-leases", partial(executor.store.meters.return_leases, executor.stamps), POLL_SECONDS)
        if self.serves(topics.CONTROL):
            poller = ChorePoller(
                executor.store,
                executor.tasks,
                executor.supervision,
                {
                    Chore.DUE_RUNS: executor.resumes.poll,
                    Chore.SENT_RESUMES: executor.resumes.sweep,
                    Chore.HELD_RUNS: self._releaser().release,
                    Chore.DUE_MAIL: executor.mail_delivery.deliver_due,
                    Chore.DUE_DATES: self._dates.poll,
                    Chore.DUE_LOCKS: executor.lock_manager.visit_due,
                    Chore.DUE_STEP_LIMITS: executor.limiter.visit_due,
                    Chore.DUE_GROUPS: self._closer.poll,
                    Chore.UNGROUPED_STARTS: self._finder.poll,
                    Chore.ABANDONED_CLOSINGS: self._merger.finish_abandoned,
                },
            )
            self._keep_doing("polling", partial(poller.look, POLL_SECONDS))
            self._keep_doing("flow-dates", self._flow_dates.look, flow_dates.LOOK_SECONDS)
            self._chores += poller.stop, self._flow_dates.stop
            store, policy, share = executor.store, executor.policy, executor.share
            lanes = [*(topic.name for topic in topics.TOPICS), *(topic.name for topic in self._topics)]
            retention = Retention(store, executor.broker, policy, share, executor.settings.retention_days, lanes)
            self._keep_doing("expiry", retention.expire, 5)
            self._keep_doing(
                "erasures", ErasureFinisher(store, policy, share, executor.flow_actions.rows.forget).look, 5
            )
            if self._rotation is not None:
                self._keep_doing("key-rotation", self._rotation.rewrap, rotation.LOOK_SECONDS)

    def _releaser(self) -> ThrottleReleaser:
        executor = self.executor
        return ThrottleReleaser(
            executor.store, executor.policy, executor.stamps, executor.metrics, executor.share, executor.resumes
        )

    async def _claim_parked(self) -> None:
        executor = self.executor
        versions = executor.catalog.versions
        for workflow in await executor.store.heads.parked_workflows(versions).all():
            heads = await executor.store.heads.parked(
                workflow, versions[workflow], self._intakes, executor.lease.identity
            )
            await self._offer_parked(heads)
        if executor.flows.has_any:
            await self._offer_parked(await executor.store.heads.parked_flows(self._intakes, executor.lease.identity))

    async def _offer_parked(self, heads: list[Head]) -> None:
        for lane, parked in grouped((head.lane, head) for head in heads).items():
            await self._intakes[lane].offer_parked(parked)

    async def _pace(self) -> None:
        """When MongoDB is the limit, more runs in flight only make each of them slower."""
        runs, most = self.executor.runs, self.executor.settings.max_in_flight
        if not runs.active:
            runs.commit_seconds /= 2
        slots = min(most, max(_FEWEST_SLOTS, round(most * _SLOW_COMMIT_SECONDS / max(runs.commit_seconds, 1e-3))))
        for lane in self._lanes:
            lane.capacity.slots = slots


async def _stop_when_free(busy: asyncio.Lock, reader: SupervisedTask) -> None:
    async with busy:
        reader.stop()
