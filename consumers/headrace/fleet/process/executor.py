"""The parts that own and execute runs, wired together. A worker adds lanes; a quarantine process does not."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from headrace.broker.ports import Broker
from headrace.encryption import with_encryption
from headrace.engine.replay.execution import Execution
from headrace.engine.rules.capacity import Shares
from headrace.engine.rules.memory import Memory
from headrace.engine.rules.pace import Weights
from headrace.fleet.chores.progress import LOOK_SECONDS, note_progress
from headrace.fleet.chores.recovery import Recovery
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.effects.locks import LockManager
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.effects.outbox import Outbox
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.flows.actions import FlowActions
from headrace.fleet.runs.blockers import Blockers
from headrace.fleet.runs.claims import Claimer
from headrace.fleet.runs.direct import DirectRuns
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.flow_time import FlowTime
from headrace.fleet.runs.lane import Lane, MakeThreads
from headrace.fleet.runs.limits.limiter import Limiter
from headrace.fleet.runs.limits.queues import Queues
from headrace.fleet.runs.orphans import Orphans
from headrace.fleet.runs.output.commits import LogCommits
from headrace.fleet.runs.owned import MakeExecution, OwnedRuns
from headrace.fleet.runs.users_logs import follow_users_logs
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.runtime.supervision import Supervision
from headrace.fleet.runtime.tasks import Tasks, wait_for_event
from headrace.model.durations import DAY_MS
from headrace.model.runs import Stamps
from headrace.model.settings import Settings
from headrace.sdk.catalog import Catalog
from headrace.store.database import Database
from headrace.store.store import Store

_HAND_BACK_SECONDS = 3


class Executor:
    """Makes each part and gives it what it needs. Only this folder sees them all.

    A quarantine process names its `parent`. The kit and the simulation pass `make_execution` and `on_error`.
    In the kit no run `stays`, so that a test sees every wait as WAITING.
    """

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        database: Database,
        broker: Broker,
        lease: Lease,
        make_threads: MakeThreads,
        *,
        parent: str | None = None,
        log_completions: bool = False,
        stays: bool = True,
        make_execution: MakeExecution | None = None,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        follow_users_logs()
        self.settings = settings
        self.catalog = catalog
        database, broker = with_encryption(settings, database, broker, client=False)
        store = self.store = Store(database)
        self.broker = broker
        self.lease = lease
        self.monotonic = lease.monotonic
        self._resources: object = None
        # Whether a drain has ended with no head left in this worker's name.
        self.handed_back = False

        tasks = self.tasks = Tasks()
        metrics = self.metrics = Metrics()
        stamps = self.stamps = Stamps(lease.identity)
        share = self.share = ChoreShare()
        policy = self.policy = PolicyCache(store, settings.throttle)
        self.flows = FlowDirectory(store, policy, catalog)
        self.flow_actions = FlowActions(settings, catalog, store)
        self.supervision = Supervision(tasks, metrics, store.now, on_error)
        self.blockers = Blockers(self.monotonic)

        direct = self.direct = DirectRuns(store, catalog, lease, metrics, lambda: self.runs, lambda: self.claimer)
        dead_letters = self.dead_letters = DeadLetters(broker, metrics, settings.kafka.topic_prefix, policy)
        unattended = self.unattended = UnattendedMail(store, tasks, stamps, dead_letters)
        resumes = self.resumes = ResumeSender(
            store, broker, tasks, self.supervision, metrics, share, unattended.attend, direct
        )
        mail = self.mail_delivery = MailDelivery(
            store, tasks, stamps, lease, share, dead_letters, unattended, resumes, direct
        )
        features: set[str] = set()
        self.lock_manager = LockManager(store, tasks, stamps, share, mail, direct, features)
        outbox = Outbox(store, tasks, policy, resumes, mail, self.lock_manager, dead_letters, direct, self.flows)
        queues = Queues(store, tasks, lease, resumes, direct, settings.max_waiting_steps)
        self.limiter = Limiter(store, catalog, tasks, self.supervision, lease, stamps, share, queues, features)

        self.runs: OwnedRuns = OwnedRuns(
            Environment(
                tasks,
                metrics,
                lease,
                self.blockers,
                store.now,
                self.monotonic,
                lambda: self._resources,
                bool(parent),
                stays and not parent,
                catalog.hooks,
                LogCommits(store, tasks, lease, policy, features, round(settings.retention_days * DAY_MS)),
                self.limiter,
                self.flow_actions,
                FlowTime(tasks, self.monotonic),
            ),
            store,
            catalog,
            policy,
            outbox,
            mail,
            unattended,
            resumes,
            dead_letters,
            make_execution
            or partial(Execution, catalog, settings.delivery.max_attempts, public_url=settings.public_url),
            features,
            parker=parent or lease.identity,
            log_completions=log_completions,
        )
        self.claimer: Claimer = Claimer(store, lease, policy, self.runs, resumes)
        self.orphans = Orphans(store, catalog, self.runs, self.claimer)
        self.recovery = Recovery(store, lease, metrics, settings.delivery, self.runs, self.orphans)

        self._weights = Weights()
        self._shares = Shares(settings.lane_share, policy.is_tenant)
        self._memory = Memory(settings.max_in_flight_mb * 1_000_000, self._shares.of)
        self._make_threads = make_threads
        metrics.run_bytes.set_function(lambda: self._memory.used)

    def lane(self, name: str) -> Lane:
        shared = (self._weights, self._shares, self._memory)
        return Lane(self.settings, self.tasks, self.metrics, self.store.now, name, *shared, self._make_threads)

    async def start(self, resources: object) -> None:
        """Get ready to run steps with these resources. It waits for the heartbeat, which the caller keeps."""
        self._resources = resources
        await self.lease.renewed()
        await self.policy.refresh()
        await self.recovery.refresh_features()
        self.supervision.keep("chore", "own-runs", self.recovery.check_owned_runs, min(0.5, self.lease.beat_seconds))
        self.supervision.keep("chore", "progress", partial(note_progress, self.store, self.runs), LOOK_SECONDS)
        self.supervision.keep("chore", "clock", self.store.database.sync_clock, 30)

    def stop_starting(self) -> None:
        self.runs.stopping = self.lease.draining = True
        for run in list(self.runs.active.values()):
            run.stop()

    async def drain(self, seconds: float) -> None:
        """Record the steps that end in time, and hand everything back. In an outage, recovery does it later."""
        runs, store, owner = self.runs, self.store, self.lease.owner
        self.stop_starting()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.emptied()
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                for run in list(runs.active.values()):
                    run.hand_back()
                await self.emptied()
                runs.drained = True
                await store.heads.hand_back(owner)
                self.handed_back = True
                await self.limiter.settled()
                await self.resumes.settled()

    async def emptied(self) -> None:
        while self.runs.active or self.runs.arriving:
            await wait_for_event(self.runs.emptied, 0.1)
