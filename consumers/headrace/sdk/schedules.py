"""Workflows that start by the clock."""

from dataclasses import dataclass

from headrace.model.durations import Duration
from headrace.model.messages import DEFAULT_WORKSPACE


@dataclass(frozen=True)
class Cron:
    expression: str
    tz: str = "UTC"
    workspace: str = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class Every:
    interval: Duration
    workspace: str = DEFAULT_WORKSPACE


Schedule = Cron | Every
