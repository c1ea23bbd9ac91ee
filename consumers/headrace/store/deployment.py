"""What kind of MongoDB this is, and whether it can be durable as it is addressed."""

from dataclasses import dataclass

from pymongo import AsyncMongoClient, ReadPreference

from headrace.model.errors import ConfigError
from headrace.store.database import Document


@dataclass(frozen=True, slots=True)
class Status:
    version: str
    topology: str  # "replica set", "sharded" or "standalone"
    primary: str | None
    members: tuple[str, ...]
    round_trip_ms: float
    clock_skew_ms: int  # the server's clock minus this machine's


def topology(hello: Document) -> str:
    if hello.get("msg") == "isdbgrid":
        return "sharded"
    return "replica set" if "setName" in hello or hello.get("isreplicaset") else "standalone"


def refuse_unsafe_options(client: AsyncMongoClient[Document]) -> None:
    concern = client.write_concern.document
    for option, unsafe in (
        ("w", concern.get("w", "majority") != "majority"),
        ("journal", concern.get("j") is False),
        ("readPreference", client.read_preference != ReadPreference.PRIMARY),
        ("readConcernLevel", client.read_concern.level not in (None, "majority")),
    ):
        if unsafe:
            raise ConfigError(
                f"mongo.uri sets `{option}` to a value under which a failover could lose or repeat work: remove the "
                "option. Headrace writes with w=majority and journal=true, and reads at majority from the primary"
            )
