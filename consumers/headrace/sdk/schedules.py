"""Workflows that start by the clock."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from headrace.model import payloads
from headrace.model.durations import Duration, to_ms
from headrace.model.errors import ConfigError
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.schedules import CatchUp, Overlap, Plan
from headrace.sdk.codec import encode

# A run's id is the name and the tick, and must fit the limit on ids.
MAX_NAME_BYTES = 200
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


@dataclass(frozen=True, kw_only=True)
class _Rules:
    workspace: str = DEFAULT_WORKSPACE
    name: str | None = None
    input: Any = None
    overlap: Overlap = "skip"
    catch_up: CatchUp = "latest"

    def __post_init__(self) -> None:
        payloads.check_name(self.workspace, "a schedule's workspace")
        if self.name is not None:
            check_schedule_name(self.name)
        for option, kind in (("overlap", Overlap), ("catch_up", CatchUp)):
            if getattr(self, option) not in get_args(kind):
                raise ConfigError(f"a schedule's {option} must be one of {', '.join(get_args(kind))}")
        if self.catch_up == "all" and self.overlap not in ("allow", "queue"):
            raise ConfigError('catch_up="all" starts several runs, so it needs overlap="allow" or overlap="queue"')
        self.plan("")

    def plan(self, workflow: str) -> Plan:
        raise NotImplementedError

    def _plan(self, workflow: str, cron: str | None, tz: str, every_ms: int | None) -> Plan:
        data = encode(self.input, "a schedule's input")
        payloads.check_limits(data, "a schedule's input")
        return Plan(
            workflow=workflow,
            cron=cron,
            tz=tz,
            every_ms=every_ms,
            overlap=self.overlap,
            catch_up=self.catch_up,
            input=bytes(data),
            types=payloads.types_of(data),
        )


@dataclass(frozen=True)
class Cron(_Rules):
    """A schedule by cron expression: five fields, or six with the seconds first, in the time zone `tz`."""

    expression: str
    tz: str = "UTC"

    def plan(self, workflow: str) -> Plan:
        try:
            ZoneInfo(self.tz)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise ConfigError(f"{self.tz!r} is not a time zone: give an IANA name such as Europe/Berlin") from None
        text = " ".join(str(self.expression).split())
        text = _SHORTHANDS.get(text.lower(), text)
        try:
            next(CronSim(text, datetime(2000, 1, 1, tzinfo=UTC)))
        except (CronSimError, ValueError, StopIteration) as error:
            raise ConfigError(
                f"{self.expression!r} is not a cron expression ({str(error).lower() or 'it matches no date'}):"
                " give minute, hour, day of month, month and day of week, like '0 2 * * *'"
            ) from None
        return self._plan(workflow, text, self.tz, None)


@dataclass(frozen=True)
class Every(_Rules):
    """A schedule by interval. Ticks fall on its multiples since 1970 in UTC, so `Every(3600)` is on the hour."""

    interval: Duration

    def plan(self, workflow: str) -> Plan:
        try:
            every_ms = to_ms(self.interval)
        except ValueError as error:
            raise ConfigError(f"a schedule's interval: {error}") from None
        if not every_ms or every_ms % 1000:
            raise ConfigError("a schedule's interval must be a whole number of seconds, and at least one")
        return self._plan(workflow, None, "UTC", every_ms)


Schedule = Cron | Every


def check_schedule_name(name: str) -> str:
    if len(payloads.check_name(name, "a schedule's name").encode()) > MAX_NAME_BYTES:
        raise ConfigError(f"a schedule's name may have {MAX_NAME_BYTES} bytes; give a shorter name=")
    return name
