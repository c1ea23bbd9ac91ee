"""Workspaces' limits, and what is left of them."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from headrace.client.connection import Connection
from headrace.client.description import as_datetime
from headrace.client.results import Page, check_limit, check_search, from_cursor, to_cursor
from headrace.engine.rules.admission import Policy
from headrace.model.controls import DEFAULTS, Control, limits_id
from headrace.model.durations import UNLIMITED, parse_rate
from headrace.model.errors import BadInput, Code
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.meters import hard_meter, soft_meter
from headrace.model.payloads import check_name
from headrace.model.runs import unescape
from headrace.store.listing import Listing
from headrace.store.names import NAMES_AT_ONCE, holds

Sort = Literal["name", "held"]


@dataclass(frozen=True)
class WorkspaceLimits:
    """A workspace's limits, what is left of them, and how many of its runs are held."""

    workspace: str
    # A rate such as `100/min`, or `unlimited`, in which case what is left is None.
    soft: str
    soft_left: int | None
    hard: str
    hard_left: int | None
    hard_resets: datetime | None
    held: int
    # Whether an operator set either; otherwise they are the fleet's.
    custom: bool
    # What a reset would give it.
    fleet_soft: str
    fleet_hard: str


class LimitOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._store = connection.store

    async def show(self, workspace: str) -> WorkspaceLimits:
        check_name(workspace, "`workspace`")
        return (await self._describe([workspace]))[0]

    async def set(self, workspace: str, *, soft: str | None = None, hard: str | None = None) -> WorkspaceLimits:
        """Give a workspace limits of its own. A limit that is not given stays as it is."""
        given = {name: _rate(name, text) for name, text in (("soft", soft), ("hard", hard)) if text is not None}
        if not given:
            raise BadInput(Code.INVALID_INPUT, "give a soft limit, a hard limit or both")
        if workspace == DEFAULT_WORKSPACE:
            # It is exempt from the fleet's limits until it has one of its own, which would turn the other on.
            policy = await read_policy(self._connection, [limits_id(workspace)])
            own = policy.controls.get(limits_id(workspace))
            if not (policy.defaults.limits_default_workspace or (own and (own.soft or own.hard))):
                given = {"soft": UNLIMITED, "hard": UNLIMITED} | given
        return await self._change(workspace, dict(given))

    async def reset(self, workspace: str) -> WorkspaceLimits:
        """Give a workspace the fleet's limits again. What has been used stays used."""
        return await self._change(workspace, {"soft": None, "hard": None})

    async def _change(self, workspace: str, fields: dict[str, str | None]) -> WorkspaceLimits:
        check_name(workspace, "`workspace`")
        await self._connection.prepare(workspace)
        await self._store.controls.set({limits_id(workspace): fields})
        return await self.show(workspace)

    async def _describe(self, workspaces: Sequence[str]) -> Sequence[WorkspaceLimits]:
        policy = await read_policy(self._connection, map(limits_id, workspaces))
        now, rates = self._store.now(), {name: policy.limits(name) for name in workspaces}
        softs = {name: soft_meter(name, soft) for name, (soft, _) in rates.items() if soft}
        hards = {name: hard_meter(name, hard, now) for name, (_, hard) in rates.items() if hard}
        seen, held = await asyncio.gather(
            self._store.meters.look([*softs.values(), *hards.values()]), self._held(workspaces)
        )
        described, fleet = [], Policy(policy.defaults)
        for name in workspaces:
            soft, hard, own = softs.get(name), hards.get(name), policy.controls.get(limits_id(name))
            fleet_soft, fleet_hard = fleet.limits(name)
            described.append(
                WorkspaceLimits(
                    workspace=name,
                    soft=str(soft.rate) if soft else UNLIMITED,
                    soft_left=seen.left[soft] if soft else None,
                    hard=str(hard.rate) if hard else UNLIMITED,
                    hard_left=seen.left[hard] if hard else None,
                    hard_resets=as_datetime((hard.period_start or 0) + hard.rate.period_seconds * 1000)
                    if hard
                    else None,
                    held=held[name],
                    custom=bool(own and (own.soft or own.hard)),
                    fleet_soft=str(fleet_soft or UNLIMITED),
                    fleet_hard=str(fleet_hard or UNLIMITED),
                )
            )
        return described

    async def _held(self, workspaces: Sequence[str]) -> Counter[str]:
        holding = set(workspaces)
        # Where there are few queues, they show which workspaces need no count.
        if len(queues := await self._store.held.names().first()) < NAMES_AT_ONCE:
            holding &= set(map(_workspace_of, queues))
        counts = await asyncio.gather(*map(self._connection.counts.held, holding))
        return Counter(dict(zip(holding, counts, strict=True)))

    async def _named(self, search: str | None, after: str, limit: int) -> Sequence[str]:
        stored, limited = await asyncio.gather(
            Listing(self._store.database).workspaces().search(search, limit, after),
            self._store.controls.limited_workspaces(after, limit, search),
        )
        return sorted({*stored, *limited})[:limit]

    async def _by_held(self, search: str | None, cursor: str | None, limit: int) -> Page[WorkspaceLimits]:
        """The workspaces that have held runs are ranked, which takes a count of each. The others follow by name."""
        place = re.fullmatch(r"([0-9]{1,15})/(.+)", from_cursor(cursor or ""), re.DOTALL)
        if cursor and place is None:
            raise BadInput(Code.INVALID_INPUT, "`cursor` is not one that an earlier page with this `sort` gave")
        holding = {_workspace_of(queue) async for queues in self._store.held.pages() for queue in queues}
        held = +await self._held([name for name in holding if holds(name, search)])
        ranked = sorted((-count, name) for name, count in held.items())
        if place:
            ranked = [each for each in ranked if each > (-int(place[1]), place[2])]
        if len(ranked) <= limit:
            after = place[2] if place and not int(place[1]) else ""
            others = await self._named(search, after, limit + 1 + len(held))
            ranked += [(0, name) for name in others if name not in held]
        following = to_cursor(f"{-ranked[limit - 1][0]}/{ranked[limit - 1][1]}") if len(ranked) > limit else None
        return Page([*await self._describe([name for _, name in ranked[:limit]])], following)

    async def list(
        self, *, search: str | None = None, sort: Sort = "name", limit: int = 100, cursor: str | None = None
    ) -> Page[WorkspaceLimits]:
        """Every workspace that has a stored run or limits of its own: by name, or those with most held runs first."""
        check_limit(limit)
        check_search(search)
        if sort == "held":
            return await self._by_held(search, cursor, limit)
        if sort != "name":
            raise BadInput(Code.INVALID_INPUT, "`sort` must be name or held")
        names = await self._named(search, from_cursor(cursor or ""), limit + 1)
        following = to_cursor(names[limit - 1]) if len(names) > limit else None
        return Page([*await self._describe(names[:limit])], following)


async def read_policy(connection: Connection, control_ids: Iterable[str]) -> Policy:
    """Read these controls as the workers see them.

    Until a worker has published the fleet's limits, this process's settings stand in for them.
    """
    store, throttle = connection.store, connection.settings.throttle
    _, controls = await asyncio.gather(store.database.sync_clock(), store.controls.get([DEFAULTS, *control_ids]))
    own = Control(DEFAULTS, soft=throttle.soft, hard=throttle.hard, limits_default_workspace=throttle.is_set)
    policy = Policy(next((control for control in controls if control.id == DEFAULTS), own))
    policy.update(controls)
    return policy


def _workspace_of(queue: str) -> str:
    return unescape(queue.partition("/")[0])


def _rate(name: str, text: str) -> str:
    try:
        return str(parse_rate(text) or UNLIMITED)
    except ValueError as error:
        raise BadInput(Code.INVALID_INPUT, f"`{name}`: {error}") from None
