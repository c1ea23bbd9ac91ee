"""Setting and listing a workspace's secrets. Nothing here reads a value back."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection
from headrace.model.durations import to_datetime
from headrace.model.errors import Refused
from headrace.model.features import Feature
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.payloads import check_name
from headrace.model.secrets import SECRETS_A_WORKSPACE, check_hosts, check_secret_name, encode_secret
from headrace.store import secrets


class SecretNotFound(Refused):
    """The workspace has no such secret."""


@dataclass(frozen=True)
class SecretInfo:
    name: str
    hosts: tuple[str, ...]
    changed: datetime


class AsyncSecrets:
    """What a workspace's flows may send in their `http` steps, and never see."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def set(
        self, name: str, value: str, *, hosts: Iterable[str] | str, workspace: str = DEFAULT_WORKSPACE
    ) -> SecretInfo:
        """Store or replace a secret, which may go only to these hosts. Raises Refused with no `encryption.keys`."""
        connection = self._connection
        check_secret_name(name)
        data, listed = encode_secret(value), check_hosts(hosts)
        if not connection.settings.encryption.keys:
            raise Refused("Secrets are stored only encrypted, and the setting `encryption.keys` has no key")
        # An older worker would leave secrets behind when it erases their workspace.
        await connection.require(Feature.FLOWS)
        await connection.prepare(check_name(workspace, "`workspace`"))
        others = [each for each in await self._stored.listed(workspace) if each.name != name]
        if len(others) >= SECRETS_A_WORKSPACE:
            raise Refused(f"A workspace may have {SECRETS_A_WORKSPACE} secrets; delete one first")
        return _info(await self._stored.put(workspace, name, data, listed))

    async def list(self, *, workspace: str = DEFAULT_WORKSPACE) -> builtins.list[SecretInfo]:
        """By name, without their values."""
        return [_info(each) for each in await self._stored.listed(check_name(workspace, "`workspace`"))]

    async def delete(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> None:
        """Steps that name it fail from now on. Raises Refused if there is none."""
        if not await self._stored.delete(check_name(workspace, "`workspace`"), check_secret_name(name)):
            raise SecretNotFound(f"The workspace {workspace} has no secret named {name}")

    @property
    def _stored(self) -> secrets.Secrets:
        return secrets.Secrets(self._connection.store.database)


def _info(stored: secrets.StoredSecret) -> SecretInfo:
    return SecretInfo(stored.name, tuple(stored.hosts), to_datetime(stored.changed))


class Secrets(Blocking):
    """What a workspace's flows may send in their `http` steps, and never see."""

    __slots__ = ()

    set = blocking(AsyncSecrets.set)
    list = blocking(AsyncSecrets.list)
    delete = blocking(AsyncSecrets.delete)
