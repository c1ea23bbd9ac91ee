"""The addresses of flows' webhooks. A token is kept encrypted, to be shown again, and is found by its digest."""

import secrets

from headrace.model.encrypted import decrypted
from headrace.model.hooks import TOKEN_BYTES, digest_of
from headrace.model.runs import STORED_FORMAT, scoped, unscoped
from headrace.store.database import Database, Document, Update, WriteRefused
from headrace.store.schema import FLOW_WEBHOOKS, check_format


class Webhooks:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def token(self, workspace: str, flow: str) -> str:
        """The flow's token, which is made when it is first asked for."""
        key = scoped(workspace, flow)
        while not (found := await self._database.find(FLOW_WEBHOOKS, {"_id": key})):
            for reason in (await self._database.insert(FLOW_WEBHOOKS, [{"_id": key, **_new()}])).refused.values():
                raise WriteRefused(f"MongoDB refused the webhook: {reason}")
        check_format(found[0])
        return decrypted(found[0]["token"], "The webhook's address").decode()

    async def renew(self, workspace: str, flow: str) -> None:
        await self._database.update(FLOW_WEBHOOKS, [Update({"_id": scoped(workspace, flow)}, {"$set": _new()})])

    async def remove(self, workspace: str, flow: str) -> None:
        await self._database.delete(FLOW_WEBHOOKS, [{"_id": scoped(workspace, flow)}])

    async def find(self, token: str) -> tuple[str, str] | None:
        """The workspace and the flow that a token is for."""
        where = {"digest": digest_of(token)}
        found = await self._database.find(FLOW_WEBHOOKS, where, fields=("v",), limit=1, index="by_digest")
        if not found:
            return None
        check_format(found[0])
        return unscoped(found[0]["_id"])


def _new() -> Document:
    token = secrets.token_hex(TOKEN_BYTES)
    return {"v": STORED_FORMAT, "digest": digest_of(token), "token": token.encode()}
