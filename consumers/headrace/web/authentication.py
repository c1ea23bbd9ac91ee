"""Who a request comes from. Answers are remembered briefly, so a busy key costs MongoDB one read in two seconds."""

import asyncio
from time import monotonic

import msgspec

from headrace.store.keys import Keys, digest_of
from headrace.web.problems import ProblemError

# The longest that a revoked key still works, and that a server stays open after the first key is made.
FRESH_SECONDS = 2.0


class Caller(msgspec.Struct, frozen=True, omit_defaults=True):
    """Who is asking. `workspace` is null for an operator. `key_id` is null on a server that has no keys."""

    key_id: str | None
    workspace: str | None
    # Set for a workspace's key that may delete runs, erase the workspace and set retention, as an operator may.
    manage: bool = False


_ANYONE = Caller(None, None)
# One who comes with a token and no key. No workspace has the empty name.
NOBODY = Caller(None, "")
_NO_KEY = ""
_KEPT = 10_000


class Authenticator:
    def __init__(self, keys: Keys, *, may_be_open: bool) -> None:
        self._keys = keys
        self._may_be_open = may_be_open
        # Only callers who were let in are kept, so wrong keys cannot fill it.
        self._known: dict[str, tuple[float, Caller]] = {}
        self._reading: dict[str, asyncio.Task[Caller | None]] = {}

    async def is_open(self) -> bool:
        """Whether requests need no key."""
        return self._may_be_open and await self._cached(_NO_KEY) is not None

    async def identify(self, authorization: bytes | None) -> Caller:
        if authorization is None:
            if await self.is_open():
                return _ANYONE
            raise key_needed()
        if caller := await self._cached(key_digest(authorization)):
            return caller
        raise key_revoked()

    async def _cached(self, digest: str) -> Caller | None:
        known = self._known.get(digest)
        if known is not None and monotonic() < known[0]:
            return known[1]
        if digest not in self._reading:
            self._reading[digest] = asyncio.create_task(self._read(digest))
        return await asyncio.shield(self._reading[digest])

    async def _read(self, digest: str) -> Caller | None:
        self._known.pop(digest, None)
        until = monotonic() + FRESH_SECONDS
        try:
            if digest == _NO_KEY:
                self._may_be_open = not await self._keys.ever_made()
                caller = _ANYONE if self._may_be_open else None
            else:
                key = await self._keys.active(digest)
                caller = (
                    None if key is None else Caller(key.id, key.workspace, key.manage and key.workspace is not None)
                )
        finally:
            del self._reading[digest]
        if caller is not None:
            self._known[digest] = (until, caller)
            if len(self._known) > _KEPT:
                del self._known[next(iter(self._known))]
        return caller


def key_digest(authorization: bytes) -> str:
    scheme, _, secret = authorization.partition(b" ")
    if scheme.lower() != b"bearer":
        raise _unauthorized("Send the key as `Authorization: Bearer KEY`")
    return digest_of(secret.strip())


def key_needed() -> ProblemError:
    return _unauthorized("This server needs a key: send `Authorization: Bearer KEY`")


def key_revoked() -> ProblemError:
    return _unauthorized("The key is unknown or has been revoked")


def _unauthorized(detail: str) -> ProblemError:
    return ProblemError(401, "UNAUTHORIZED", detail, {"www-authenticate": "Bearer"})
