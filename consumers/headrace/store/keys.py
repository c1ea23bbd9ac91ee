"""API keys. Only a key's hash is stored, and a revoked key's document stays until its workspace is erased."""

import hashlib
import secrets
from collections.abc import Collection

import msgspec

from headrace.model.runs import STORED_FORMAT
from headrace.store.database import Database, Update, WriteRefused
from headrace.store.decoding import readable
from headrace.store.erasures import Erasures
from headrace.store.paging import by_id
from headrace.store.schema import KEYS, to_document


class Key(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    digest: str = msgspec.field(name="_id")
    v: int
    # Public: it is also the second part of the secret, so that a leaked key can be found and revoked.
    id: str
    name: str
    # None for an operator's key.
    workspace: str | None
    created: int
    # A workspace's key that may also delete what the workspace has.
    manage: bool = False
    revoked: int | None = None

    @property
    def may_manage(self) -> bool:
        return self.manage or self.workspace is None


def digest_of(secret: bytes) -> str:
    """Hash a secret. It is 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, workspace: str | None, name: str = "", *, manage: bool = False) -> tuple[Key, str]:
        """Make and store a key. Returns it with its secret, which cannot be had again."""
        await self._database.sync_clock()
        if workspace is not None:
            await Erasures(self._database).refuse_closed([workspace])
        id = secrets.token_hex(6)
        secret = f"hr_{id}_{secrets.token_hex(32)}"
        digest, now = digest_of(secret.encode()), self._database.now_ms()
        key = Key(digest=digest, v=STORED_FORMAT, id=id, name=name, workspace=workspace, created=now, manage=manage)
        if refused := (await self._database.insert(KEYS, [to_document(key)])).refused:
            raise WriteRefused(f"MongoDB refused the key: {refused[0]}")
        return key, secret

    async def active(self, digest: str) -> Key | None:
        found = await self._database.find(KEYS, {"_id": digest, "revoked": None})
        return next(iter(readable(KEYS, found, Key)), None)

    async def still_active(self, digests: Collection[str]) -> set[str]:
        where = {"_id": {"$in": list(digests)}, "revoked": None}
        return {each["_id"] for each in await self._database.find(KEYS, where, fields=())}

    async def ever_made(self) -> bool:
        """Whether any key exists. Revoked ones count, so that revoking the last does not open the server."""
        return bool(await self._database.find(KEYS, {}, fields=("id",), sort=[("_id", 1)], limit=1))

    async def all(self) -> list[Key]:
        keys = [
            key
            async for page in by_id(self._database, KEYS, {"id": {"$exists": True}})
            for key in readable(KEYS, page, Key)
        ]
        return sorted(keys, key=lambda key: key.created)

    async def revoke(self, id: str) -> bool:
        """Revoke the key with this public id. False if there is none."""
        await self._database.sync_clock()
        change = {"$min": {"revoked": self._database.now_ms()}}
        return bool(await self._database.update(KEYS, [Update({"id": id}, change)]))
