"""AES-GCM: master keys wrap data keys, and data keys encrypt payloads.

An encrypted value is the mark, its data key's id, a salt, a nonce and the ciphertext with its tag. The first three are
its header. Random nonces are safe for about 2**32 values under one key, which a busy workspace writes in days. So each
writer derives a key of its own from the data key and a salt, and takes a new salt long before then.
"""

import base64
import os
from collections.abc import Mapping, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from headrace.model.encrypted import MARK

KEY_BYTES = 32
ID_BYTES = 8
_SALT_BYTES = 12
_NONCE_BYTES = 12
HEADER_BYTES = len(MARK) + ID_BYTES + _SALT_BYTES
_VALUES_PER_SALT = 2**28


def _derived(key: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, None, purpose).derive(key)


class MasterKeys:
    """The keys in `encryption.keys`, each known by a fingerprint that does not reveal it."""

    def __init__(self, keys: Sequence[str]) -> None:
        raw = map(base64.b64decode, keys)
        self._ciphers = {_derived(key, b"fingerprint")[:6].hex(): AESGCM(key) for key in raw}
        self.fingerprints = list(self._ciphers)

    def wrap(self, key_id: str, key: bytes) -> dict[str, bytes]:
        nonce, first = os.urandom(_NONCE_BYTES), self.fingerprints[0]
        return {first: nonce + self._ciphers[first].encrypt(nonce, key, key_id.encode())}

    def unwrap(self, key_id: str, wrapped: Mapping[str, bytes]) -> bytes | None:
        for fingerprint, data in wrapped.items():
            if (cipher := self._ciphers.get(fingerprint)) and (key := decrypt(cipher, data, 0, key_id.encode())):
                return key
        return None


class Encrypter:
    """Encrypts under one data key."""

    __slots__ = ("_cipher", "_header", "_key", "_left", "key_id")

    def __init__(self, key_id: str, key: bytes) -> None:
        self.key_id = key_id
        self._key = key
        self._take_new_salt()

    def __call__(self, data: bytes) -> bytes:
        self._left -= 1
        if not self._left:
            self._take_new_salt()
        nonce = os.urandom(_NONCE_BYTES)
        return self._header + nonce + self._cipher.encrypt(nonce, data, None)

    def _take_new_salt(self) -> None:
        self._header = MARK + bytes.fromhex(self.key_id) + os.urandom(_SALT_BYTES)
        self._cipher = cipher_for(self._header, self._key)
        self._left = _VALUES_PER_SALT


def key_id_of(header: bytes) -> str:
    return header[len(MARK) : len(MARK) + ID_BYTES].hex()


def cipher_for(header: bytes, key: bytes) -> AESGCM:
    return AESGCM(_derived(key, header))


def decrypt(cipher: AESGCM, data: bytes, start: int, context: bytes | None = None) -> bytes | None:
    """Decrypt what begins with its nonce at `start`. None if it has been altered or cut short."""
    try:
        return cipher.decrypt(data[start : start + _NONCE_BYTES], data[start + _NONCE_BYTES :], context)
    except (InvalidTag, ValueError):
        return None
