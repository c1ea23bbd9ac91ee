"""Workspaces' secrets. `encryption/database.py` encrypts their values."""

from collections.abc import Collection

from msgspec import Struct, field

from headrace.model.runs import STORED_FORMAT, escape, scoped
from headrace.store.database import Database, Update
from headrace.store.decoding import readable
from headrace.store.schema import SECRETS, any_of, under


class StoredSecret(Struct):
    id: str = field(name="_id")
    v: int
    name: str
    hosts: list[str]
    changed: int
    value: bytes = b""

    def __repr__(self) -> str:
        return f"StoredSecret({self.id!r})"


class Secrets:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def listed(self, workspace: str) -> list[StoredSecret]:
        """By name, without their values."""
        where, fields = {"_id": under(escape(workspace))}, ("v", "name", "hosts", "changed")
        found = await self._database.find(SECRETS, where, fields=fields, sort=[("_id", 1)])
        return readable(SECRETS, found, StoredSecret)

    async def with_values(self, workspace: str, names: Collection[str]) -> list[StoredSecret]:
        """A value that no key here opens stays encrypted."""
        where = {"_id": any_of([scoped(workspace, name) for name in names])}
        return readable(SECRETS, await self._database.find(SECRETS, where), StoredSecret)

    async def put(self, workspace: str, name: str, value: bytes, hosts: list[str]) -> StoredSecret:
        """Value and hosts change in one write, so that a value never goes to the hosts of another."""
        key, now = scoped(workspace, name), self._database.now_ms()
        fields = {"v": STORED_FORMAT, "name": name, "hosts": hosts, "changed": now, "value": value}
        while not await self._database.update(SECRETS, [Update({"_id": key}, {"$set": fields}, upsert=True)]):
            pass
        return StoredSecret(key, STORED_FORMAT, name, hosts, now)

    async def delete(self, workspace: str, name: str) -> bool:
        return bool(await self._database.delete(SECRETS, [{"_id": scoped(workspace, name)}]))
