"""Checking and publishing a workspace's flows."""

import asyncio
import builtins
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace.client import webhooks
from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection
from headrace.client.schedules import ScheduleOperations
from headrace.flows import limits
from headrace.flows.checking import Surroundings, check
from headrace.flows.definition import Outline, decode_outline
from headrace.flows.expressions import can_evaluate
from headrace.flows.reading import Document, Source, read
from headrace.model.controls import FLOWS, workflow_id
from headrace.model.durations import to_datetime
from headrace.model.errors import ConfigError, Refused
from headrace.model.features import Feature
from headrace.model.flows import NEEDS_THE_EXTRA, FlowEntry, FlowMistake, FlowVersion, InvalidFlow, Offers
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.payloads import check_name
from headrace.model.runs import STORED_FORMAT, scoped
from headrace.model.setting_sources import nearest
from headrace.sdk.schedules import Cron
from headrace.store.flows import StoredVersion
from headrace.store.listing import Listing
from headrace.store.schedules import ScheduleStore
from headrace.store.secrets import Secrets
from headrace.store.selection import Selection
from headrace.store.webhooks import Webhooks

# Workers act on controls that are at most this old, so a change is in force when its call returns.
_IN_FORCE_SECONDS = 0.21
_VERSIONS_LISTED = 100
# What reading and checking a flow gives.
Checked = tuple[Document | None, list[FlowMistake]]


class FlowNotFound(Refused):
    """The workspace has no such flow, or the flow no such version."""


@dataclass(frozen=True)
class FlowInfo:
    """A flow as it is in force. `version` is below `latest` after a rollback."""

    workspace: str
    name: str
    version: int
    latest: int
    enabled: bool
    changed: datetime
    description: str
    # Their kinds: row, row_date, cron or webhook.
    triggers: tuple[str, ...]


@dataclass(frozen=True)
class VersionInfo:
    version: int
    published: datetime
    # The id of the API key that published it, if one did.
    by: str | None


@dataclass(frozen=True)
class FlowText(VersionInfo):
    """One version, as its author wrote it and as it was read."""

    text: str
    document: dict[str, Any] = field(hash=False)


def read_and_check(source: Source, surroundings: Surroundings) -> Checked:
    if not can_evaluate():
        raise ConfigError(NEEDS_THE_EXTRA)
    try:
        document = read(source)
    except InvalidFlow as invalid:
        return None, invalid.mistakes
    return document, check(document, surroundings)


async def _here(work: Callable[[], Checked]) -> Checked:
    return work()


