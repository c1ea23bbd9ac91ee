"""Encryption at the edges: payloads are encrypted on their way to MongoDB and Kafka, and decrypted on their way back.

What cannot be decrypted is passed on as it is, and `model/encrypted.py` tells its readers so.
"""

from typing import cast

from headrace.broker.ports import Broker
from headrace.model.settings import Settings
from headrace.store.database import Database


def with_encryption(settings: Settings, database: Database, broker: Broker, *, client: bool) -> tuple[Database, Broker]:
    """Wrap both if the settings have keys. A `client` raises for want of a data key, where a worker makes another."""
    if not settings.encryption.keys:
        return database, broker
    # They load OpenSSL, which most processes never need.
    from headrace.encryption.broker import EncryptingBroker
    from headrace.encryption.ciphers import MasterKeys
    from headrace.encryption.database import EncryptingDatabase
    from headrace.encryption.keyring import Keyring

    keyring = Keyring(database, MasterKeys(settings.encryption.keys), client=client)
    return cast(Database, EncryptingDatabase(database, keyring)), cast(Broker, EncryptingBroker(broker, keyring))
