"""What an effect may ask of its own worker, to reach a run without a trip through Kafka."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Protocol

from headrace.model.letters import Letter
from headrace.model.runs import Head
from headrace.store.heads import Stored


class LocalRuns(Protocol):
    """Every offer may be declined. The caller then takes the stored way, which is always right."""

    def has(self, key: str) -> bool:
        """Whether the run is in this worker's memory, or on its way there."""

    def notice_mail(self, key: str, count: int) -> None:
        """Tell a run that this worker owns of its new mail count."""

    def notice_letter(self, key: str) -> int | None:
        """Have a run in memory read its inbox. Returns its epoch, or None if it will not."""

    def hand(self, key: str, letter: Letter) -> asyncio.Future[bool] | None:
        """Offer a run in memory a child's result or a lock's grant.

        None if it declines. The future says whether the outcome reached the run's journal.
        """

    async def insert_children(self, children: Sequence[Head], wanted: Collection[str]) -> Stored:
        """Store new heads that are due. Those of the `wanted` keys are born owned, and begun, if there is room."""

    async def claim(
        self, heads: Sequence[Head], *, asked: Collection[str] = (), forced: Collection[str] = ()
    ) -> Collection[str]:
        """Claim those that there is room for, and return their keys.

        `asked` are the keys that have an update. `forced` have a forced cancel: they need no slot and no turn.
        """

    def may_claim(self, lane: str) -> bool:
        """Whether this worker reads that lane, and nothing is queued there."""
