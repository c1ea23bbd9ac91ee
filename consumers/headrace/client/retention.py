"""How long finished runs are kept, by workspace and by workflow."""

from dataclasses import dataclass

from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection
from headrace.client.filters import warn_of_padding
from headrace.engine.rules.retention import ANY, RetentionRules
from headrace.model.controls import RETENTION, retention_id, workflow_id
from headrace.model.durations import DAY_MS, Duration, parse_duration, to_seconds
from headrace.model.errors import BadInput, Code
from headrace.model.features import Feature
from headrace.model.notices import warn_once
from headrace.model.payloads import check_name
from headrace.sdk.app import workflow_name

SHORTEST_SECONDS = 3600


@dataclass(frozen=True)
class RetentionRule:
    # None stands for every one.
    workspace: str | None
    workflow: str | None
    seconds: float


@dataclass(frozen=True)
class RetentionPolicy:
    # The workers' `retention_days`, or this process's if none is alive.
    default_seconds: float
    rules: list[RetentionRule]


class AsyncRetention:
    """Rules that take the place of `retention_days`. A workspace's rule beats one for a workflow everywhere."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def show(self, workspace: str | None = None) -> RetentionPolicy:
        """The default and all rules, or those that can apply in one workspace."""
        store = self._connection.store
        days = [each["retention_days"] for each in await store.workers.all() if "retention_days" in each]
        default_ms = round(min(days, default=self._connection.settings.retention_days) * DAY_MS)
        rules = RetentionRules.of(default_ms, await store.controls.of_kind(RETENTION)).rules_ms
        return RetentionPolicy(
            default_ms / 1000,
            [
                RetentionRule(its_workspace or None, workflow or None, keep_ms / 1000)
                for (its_workspace, workflow), keep_ms in sorted(rules.items())
                if workspace is None or its_workspace in (ANY, workspace)
            ],
        )

    async def set(self, keep: Duration | str, *, workspace: str | None = None, workflow: object = None) -> None:
        """Keep the finished runs of a workspace, a workflow or both for this long, such as "12h": at least an hour.

        It holds for runs that have ended already, so a shorter time deletes them within a minute.
        """
        try:
            seconds = parse_duration(keep) if isinstance(keep, str) else to_seconds(keep)
        except ValueError as error:
            raise BadInput(Code.INVALID_INPUT, f"the time to keep runs: {error}") from None
        if seconds < SHORTEST_SECONDS:
            raise BadInput(Code.INVALID_INPUT, f"runs are kept for at least an hour, and {keep} is {seconds:g} s")
        await self._change(workspace, workflow, seconds)

    async def reset(self, *, workspace: str | None = None, workflow: object = None) -> None:
        """Remove the rule that names exactly these."""
        await self._change(workspace, workflow, None)

    async def _change(self, workspace: str | None, workflow: object, seconds: float | None) -> None:
        if workspace is None and workflow is None:
            raise BadInput(Code.INVALID_INPUT, "name a workspace, a workflow or both; the default is `retention_days`")
        name = None if workflow is None else check_name(workflow_name(workflow), "`workflow`")
        connection = self._connection
        await connection.require(Feature.ERASURE)
        await connection.prepare(None if workspace is None else check_name(workspace, "`workspace`"))
        warn_of_padding([("`workspace`", workspace), ("`workflow`", name)])
        store = connection.store
        if (
            name
            and seconds
            and not (await store.controls.get([workflow_id(name)]) or await store.flows.has(name, workspace))
        ):
            warn_once(f"No worker has had a workflow named {name!r}, so its rule of retention applies to nothing yet")
        await store.controls.set({retention_id(workspace, name): {"keep_seconds": seconds}})


class Retention(Blocking):
    """Rules that take the place of `retention_days`. A workspace's rule beats one for a workflow everywhere."""

    __slots__ = ()

    show = blocking(AsyncRetention.show)
    set = blocking(AsyncRetention.set)
    reset = blocking(AsyncRetention.reset)
