"""When a schedule ticks, and what each tick starts."""

from collections import Counter, deque
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from msgspec.structs import replace

from headrace.model.encrypted import decrypted
from headrace.model.errors import ConfigError
from headrace.model.runs import Status, scoped
from headrace.model.schedules import Plan, ScheduleState
from headrace.sdk.catalog import Catalog
from headrace.sdk.schedules import check_schedule_name

# A tick that is later than this was missed. It is longer than a replica takes to be replaced.
GRACE_MS = 60_000
MAX_CATCH_UP = 1000
# If a worker has not sent what it decided within this time, any other does.
RESEND_MS = 5000
_QUEUE_LOOK_MS = 1000
# A start that is not stored yet is taken to be in Kafka. One that was refused must not block its schedule for ever.
_IN_TRANSIT_MS = 3_600_000


def ticks_after(plan: Plan, time_ms: int) -> Iterator[int]:
    if plan.every_ms is not None:
        yield from count((time_ms // plan.every_ms + 1) * plan.every_ms, plan.every_ms)
    elif plan.cron is not None:
        for moment in CronSim(plan.cron, datetime.fromtimestamp(time_ms // 1000, ZoneInfo(plan.tz))):
            # During an hour that the clocks repeat, a daily job's time on its first pass is offered again.
            if (tick := round(moment.timestamp()) * 1000) > time_ms:
                time_ms = tick
                yield tick


def next_tick(plan: Plan, time_ms: int) -> int | None:
    return next(ticks_after(plan, time_ms), None)


def check(state: ScheduleState) -> None:
    """Raise ValueError for a stored schedule that cannot tick here, such as one in a time zone this machine lacks."""
    plan = state.plan
    decrypted(plan.input, f"The input of the schedule {state.name}")
    if (plan.cron is None) == (plan.every_ms is None) or (plan.every_ms is not None and plan.every_ms < 1000):
        raise ValueError("it needs a cron expression, or an interval of at least a second")
    try:
        next_tick(plan, state.next_tick or 0)
        for tick in state.starting:
            run_id(state.name, tick)
    except (CronSimError, ZoneInfoNotFoundError, OverflowError, OSError) as error:
        raise ValueError("its times cannot be worked out") from error


def latest_ticks(plan: Plan, first: int, now: int, most: int) -> list[int]:
    """The last ticks from `first` to `now`. It looks back in growing spans, so a long outage costs little."""
    span_ms = 1000 * most
    while True:
        after = max(first - 1, now - span_ms)
        ticks = deque(takewhile(lambda tick: tick <= now, ticks_after(plan, after)), maxlen=most)
        if len(ticks) == most or after < first:
            return list(ticks)
        span_ms *= 2


def run_id(name: str, tick: int) -> str:
    return f"{name}-{datetime.fromtimestamp(tick // 1000, UTC):%Y%m%dT%H%M%SZ}"


def declared(catalog: Catalog) -> dict[str, Plan]:
    """The schedules of each workflow's newest version, by key. Unnamed ones are named after their workflow."""
    plans: dict[str, Plan] = {}
    for workflow, definition in catalog.newest.items():
        unnamed: Counter[str] = Counter()
        for schedule in definition.schedules:
            name = schedule.name
            if name is None:
                unnamed[schedule.workspace] += 1
                name = workflow if unnamed[schedule.workspace] == 1 else f"{workflow}-{unnamed[schedule.workspace]}"
            key = scoped(schedule.workspace, check_schedule_name(name))
            if key in plans:
                raise ConfigError(f"the workspace {schedule.workspace} has two schedules named {name}; rename one")
            plans[key] = schedule.plan(workflow)
    return plans


def planned(state: ScheduleState, plan: Plan, now: int) -> ScheduleState:
    """Put a schedule under a new plan. If a tick is overdue, the new plan catches up from there."""
    overdue = state.next_tick is not None and state.next_tick <= now and not state.paused
    after = state.next_tick - 1 if overdue and state.next_tick is not None else now
    return _timed(replace(state, plan=plan, next_tick=next_tick(plan, after)))


def paused(state: ScheduleState) -> ScheduleState:
    return _timed(replace(state, paused=True))


def resumed(state: ScheduleState, now: int) -> ScheduleState:
    """End a schedule's pause. Ticks that fell in it are dropped."""
    return _timed(replace(state, paused=False, next_tick=next_tick(state.plan, now))) if state.paused else state


def sent(state: ScheduleState) -> ScheduleState:
    return _timed(replace(state, starting=(), cancelling=None))


def decide(state: ScheduleState, last_status: Status, now: int) -> ScheduleState:
    """What a due schedule becomes, given the status of the run that it started last."""
    plan = state.plan
    if state.starting:
        return replace(state, due=now + RESEND_MS)
    if state.paused or state.next_tick is None or state.next_tick > now:
        return _timed(state)
    in_transit = now - state.last_started < _IN_TRANSIT_MS
    is_open = in_transit if last_status is Status.UNKNOWN else not last_status.finished
    if is_open and plan.overlap == "queue":
        return replace(state, due=now + max(_QUEUE_LOOK_MS, min((now - state.next_tick) // 10, GRACE_MS // 2)))

    ticks = latest_ticks(plan, state.next_tick, now, MAX_CATCH_UP if plan.catch_up == "all" else 1)
    if plan.catch_up == "skip":
        ticks = [tick for tick in ticks if now - tick <= GRACE_MS]
    if plan.overlap == "queue":
        ticks = ticks[:1]
    state = replace(state, next_tick=next_tick(plan, ticks[-1] if ticks else now))
    if not ticks:
        return _timed(state)
    if is_open and plan.overlap == "skip":
        return _timed(replace(state, skipped=state.skipped + 1))
    return replace(
        state,
        starting=tuple(ticks),
        cancelling=state.last_run if is_open and plan.overlap == "replace" else None,
        last_run=run_id(state.name, ticks[-1]),
        last_started=now,
        due=now + RESEND_MS,
    )


def _timed(state: ScheduleState) -> ScheduleState:
    return state if state.starting else replace(state, due=None if state.paused else state.next_tick)