class AsyncFlows:
    """The workflows that a workspace publishes as YAML or JSON, with no deploy."""

    def __init__(
        self,
        connection: Connection,
        run: Callable[[Callable[[], Checked]], Awaitable[Checked]] = _here,
        by: str | None = None,
    ) -> None:
        """A server gives a way to `run` checks off its event loop, and the key that it publishes `by`."""
        self._connection = connection
        self._run = run
        self._by = by

    async def check(self, flow: Source, *, workspace: str = DEFAULT_WORKSPACE) -> builtins.list[FlowMistake]:
        """Every mistake that would keep this text or dict from being published. It changes nothing."""
        return (await self._examine(flow, workspace))[1]

    async def _examine(self, flow: Source, workspace: str) -> Checked:
        return await self._run(partial(read_and_check, flow, await self._surroundings(workspace)))

    async def publish(self, flow: Source, *, workspace: str = DEFAULT_WORKSPACE) -> FlowInfo:
        """Put this text or dict in force, as a new version unless it is the same as the one in force.

        Raises InvalidFlow with all its mistakes, and Refused while a worker that cannot run flows is alive.
        """
        return await self._publish(await self._checked(flow, workspace), workspace)

    async def _publish_as(self, name: str, flow: Source, workspace: str) -> FlowInfo:
        if (document := await self._checked(flow, workspace)).content["name"] != name:
            raise InvalidFlow(
                [FlowMistake(f"this must be {name}, as in the path", document.line_of(("name",)), "name")]
            )
        return await self._publish(document, workspace)

    async def _publish(self, document: Document, workspace: str) -> FlowInfo:
        store, name = self._connection.store.flows, document.content["name"]
        data, outline = msgspec.json.encode(document.content), msgspec.json.encode(Outline.of(document.content))

        async def published(old: FlowEntry | None) -> FlowEntry:
            if old and old.version and await store.document(FlowVersion(workspace, name, old.version)) == data:
                return old
            if old and not old.version:
                # Its deletion may have been cut short.
                await Webhooks(self._connection.store.database).remove(workspace, name)
            version = await store.add_version(workspace, name, old.latest if old else 0, data, document.text, self._by)
            key, mark, disabled = scoped(workspace, name), zlib.crc32(data), bool(old and old.version and old.disabled)
            return FlowEntry(key, STORED_FORMAT, workspace, name, version, mark, version, 0, outline, disabled)

        return _info(await self._change(workspace, name, published))

    async def list(self, *, workspace: str = DEFAULT_WORKSPACE) -> builtins.list[FlowInfo]:
        entries = await self._connection.store.flows.entries([check_name(workspace, "`workspace`")])
        return [_info(entry) for entry in sorted(entries, key=lambda entry: entry.name) if entry.version]

    async def get(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> FlowInfo:
        """Raises Refused if there is no such flow."""
        return _info(await self._entry(workspace, name))

    async def show(self, name: str, *, version: int | None = None, workspace: str = DEFAULT_WORKSPACE) -> FlowText:
        """The version in force, or another. Those of a deleted flow stay while it has runs."""
        stored = await self._version(
            workspace, name, (await self._entry(workspace, name)).version if version is None else version
        )
        document = msgspec.json.decode(stored.document)
        return FlowText(stored.version, to_datetime(stored.published), stored.by, stored.text, document)

    async def versions(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> builtins.list[VersionInfo]:
        """The latest hundred, newest first."""
        newest = FlowVersion(workspace, name, (await self._entry(workspace, name)).latest)
        stored = await self._connection.store.flows.versions(newest, _VERSIONS_LISTED)
        return [VersionInfo(each.version, to_datetime(each.published), each.by) for each in stored]

    async def rollback(self, name: str, *, to: int | None = None, workspace: str = DEFAULT_WORKSPACE) -> FlowInfo:
        """Put another version in force, by default the one before. It is checked again, so it may raise InvalidFlow."""
        version = (await self._entry(workspace, name)).version - 1 if to is None else to
        stored = await self._version(workspace, name, version)
        outline = msgspec.json.encode(Outline.of((await self._checked(stored.text, workspace)).content))
        return await self._set(workspace, name, version=version, mark=zlib.crc32(stored.document), outline=outline)

    async def disable(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> FlowInfo:
        """Stop its triggers, and refuse its starts. Runs that exist go on."""
        return await self._set(workspace, name, disabled=True)

    async def enable(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> FlowInfo:
        return await self._set(workspace, name, disabled=False)

    async def delete(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> None:
        """Remove a flow that no other starts. Runs that exist go on."""
        flows = (await self._surroundings(workspace)).flows or {}
        if users := sorted(other for other, its in flows.items() if name in its):
            raise Refused(f"The flow {name} is a sub-process of {', '.join(users)}; change or delete those first")
        latest = (await self._set(workspace, name, version=0, outline=b"{}")).latest
        store = self._connection.store
        await Webhooks(store.database).remove(workspace, name)
        if not await Listing(store.database).count(Selection(workspace, name), 1):
            await store.flows.remove_versions(FlowVersion(workspace, name, latest))

    async def webhook(self, name: str, *, renew: bool = False, workspace: str = DEFAULT_WORKSPACE) -> str:
        """The address of its webhook, or with `renew` a new one in place of that. With no `public_url`, only a path."""
        return await webhooks.address(self._connection, await self._entry(workspace, name), renew=renew)

    async def _surroundings(self, workspace: str) -> Surroundings:
        store = self._connection.store
        check_name(workspace, "`workspace`")
        offers, entries, secrets = await asyncio.gather(
            store.flows.offers(), store.flows.entries([workspace]), Secrets(store.database).listed(workspace)
        )
        flows = {entry.name: decode_outline(entry.outline).sub_processes for entry in entries if entry.version}
        return Surroundings(offers or Offers(), [each.name for each in secrets], flows)

    async def _checked(self, flow: Source, workspace: str) -> Document:
        document, mistakes = await self._examine(flow, workspace)
        if document is None or mistakes:
            raise InvalidFlow(mistakes)
        return document

    async def _entry(self, workspace: str, name: str) -> FlowEntry:
        entry = await self._connection.store.flows.entry(
            check_name(workspace, "`workspace`"), check_name(name, "`name`")
        )
        if entry is None:
            names = [each.name for each in await self._connection.store.flows.entries([workspace]) if each.version]
            raise FlowNotFound(f"The workspace {workspace} has no flow named {name}{nearest(name, names)}")
        return _in_force(entry, workspace, name)

    async def _version(self, workspace: str, name: str, version: int) -> StoredVersion:
        if (stored := await self._connection.store.flows.version(FlowVersion(workspace, name, version))) is None:
            raise FlowNotFound(f"The flow {name} has no version {version if version else 'before its first'}")
        return stored

    async def _set(self, workspace: str, name: str, **fields: Any) -> FlowInfo:
        async def changed(old: FlowEntry | None) -> FlowEntry:
            return replace(_in_force(old, workspace, name), **fields)

        return _info(await self._change(check_name(workspace, "`workspace`"), check_name(name, "`name`"), changed))

    async def _change(
        self, workspace: str, name: str, make: Callable[[FlowEntry | None], Awaitable[FlowEntry]]
    ) -> FlowEntry:
        connection, store = self._connection, self._connection.store
        await connection.require(Feature.FLOWS)
        await connection.prepare(workspace)
        while True:
            entry = await make(old := await store.flows.entry(workspace, name))
            if entry == old or await store.flows.replace(entry, old):
                break
        # Even if nothing has changed, since this may repeat a call that was cut short.
        await self._follow(entry)
        await asyncio.sleep(_IN_FORCE_SECONDS)
        return entry

    async def _follow(self, entry: FlowEntry) -> None:
        """Bring all that is derived from an entry into line with it, and tell the workers."""
        connection, rate_id = self._connection, workflow_id(entry.name, entry.workspace)
        controls: dict[str, dict[str, object]] = {FLOWS: {"revision": connection.stamps.next(connection.store.now())}}
        rate = decode_outline(entry.outline).rate
        if rate or any(each.rate for each in await connection.store.controls.get([rate_id])):
            controls[rate_id] = {"rate": rate, "has_held": True}
        await connection.store.controls.set(controls)
        await self._follow_crons(entry)

    async def _follow_crons(self, entry: FlowEntry) -> None:
        """Each `cron` trigger is a schedule of the workspace's."""
        schedules, prefix = ScheduleOperations(self._connection), f"flow:{entry.name}:"
        triggers = [] if entry.disabled else decode_outline(entry.outline).triggers
        crons = [Cron(**options) for kind, options in triggers if kind == "cron"]
        names = [f"{prefix}{number}" for number in range(1, limits.TRIGGERS + 1)]
        for name, cron in zip(names, crons, strict=False):
            await schedules.set(entry.workspace, name, cron.plan(entry.name))
        unwanted = [scoped(entry.workspace, name) for name in names[len(crons) :]]
        await ScheduleStore(self._connection.store.database).remove_all(unwanted)


def _in_force(entry: FlowEntry | None, workspace: str, name: str) -> FlowEntry:
    if entry is None or not entry.version:
        raise FlowNotFound(f"The workspace {workspace} has no flow named {name}")
    return entry


def _info(entry: FlowEntry) -> FlowInfo:
    outline = decode_outline(entry.outline)
    return FlowInfo(
        entry.workspace,
        entry.name,
        entry.version,
        entry.latest,
        not entry.disabled,
        to_datetime(entry.changed),
        outline.description,
        tuple(kind for kind, _ in outline.triggers),
    )


class Flows(Blocking):
    """The workflows that a workspace publishes as YAML or JSON, with no deploy."""

    __slots__ = ()

    check = blocking(AsyncFlows.check)
    publish = blocking(AsyncFlows.publish)
    list = blocking(AsyncFlows.list)
    get = blocking(AsyncFlows.get)
    show = blocking(AsyncFlows.show)
    versions = blocking(AsyncFlows.versions)
    rollback = blocking(AsyncFlows.rollback)
    disable = blocking(AsyncFlows.disable)
    enable = blocking(AsyncFlows.enable)
    delete = blocking(AsyncFlows.delete)
    webhook = blocking(AsyncFlows.webhook)
