"""Every collection, declared once, and what the modules that read them share.

Indexes, sharding, retention and the format fixtures all follow from the declarations.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from headrace.model.errors import Refused
from headrace.model.runs import STORED_FORMAT
from headrace.store.database import Document, Index

# The field that holds the run's key in a per-run collection. Through mongos, every insert is given it.
RUN = "run"


class Declared(NamedTuple):
    indexes: tuple[Index, ...]
    per_run: bool
    shard_key: str | None
    lapses: bool
    in_fixtures: bool


COLLECTIONS: dict[str, Declared] = {}


def _collection(
    name: str,
    *indexes: Index,
    per_run: bool = False,
    sharded: bool = False,
    lapses: bool = False,
    in_fixtures: bool = True,
) -> str:
    """Declare a collection, and return its name.

    per_run: each id is a run's key, a slash and more. Documents are sharded by their run, and removed with it.
    sharded: documents are sharded by their ids.
    lapses: a document is removed once its `expires` has passed. That takes an index named "expires".
    in_fixtures: the documents outlast their workers, so later releases must be able to read them.
    """
    shard_key = RUN if per_run else "_id" if sharded else None
    own = tuple(index._replace(collection=name) for index in indexes)
    COLLECTIONS[name] = Declared(own, per_run, shard_key, lapses, in_fixtures)
    return name


def _index(name: str, *keys: str, only_with: str | None = None) -> Index:
    return Index("", name, keys, only_with)


# Most indexes are partial, so that a document pays only for the state that it is in.
RUNS = _collection(
    "runs",
    _index("by_workflow", "workflow", "status", "order"),
    _index("by_workspace", "workspace", "workflow", "status", "order"),
    _index("owned", "owner", only_with="owner"),
    _index("due", "lane", "workspace", "due", only_with="due"),
    _index("sent", "lane", "workspace", "sent.at", only_with="sent.at"),
    _index("held", "hold", "order", only_with="hold"),
    _index("parked", "workflow", "parked.since", only_with="parked.since"),
    _index("ended", "workflow", "ended", "status", only_with="ended"),
    # No key of these changes after a run is tagged. One cannot serve both: a tag may be in any number of workspaces.
    _index("tagged", "tags", "order", only_with="tags"),
    _index("tagged_in", "workspace", "tags", "order", only_with="tags"),
    _index("awaited", "parent", "workspace", only_with="awaited"),
    _index("origin", "origin", "workspace", "order", only_with="origin"),
    _index("group", "group", "arrived", "order", only_with="group"),
    _index("look", "reason", "workspace", "look", only_with="look"),
    sharded=True,
)
JOURNAL = _collection("journal", per_run=True)
STREAMS = _collection("streams", _index("marked", "marks", "_id", only_with="marks"), per_run=True)
MAIL = _collection(
    "mail",
    _index("unread", "run", "rank", "order", only_with="rank"),
    _index("due", "due", only_with="due"),
    _index("expires", "expires", only_with="expires"),
    _index("hook", "hook", only_with="hook"),
    _index("forms", "form_in", "opened", only_with="form_in"),
    _index("assigned", "assignee", "opened", only_with="assignee"),
    per_run=True,
    lapses=True,
)
STREAM_URLS = _collection(
    "stream_urls", _index("by_digest", "digest"), _index("expires", "expires"), per_run=True, lapses=True
)
VALUES = _collection("values", _index("check", "check"), per_run=True)
CLOSINGS = _collection("closings", _index("due", "due"), sharded=True)
FLOWS = _collection("flows", _index("changed", "changed"), _index("look", "look", only_with="look"))
FLOW_VERSIONS = _collection("flow_versions")
FLOW_TREES = _collection("flow_trees", _index("expires", "expires"), sharded=True, lapses=True)
FLOW_WEBHOOKS = _collection("flow_webhooks", _index("by_digest", "digest"))
OFFERS = _collection("offers")
SECRETS = _collection("secrets")
DATES = _collection(
    "dates",
    _index("due", "due", only_with="due"),
    _index("by_workspace", "workspace", "due", only_with="due"),
    _index("expires", "expires", only_with="expires"),
    sharded=True,
    lapses=True,
)
LOCKS = _collection("locks", _index("due", "due", only_with="due"), sharded=True)
TICKETS = _collection(
    "tickets", _index("waiting", "lock", "order"), _index("by_mode", "lock", "on_conflict", "order"), sharded=True
)
STEP_LIMITS = _collection("step_limits")
DIVISIONS = _collection(
    "step_divisions",
    _index("due", "due", only_with="due"),
    _index("expires", "expires", only_with="expires"),
    _index("by_workspace", "workspace", only_with="workspace"),
    sharded=True,
    lapses=True,
)
STEP_TICKETS = _collection(
    "step_tickets",
    _index("queue", "division", "turn", "order", only_with="division"),
    _index("by_workspace", "workspace", "division", "turn", only_with="division"),
    per_run=True,
)
METERS = _collection(
    "meters",
    _index("expires", "expires"),
    _index("recalled", "recalled", only_with="recalled"),
    sharded=True,
    lapses=True,
)
CONTROLS = _collection("controls", _index("changed", "changed"))
SCHEDULES = _collection(
    "schedules", _index("due", "due", only_with="due"), _index("declared", "seen", only_with="seen")
)
# A heartbeat describes a machine, and a restored run's owner is dead with or without one.
WORKERS = _collection("workers", in_fixtures=False)
KEYS = _collection("keys")
DATA_KEYS = _collection("data_keys", _index("by_id", "id"))
LISTENERS = _collection("listeners")
REDRIVES = _collection("redrives")
WATCHERS = _collection("watchers")

INDEXES = tuple(index for each in COLLECTIONS.values() for index in each.indexes)
PER_RUN = tuple(name for name, each in COLLECTIONS.items() if each.per_run)
LAPSING = tuple(name for name, each in COLLECTIONS.items() if each.lapses)
# All are hashed, because ids sort by time and a range would take every insert on one shard.
SHARD_KEYS = {name: each.shard_key for name, each in COLLECTIONS.items() if each.shard_key}

# Any text. Without a bound on an index's first key, MongoDB reads every entry instead of skipping.
ANY_NAME = {"$gt": ""}

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def to_document(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def is_newer(document: Document) -> bool:
    return bool(document.get("v", STORED_FORMAT) > STORED_FORMAT)


def check_format(document: Document) -> None:
    if is_newer(document):
        raise Refused(f"{document['_id']} is stored in format {document['v']}, which needs a newer Headrace")


def from_document(document: Document, kind: type[_Struct]) -> _Struct:
    check_format(document)
    return msgspec.convert(document, kind, builtin_types=(bytes,))


def any_of(ids: Collection[str]) -> str | Document:
    """A condition that matches these ids. A lone one stands bare, since MongoDB then skips planning."""
    return next(iter(ids)) if len(ids) == 1 else {"$in": list(ids)}


def under(key: str) -> Document:
    """The ids that start with `key` and a slash: "0" is the character after "/"."""
    return {"$gt": f"{key}/", "$lt": f"{key}0"}


def grouped(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    groups: dict[_Key, list[_Value]] = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
