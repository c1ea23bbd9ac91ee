"""What a worker finds wrong with a real Kafka: refusals, weak topics, an old version, and another app on its topics.

Each check is a chore, so a lasting fault reaches the log, the readiness probe and `doctor` as any other does.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from headrace.broker.kafka import KafkaBroker
from headrace.fleet.runtime.supervision import Supervision
from headrace.model.durability import unwritable
from headrace.model.errors import ConfigError, Unavailable
from headrace.model.lag import SHARED_REMEDY, strangers
from headrace.model.logs import log
from headrace.model.settings import Settings
from headrace.store.database_id import settle_database_id
from headrace.store.store import Store

_REST_SECONDS = 1
# Under the `consumer` protocol, a member hears nothing of a newcomer that takes none of its partitions.
_MEMBERS_SECONDS = 60


class KafkaChecks:
    def __init__(
        self,
        settings: Settings,
        broker: KafkaBroker,
        store: Store,
        supervision: Supervision,
        monotonic: Callable[[], float],
        lane: str,
    ) -> None:
        """`lane` is one that this worker reads."""
        self._settings = settings
        self._broker = broker
        self._store = store
        self._supervision = supervision
        self._monotonic = monotonic
        self._lane = lane
        self._database_id = ""
        self._audited = False
        self._rebalances = 0
        self._look_at = 0.0
        self._shared: str | None = None
        self._send_timeouts = 0
        self._unwritable: str | None = None

    async def start(self) -> None:
        """Call it before any lane joins its group. It waits out an outage."""
        if self._settings.kafka.group_protocol == "consumer":
            await self._require_protocol()
        self._database_id = await settle_database_id(self._store.database, self._settings.mongo.database)
        self._broker.join_as(self._database_id)
        self._supervision.keep("chore", "kafka", self._report_refusal, _REST_SECONDS)
        self._supervision.keep("chore", "topics", self._check_topics, _REST_SECONDS)

    def why_not_ready(self, otherwise: str | None) -> str | None:
        """Put Kafka's side of it before the worker's own reason, or beside it."""
        if why := self._broker.refusal or self._shared or self._unwritable:
            return why
        return f"{otherwise}: {silence}" if otherwise and (silence := self._broker.silence) else otherwise

    async def _require_protocol(self) -> None:
        """A member whose broker lacks the protocol would wait for ever, and be told nothing."""
        found = None
        while found is None:
            try:
                found = await self._broker.version_weaknesses()
            except Unavailable:
                await asyncio.sleep(_REST_SECONDS)
        if errors := [each for each in found if each.level == "error"]:
            raise ConfigError(f"{errors[0].message} {errors[0].remedy}")

    async def _report_refusal(self) -> None:
        if refusal := self._broker.refusal:
            raise ConfigError(refusal)

    async def _check_topics(self) -> None:
        # An outage and a refusal are reported already.
        with suppress(Unavailable, ConfigError):
            await self._find_strangers()
            await self._audit()
            await self._explain_timeouts()
        if fault := self._shared or self._unwritable:
            raise ConfigError(fault)

    async def _explain_timeouts(self) -> None:
        """The client retries a write that has too few copies in sync until it times out, and never says so."""
        if self._broker.send_timeouts != self._send_timeouts or self._unwritable:
            self._send_timeouts = self._broker.send_timeouts
            self._unwritable = unwritable(await self._broker.cluster_state())

    async def _audit(self) -> None:
        if not self._audited:
            broker = self._broker
            for each in [*await broker.version_weaknesses(), *broker.weaknesses(await broker.cluster_state())]:
                log.warning("kafka_at_risk", cause=each.message, remedy=each.remedy)
            self._audited = True

    async def _find_strangers(self) -> None:
        rebalances = self._broker.rebalances
        if rebalances != self._rebalances or self._monotonic() >= self._look_at or self._shared:
            self._rebalances, self._look_at = rebalances, self._monotonic() + _MEMBERS_SECONDS
            members = await self._broker.members([self._lane])
            found = strangers(members[self._lane], self._database_id)
            self._shared = found and f"{found} {SHARED_REMEDY}"
