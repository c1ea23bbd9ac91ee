"""Addresses that read one stream with no key. Only a token's hash is stored, and revoking deletes it."""

import secrets
from collections.abc import Collection

import msgspec

from headrace.model.runs import STORED_FORMAT, scoped
from headrace.store.database import Database, WriteRefused
from headrace.store.decoding import readable
from headrace.store.keys import digest_of
from headrace.store.schema import STREAM_URLS, to_document, under

# 256 random bits, in base64.
TOKEN_LENGTH = 43


class StreamUrl(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    id: str = msgspec.field(name="_id")
    v: int
    # A token says nothing of its run, so it is found by this.
    digest: str
    workspace: str
    run_id: str
    name: str
    expires: int
    # The hash of the API key that made it, which it does not outlive.
    made_by: str | None = None


class StreamUrls:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(
        self, workspace: str, run_id: str, name: str, ttl_ms: int, made_by: str | None
    ) -> tuple[StreamUrl, str]:
        """Make and store an address. Returns it with its token, which cannot be had again."""
        token = secrets.token_urlsafe(32)
        url = StreamUrl(
            id=_id(scoped(workspace, run_id), token),
            v=STORED_FORMAT,
            digest=_digest(token),
            workspace=workspace,
            run_id=run_id,
            name=name,
            expires=self._database.now_ms() + ttl_ms,
            made_by=made_by,
        )
        if refused := (await self._database.insert(STREAM_URLS, [to_document(url)])).refused:
            raise WriteRefused(f"MongoDB refused the stream's address: {refused[0]}")
        return url, token

    async def of_tokens(self, tokens: Collection[str]) -> dict[str, StreamUrl]:
        """The addresses of those tokens that have neither lapsed nor been revoked."""
        by_digest = {_digest(token): token for token in tokens}
        found = await self._database.find(STREAM_URLS, {"digest": {"$in": list(by_digest)}})
        now = self._database.now_ms()
        return {by_digest[url.digest]: url for url in readable(STREAM_URLS, found, StreamUrl) if url.expires > now}

    async def still_valid(self, ids: Collection[str]) -> set[str]:
        where = {"_id": {"$in": list(ids)}, "expires": {"$gt": self._database.now_ms()}}
        return {each["_id"] for each in await self._database.find(STREAM_URLS, where, fields=(), index="_id_")}

    async def revoke(self, key: str, *, name: str | None = None, token: str | None = None) -> int:
        """Revoke a run's addresses that have this name and this token, where given. Returns how many were valid."""
        where = {"_id": under(key) if token is None else _id(key, token), "expires": {"$gt": self._database.now_ms()}}
        return await self._database.delete(STREAM_URLS, [where if name is None else {**where, "name": name}])


def _digest(token: str) -> str:
    return digest_of(token.encode())


def _id(key: str, token: str) -> str:
    return f"{key}/{_digest(token)}"
