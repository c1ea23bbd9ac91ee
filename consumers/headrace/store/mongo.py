"""The Database protocol on MongoDB."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC
from typing import Any

from pymongo.errors import OperationFailure

from headrace.model.errors import ConfigError, Unavailable
from headrace.model.logs import log
from headrace.model.notices import warn_once
from headrace.model.payloads import SMALL_BYTES
from headrace.model.settings import Settings
from headrace.plumbing.outage import Outage
from headrace.store import routing
from headrace.store.clock import ServerClock
from headrace.store.combining import combine_deletes, combine_updates
from headrace.store.commands import MAX_WRITES, Commands
from headrace.store.connection import OutageRetries, close_client, open_client
from headrace.store.database import Document, Filter, Index, Inserted, Probe, Sort, Update, WriteRefused
from headrace.store.deployment import (
    Status,
    database_risk,
    ignored_database,
    missing_actions,
    refuse_unsafe_options,
    risks,
    topology,
)
from headrace.store.majority import read_majority
from headrace.store.marks import open_marks
from headrace.store.obstacles import DUPLICATE_KEY, Access, describe, name_error, request_remedy
from headrace.store.schema import PER_RUN, RUN, SHARD_KEYS, grouped

_LAYOUT_SECONDS = 10
_SHOWS_ORDER = 32


class MongoDatabase:
    def __init__(self, settings: Settings, *, wait_out_outages: bool, outage: Outage | None = None) -> None:
        self._client = open_client(settings.mongo.uri, "mongo.uri", wait_out_outages=wait_out_outages)
        name = settings.mongo.database
        refuse_unsafe_options(self._client, name)
        self._database = self._client[name]
        self._ignored_database = ignored_database(self._client, name)
        # A process that waits out outages has a log of its own, which `prepare` writes to.
        self._logs_risks = wait_out_outages
        if self._ignored_database and not self._logs_risks:
            warn_once(". ".join(database_risk(self._ignored_database, name)), "headrace.settings")
        self._with_retries = OutageRetries(
            wait_out_outages=wait_out_outages, outage=outage, client=self._client, access=Access(database=name)
        )
        self._commands = Commands(self._database, self._with_retries, majority_seconds=60 if wait_out_outages else 10)
        self._clock = ServerClock()
        self.now_ms = self._clock.now_ms
        self._mongos: bool | None = None
        self._keyed: set[str] = set()
        self._unkeyed_until: dict[str, float] = {}

    async def sync_clock(self) -> None:
        await self._with_retries(self._hello)

    async def status(self) -> Status:
        return await self._with_retries(self._status, starting=True)

    async def _status(self) -> Status:
        build = await self._database.command("buildInfo")
        hello, seconds = await self._hello()
        return Status(
            version=build["version"],
            topology=topology(hello),
            primary=hello.get("primary"),
            members=tuple(host for kind in ("hosts", "passives", "arbiters") for host in hello.get(kind, ())),
            round_trip_ms=round(seconds * 1000, 2),
            clock_skew_ms=self.now_ms() - time.time_ns() // 1_000_000,
            majority=await read_majority(self._client, hello) if "setName" in hello else None,
            database=self._database.name,
            ignored_database=self._ignored_database,
            missing_actions=await missing_actions(self._client, self._database.name),
        )

    async def prepare(self, indexes: Sequence[Index]) -> None:
        hello, _ = await self._with_retries(self._hello, starting=True)
        if topology(hello) == "standalone":
            raise ConfigError(
                "MongoDB is a standalone server, which has no majority writes or change streams: start mongod "
                "with --replSet rs0 and run rs.initiate() once (one member is enough), or use `headrace stack up`"
            )
        if self._logs_risks:
            status = await self.status()
            # The watcher makes no indexes, and needs fewer rights than a worker.
            for cause, remedy in risks(status if indexes else replace(status, missing_actions=())):
                log.warning("mongodb_risk", cause=cause, remedy=remedy)
        wanted: dict[str, list[Document]] = {}
        for index in indexes:
            specification: Document = {"name": index.name, "key": dict.fromkeys(index.keys, 1)}
            if index.only_with:
                specification["partialFilterExpression"] = {index.only_with: {"$exists": True}}
            wanted.setdefault(index.collection, []).append(specification)
        for collection, specifications in wanted.items():
            try:
                await self._commands.commit({"createIndexes": collection, "indexes": specifications}, starting=True)
            except OperationFailure as error:
                names = ", ".join(specification["name"] for specification in specifications)
                remedy = request_remedy(error.details or {}) or (
                    ". Drop the index that has the same name or keys, or give Headrace a database of its own"
                )
                raise ConfigError(
                    f"MongoDB refused the indexes of `{collection}` ({names}): {describe(error)}{remedy}"
                ) from None

    async def insert(self, collection: str, documents: Sequence[Document], *, ordered: bool = False) -> Inserted:
        if collection in PER_RUN and await self._through_mongos():
            documents = [routing.with_run(document) for document in documents]
            if ordered:
                return await self._insert_by_run(collection, documents)
        if ordered:
            return await self._insert_in_order(collection, documents)
        outcome = Inserted()
        _, errors = await self._commands.write("insert", collection, "documents", documents, ordered=False)
        for error in sorted(errors, key=lambda error: error["index"]):
            _note(outcome, error["index"], error)
        return outcome

    async def update(self, collection: str, updates: Sequence[Update]) -> int:
        """Apply updates in order, and return how many documents matched. After a refusal, only some are applied.

        An upsert whose `_id` exists but does not match counts as no match.
        """
        if not any(update.upsert for update in updates) and await self._may_be_sharded(collection):
            return await self._write_in_waves("update", collection, [_statement(update) for update in updates])
        statements = [_statement(each) if isinstance(each, Update) else each for each in combine_updates(updates)]
        total, collided = 0, None
        while statements:
            count, errors = await self._commands.write("update", collection, "updates", statements, ordered=True)
            total += count
            if not errors:
                break
            if errors[0]["code"] != DUPLICATE_KEY:
                raise WriteRefused(f"MongoDB refused an update of `{collection}`: {_refusal(errors[0])}")
            # It may have raced with the insert of a document that it matches, so it gets a second try.
            position = errors[0]["index"]
            again = statements[position] is collided
            collided = statements[position]
            statements = statements[position + again :]
        return total

    async def delete(self, collection: str, filters: Sequence[Filter]) -> int:
        sharded = await self._may_be_sharded(collection)
        filters = filters if sharded else combine_deletes(filters)
        statements = [{"q": where, "limit": 0} | _hint(where, None) for where in filters]
        if sharded:
            return await self._write_in_waves("delete", collection, statements)
        count, errors = await self._commands.write("delete", collection, "deletes", statements, ordered=True)
        if errors:
            raise WriteRefused(f"MongoDB refused a delete from `{collection}`: {_refusal(errors[0])}")
        return count

    async def find(
        self,
        collection: str,
        where: Filter,
        *,
        fields: Sequence[str] | None = None,
        sort: Sort | None = None,
        limit: int = 0,
        index: str | None = None,
        skip: int = 0,
        one_batch: bool = False,
        spare: str | None = None,
    ) -> list[Document]:
        # Without a batch size the first answer stops at 101 documents.
        command = {"find": collection, "filter": where, "batchSize": 1_000_000} | _hint(where, index)
        if await self._keyed_by_run(collection):
            command["filter"] = routing.aimed(where)
        if fields is not None:
            command["projection"] = dict.fromkeys(("_id", *fields), 1) | ({spare: _spared(spare)} if spare else {})
        if sort:
            command["sort"] = dict(sort)
        if limit:
            command["limit"] = limit
        if skip:
            command["skip"] = skip
        if one_batch:
            command["singleBatch"] = True
        return await self._commands.read(collection, command)

    async def distinct(
        self, collection: str, name: str, where: Filter, *, limit: int, after: str = "", index: str | None = None
    ) -> list[str]:
        # The distinct command has no limit, and takes a hint only from MongoDB 7.1 on.
        async def read(*stages: Document) -> list[Any]:
            match = {"$and": [where, {name: {"$gt": after}}]}
            pipeline = [{"$match": match}, {"$sort": {name: 1}}, {"$group": {"_id": f"${name}"}}, *stages]
            command = {"aggregate": collection, "pipeline": pipeline, "cursor": {"batchSize": asked + 1}}
            return [row["_id"] for row in await self._commands.read(collection, command | _hint(where, index))]

        # A group that skips along an index gives its values in order, and stops at the limit. Sorting them would
        # read them all. No other plan promises an order, so it is checked, on too many values to hold by chance.
        asked = max(limit, _SHOWS_ORDER)
        values = await read({"$limit": asked})
        if all(type(value) is str for value in values) and (len(values) < asked or values == sorted(values)):
            return sorted(values)[:limit]
        texts = {"$match": {"$expr": {"$eq": [{"$type": "$_id"}, "string"]}}}
        return await read(texts, {"$sort": {"_id": 1}}, {"$limit": limit})

    async def count(self, collection: str, where: Filter, *, limit: int = 0, index: str | None = None) -> int:
        # The count command cannot read at majority.
        pipeline = [{"$match": where}, *([{"$limit": limit}] if limit else []), {"$count": "n"}]
        command = {"aggregate": collection, "pipeline": pipeline, "cursor": {}} | _hint(where, index)
        return sum(row["n"] for row in await self._commands.read(collection, command))

    async def any_match(self, probes: Mapping[str, Probe]) -> set[str]:
        (collection, pipeline), *others = (
            (collection, [{"$match": where}, {"$limit": 1}, {"$project": {"_id": {"$literal": name}}}])
            for name, (collection, where) in probes.items()
        )
        unions = [{"$unionWith": {"coll": other, "pipeline": stages}} for other, stages in others]
        command = {"aggregate": collection, "pipeline": [*pipeline, *unions], "cursor": {}}
        return {row["_id"] for row in await self._commands.read(collection, command)}

    @asynccontextmanager
    async def watch(self, marks: Mapping[str, str]) -> AsyncIterator[AsyncIterator[tuple[str, str]]]:
        if any([await self._may_be_sharded(collection) for collection in marks]):
            # mongos holds each change back until every shard has passed it, which an idle one does every 10 s.
            raise Unavailable("A change stream through mongos is slower than polling")
        async with open_marks(self._database, self._with_retries, marks) as changes:
            yield changes

    async def close(self) -> None:
        await close_client(self._client)

    async def _hello(self) -> tuple[Document, float]:
        asked = time.monotonic()
        hello = await self._database.command("hello")
        answered = time.monotonic()
        self._clock.correct(round(hello["localTime"].replace(tzinfo=UTC).timestamp() * 1000), asked, answered)
        self._mongos = topology(hello) == "sharded"
        return hello, answered - asked

    async def _through_mongos(self) -> bool:
        if self._mongos is None:
            await self.sync_clock()
        return bool(self._mongos)

    async def _may_be_sharded(self, collection: str) -> bool:
        return collection in SHARD_KEYS and await self._through_mongos()

    async def _keyed_by_run(self, collection: str) -> bool:
        """Whether every document names its run. The shard key's index is made only once they all do."""
        if collection in self._keyed:
            return True
        if collection not in PER_RUN or not await self._through_mongos():
            return False
        if time.monotonic() >= self._unkeyed_until.get(collection, 0):
            if routing.index_name(collection) in await self._with_retries(lambda: self._index_names(collection)):
                self._keyed.add(collection)
            self._unkeyed_until[collection] = time.monotonic() + _LAYOUT_SECONDS
        return collection in self._keyed

    async def _index_names(self, collection: str) -> list[str]:
        return list(await self._database[collection].index_information())

    async def _write_in_waves(self, verb: str, collection: str, statements: Sequence[Document]) -> int:
        total = 0
        for wave in routing.waves(statements, await self._keyed_by_run(collection)):
            count, errors = await self._commands.write(verb, collection, f"{verb}s", wave, ordered=False)
            if errors:
                raise WriteRefused(f"MongoDB refused to {verb} in `{collection}`: {_refusal(errors[0])}")
            total += count
        return total

    async def _insert_by_run(self, collection: str, documents: Sequence[Document]) -> Inserted:
        """Insert in order within each run only, since an order across shards costs a majority write per document."""
        runs = grouped((document[RUN], position) for position, document in enumerate(documents)).values()
        alone = [positions[0] for positions in runs if len(positions) == 1]
        several = [positions for positions in runs if len(positions) > 1]
        parts = await asyncio.gather(
            self.insert(collection, [documents[position] for position in alone]),
            *(self._insert_in_order(collection, [documents[position] for position in each]) for each in several),
        )
        outcome = Inserted()
        for positions, part in zip([alone, *several], parts, strict=True):
            outcome.duplicates += [positions[index] for index in part.duplicates]
            outcome.refused |= {positions[index]: why for index, why in part.refused.items()}
        outcome.duplicates.sort()
        return outcome

    async def _insert_in_order(self, collection: str, documents: Sequence[Document]) -> Inserted:
        outcome = Inserted()
        pending = list(range(len(documents)))
        while pending:
            # Each error costs a round trip, so ids that are repeated or known to be stored are not sent.
            firsts: dict[Any, int] = {}
            for position in pending:
                firsts.setdefault(documents[position]["_id"], position)
            ids, sent = list(firsts), list(firsts.values())
            _, errors = await self._commands.write(
                "insert", collection, "documents", [documents[p] for p in sent], ordered=True
            )
            stop = errors[0]["index"] if errors else len(sent)
            stored = set(ids[:stop])
            if errors:
                _note(outcome, sent[stop], errors[0])
                if errors[0]["code"] == DUPLICATE_KEY and (rest := ids[stop + 1 :][:MAX_WRITES]):
                    stored.update(row["_id"] for row in await self.find(collection, {"_id": {"$in": rest}}, fields=()))
            settled = set(sent[: stop + 1])
            pending = [position for position in pending if position not in settled]
            outcome.duplicates += [position for position in pending if documents[position]["_id"] in stored]
            pending = [position for position in pending if documents[position]["_id"] not in stored]
        outcome.duplicates.sort()
        return outcome


