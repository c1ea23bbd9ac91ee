"""Seeing the limits on steps, and changing them while the fleet runs."""

import asyncio
import builtins
from dataclasses import dataclass, replace
from datetime import datetime

from headrace.client.connection import Connection
from headrace.client.description import as_datetime
from headrace.model.durations import UNLIMITED, parse_rate
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.payloads import check_name
from headrace.model.step_limits import TERMS_KEPT_MS, Division, Per, StoredLimit, check_concurrency, period_ms
from headrace.store.counts import CAP

_DIVISIONS_READ = 1000
_DIVISIONS_SHOWN = 50


class UnknownLimit(Refused):
    """No worker has declared a limit of that name."""


@dataclass(frozen=True)
class StepLimitDivision:
    # Each is None unless the limit is divided by it. Only a hash of a key is stored.
    workspace: str | None
    key_hash: str | None
    # The permits that workers hold, which are mostly of executing steps; and the starts in the last period.
    in_use: int
    started: int
    waiting: int
    paused_until: datetime | None


@dataclass(frozen=True)
class StepLimit:
    name: str
    steps: list[str]
    per: Per
    keyed: bool
    # What holds for each division, with None for no bound; and what the code says.
    rate: str | None
    concurrency: int | None
    declared_rate: str | None
    declared_concurrency: int | None
    # Whether an operator's value stands in place of the code's.
    custom: bool
    # Over all its divisions. The first three count up to 1,000 of them.
    in_use: int
    started: int
    paused: int
    waiting: int
    # The 50 busiest of those. Lists leave them out.
    divisions: list[StepLimitDivision]


class AsyncStepLimits:
    """The limits that steps name. A worker declares those of its code when it starts."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def list(self) -> builtins.list[StepLimit]:
        """List the limits by name."""
        return [await self._describe(each, 0) for each in await self._all()]

    async def show(self, name: str) -> StepLimit:
        """Describe a limit and its busiest divisions. Raises Refused if there is none of that name."""
        return await self._describe(await self._get(name), _DIVISIONS_SHOWN)

    async def set(self, name: str, *, rate: str | None = None, concurrency: int | str | None = None) -> StepLimit:
        """Put these in place of the code's values, until `reset`. "unlimited" lifts one, and None leaves it."""
        values: dict[str, str | int | None] = {}
        try:
            if rate is not None:
                values["rate"] = str(parse_rate(rate) or UNLIMITED)
            if isinstance(concurrency, str) and concurrency.strip().lower() == UNLIMITED:
                values["concurrency"] = 0
            elif concurrency is not None:
                check_concurrency(concurrency)
                values["concurrency"] = concurrency
        except ValueError as error:
            raise BadInput(Code.INVALID_INPUT, str(error)) from None
        if not values:
            raise BadInput(Code.INVALID_INPUT, "give a rate, a concurrency or both")
        return await self._override(name, values)

    async def reset(self, name: str) -> StepLimit:
        """Give a limit the code's values again."""
        return await self._override(name, {"rate": None, "concurrency": None})

    async def _override(self, name: str, values: dict[str, str | int | None]) -> StepLimit:
        store = self._connection.store
        await self._get(name)
        await self._connection.prepare()
        await store.step_limits.override(name, values)
        # By then, every worker has read the change.
        at = store.now() + TERMS_KEPT_MS
        await store.step_limits.look_again(name, self._connection.stamps.next(at), at)
        return await self.show(name)

    async def _all(self) -> builtins.list[StoredLimit]:
        store = self._connection.store
        return (await asyncio.gather(store.step_limits.all(), store.database.sync_clock()))[0]

    async def _get(self, name: str) -> StoredLimit:
        check_name(name, "the limit's name")
        limits = {each.name: each for each in await self._all()}
        if name not in limits:
            known = f"there are: {', '.join(limits)}" if limits else "a worker declares its limits when it starts"
            raise UnknownLimit(f"No step has a limit named {name}; {known}")
        return limits[name]

    async def _describe(self, limit: StoredLimit, shown: int) -> StepLimit:
        store, terms, code = self._connection.store, limit.terms, limit.declared
        stored, waiting = await asyncio.gather(
            store.step_limits.divisions(limit.name, _DIVISIONS_READ), store.step_tickets.count(CAP, limit=limit.name)
        )
        pairs = [(each, _usage(each, period_ms(terms), store.now())) for each in stored]
        pairs.sort(key=lambda pair: (not pair[0].queued, not pair[1].paused_until, -pair[1].in_use - pair[1].started))
        divisions = [
            replace(usage, waiting=await store.step_tickets.count(CAP, division=each.id)) if each.queued else usage
            for each, usage in pairs[:shown]
        ]
        return StepLimit(
            limit.name,
            list(code.steps),
            code.per,
            code.keyed,
            str(terms.rate) if terms.rate else None,
            terms.concurrency,
            code.rate,
            code.concurrency,
            limit.rate is not None or limit.concurrency is not None,
            sum(usage.in_use for _, usage in pairs),
            sum(usage.started for _, usage in pairs),
            sum(usage.paused_until is not None for _, usage in pairs),
            waiting,
            divisions,
        )


def _usage(division: Division, period_ms: int, now: int) -> StepLimitDivision:
    return StepLimitDivision(
        division.workspace,
        division.id.rpartition("/")[2] or None,
        sum(share.places for share in division.shares),
        sum(count for at, count in division.starts if at + period_ms > now),
        0,
        as_datetime(division.paused_until if division.paused_until > now else None),
    )
