"""Durable workflows on Apache Kafka and MongoDB."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.client.async_client import AsyncClient
    from headrace.client.async_run import AsyncRun
    from headrace.client.client import Client
    from headrace.client.description import FullRunDescription, RunDescription
    from headrace.client.run import Run
    from headrace.client.timeline import Span
    from headrace.fleet.process.embedded import Worker
    from headrace.model.errors import (
        BadInput,
        Cancelled,
        ConfigError,
        Fatal,
        HeadraceError,
        HookNotFound,
        Refused,
        Rejected,
        RetryAfter,
        RunFailed,
        StepFailed,
        Suspend,
        Unavailable,
    )
    from headrace.model.flows import InvalidFlow
    from headrace.model.runs import Status
    from headrace.model.streams import Chunk
    from headrace.sdk.app import App
    from headrace.sdk.callbacks import Callback, Hook
    from headrace.sdk.context import Context
    from headrace.sdk.entities import Entity, query, signal, update
    from headrace.sdk.failures import FailedRun
    from headrace.sdk.groups import Batch, Debounce
    from headrace.sdk.locks import Lock
    from headrace.sdk.schedules import Cron, Every
    from headrace.sdk.step_limits import Limit
    from headrace.sdk.steps import Retry, StepInfo, current_step
    from headrace.sdk.streams import StreamWriter
    from headrace.sdk.triggers import OnRow, OnRowDate, OnTopic, RowChange, TopicRecord

__all__ = [
    "App",
    "AsyncClient",
    "AsyncRun",
    "BadInput",
    "Batch",
    "Callback",
    "Cancelled",
    "Chunk",
    "Client",
    "ConfigError",
    "Context",
    "Cron",
    "Debounce",
    "Entity",
    "Every",
    "FailedRun",
    "Fatal",
    "FullRunDescription",
    "HeadraceError",
    "Hook",
    "HookNotFound",
    "InvalidFlow",
    "Limit",
    "Lock",
    "OnRow",
    "OnRowDate",
    "OnTopic",
    "Refused",
    "Rejected",
    "Retry",
    "RetryAfter",
    "RowChange",
    "Run",
    "RunDescription",
    "RunFailed",
    "Span",
    "Status",
    "StepFailed",
    "StepInfo",
    "StreamWriter",
    "Suspend",
    "TopicRecord",
    "Unavailable",
    "Worker",
    "current_step",
    "query",
    "signal",
    "update",
]

# Names are imported on first use, so that the command line starts at once.
_HOMES = {
    "client.async_client": ("AsyncClient",),
    "client.async_run": ("AsyncRun",),
    "client.client": ("Client",),
    "client.run": ("Run",),
    "client.description": ("FullRunDescription", "RunDescription"),
    "client.timeline": ("Span",),
    "fleet.process.embedded": ("Worker",),
    "model.errors": (
        "BadInput",
        "Cancelled",
        "ConfigError",
        "Fatal",
        "HeadraceError",
        "HookNotFound",
        "Refused",
        "Rejected",
        "RetryAfter",
        "RunFailed",
        "StepFailed",
        "Suspend",
        "Unavailable",
    ),
    "model.flows": ("InvalidFlow",),
    "model.runs": ("Status",),
    "model.streams": ("Chunk",),
    "sdk.app": ("App",),
    "sdk.callbacks": ("Callback", "Hook"),
    "sdk.context": ("Context",),
    "sdk.entities": ("Entity", "query", "signal", "update"),
    "sdk.failures": ("FailedRun",),
    "sdk.groups": ("Batch", "Debounce"),
    "sdk.locks": ("Lock",),
    "sdk.schedules": ("Cron", "Every"),
    "sdk.step_limits": ("Limit",),
    "sdk.steps": ("Retry", "StepInfo", "current_step"),
    "sdk.streams": ("StreamWriter",),
    "sdk.triggers": ("OnRow", "OnRowDate", "OnTopic", "RowChange", "TopicRecord"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