def _statement(update: Update) -> Document:
    where, change, upsert, index = update
    return {"q": where, "u": change, "upsert": upsert, "multi": type(where.get("_id")) is not str} | _hint(where, index)


def _refusal(error: Document) -> str:
    return name_error(error) + request_remedy(error)


def _note(outcome: Inserted, position: int, error: Document) -> None:
    if error["code"] == DUPLICATE_KEY:
        outcome.duplicates.append(position)
    else:
        outcome.refused[position] = name_error(error)


def _spared(name: str) -> Document:
    """Make a projection that gives a large binary field's size in place of its value."""
    value = f"${name}"
    size = {"$cond": [{"$eq": [{"$type": value}, "binData"]}, {"$binarySize": value}, 0]}
    return {"$cond": [{"$gt": [size, SMALL_BYTES]}, size, value]}


def _id_index(where: Filter) -> str | None:
    """Name the `_id` index if it serves the filter. That spares the planner its trials of each branch of an `$or`."""
    if "_id" in where:
        by_id = where["_id"]
        return "_id_" if type(by_id) is dict and ("$in" in by_id or len(where) == 1) else None
    return "_id_" if "$or" in where and all("_id" in branch for branch in where["$or"]) else None


def _hint(where: Filter, index: str | None) -> Document:
    hint = index or _id_index(where)
    return {"hint": hint} if hint else {}
