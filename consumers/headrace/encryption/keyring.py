"""A process's copies of data keys: fetched or made when first needed, and forgotten once they have been destroyed."""

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import count

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from headrace.encryption import ciphers
from headrace.encryption.ciphers import HEADER_BYTES, Encrypter, MasterKeys
from headrace.model.encrypted import MARK, KeyMissing
from headrace.model.errors import Unavailable
from headrace.model.runs import unescape
from headrace.store.data_keys import DataKey, DataKeys
from headrace.store.database import Database
from headrace.store.erasures import Erasures

# Together they are less than the pause before an erased workspace may be reopened.
_FRESH_SECONDS = 3
_CHECK_SECONDS = 1
_KEPT = 20_000


class Keyring:
    """Use it from one event loop. A scope is a workspace, escaped as in a run's key."""

    def __init__(self, database: Database, masters: MasterKeys, *, client: bool) -> None:
        self._erasures = Erasures(database)
        self._stored = DataKeys(database)
        self._masters = masters
        self._is_client = client
        # By id, by scope and by header.
        self._keys: dict[str, bytes] = {}
        self._encrypters: dict[str, Encrypter] = {}
        self._ciphers: dict[bytes, AESGCM] = {}
        self._check_at = float("-inf")
        self._checking = asyncio.Lock()

    async def encrypters(self, scopes: Collection[str]) -> Mapping[str, Encrypter]:
        await self._forget_destroyed()
        known = self._encrypters
        while missing := [scope for scope in scopes if scope not in known]:
            known |= await self._fetch_or_make(missing)
        return known

    async def decrypt(self, values: Sequence[bytes]) -> list[bytes | None]:
        """Decrypt each, or give None if there is no key for it. JSON before the mark is merged in."""
        await self._forget_destroyed()
        starts = [value.find(MARK) for value in values]
        headers = [value[start : start + HEADER_BYTES] for value, start in zip(values, starts, strict=True)]
        known = self._ciphers
        if missing := set(headers).difference(known):
            known |= await self._ciphers_for(missing)
        results = []
        for value, start, header in zip(values, starts, headers, strict=True):
            plain = ciphers.decrypt(known[header], value, start + HEADER_BYTES) if header in known else None
            results.append(value[: start - 1] + b"," + plain[1:] if start and plain else plain)
        return results

    async def _ciphers_for(self, headers: Collection[bytes]) -> dict[bytes, AESGCM]:
        ids, keys = {header: ciphers.key_id_of(header) for header in headers}, self._keys
        if missing := set(ids.values()).difference(keys):
            keys |= self._unwrapped(await self._stored.with_ids(missing))
        return {header: ciphers.cipher_for(header, keys[id]) for header, id in ids.items() if id in keys}

    async def _fetch_or_make(self, scopes: Sequence[str]) -> dict[str, Encrypter]:
        """Return the encrypters that exist, and store keys for the other scopes."""
        stored, taken = await self._stored.of_scopes(scopes)
        self._keys |= (keys := self._unwrapped(stored))
        found = {each.scope: Encrypter(each.id, keys[each.id]) for each in stored if each.id in keys}
        if lacking := [scope for scope in scopes if scope not in found]:
            numbers = {scope: next(n for n in count() if f"{scope}/{n}" not in taken) for scope in lacking}
            if self._is_client:
                await self._erasures.refuse_closed(list(map(unescape, lacking)))
                # A key of its own would only hide the wrong setting, from workers that may not have its master key.
                if scope := next((scope for scope in lacking if numbers[scope]), None):
                    raise KeyMissing(f"The data key of the workspace {unescape(scope)}")
            await self._stored.add([self._new_key(scope, numbers[scope]) for scope in lacking])
        return found

    def _new_key(self, scope: str, number: int) -> DataKey:
        key_id = os.urandom(ciphers.ID_BYTES).hex()
        wrapped = self._masters.wrap(key_id, os.urandom(ciphers.KEY_BYTES))
        return DataKey(place=f"{scope}/{number}", scope=scope, id=key_id, wrapped=wrapped)

    def _unwrapped(self, stored: Sequence[DataKey]) -> dict[str, bytes]:
        return {each.id: key for each in stored if (key := self._masters.unwrap(each.id, each.wrapped))}

    async def _forget_destroyed(self) -> None:
        """In an outage the copies are kept, so that a client can go on sending."""
        clock = asyncio.get_running_loop().time
        if clock() < self._check_at:
            return
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_CHECK_SECONDS), self._checking:
                if clock() >= self._check_at and (ids := list(self._keys)):
                    if len(ids) + len(self._ciphers) > 2 * _KEPT or await self._stored.count(ids) < len(ids):
                        # New ones, since calls in progress hold the old.
                        self._keys, self._encrypters, self._ciphers = {}, {}, {}
                    self._check_at = clock() + _FRESH_SECONDS
        self._check_at = max(self._check_at, clock() + _FRESH_SECONDS)
