"""Forks and restarts: new runs that do an old one over. They are starts like any other; the old run is only read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Raw

from headrace.client.connection import Connection, new_id
from headrace.engine.replay.forking import fork_journal, fork_points, is_entity, undone_by
from headrace.model.call_keys import CallKey
from headrace.model.encrypted import decrypted
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.features import Feature
from headrace.model.journal import AttemptFailed, Done, Entry, Failed
from headrace.model.large_values import reference_of, references_of
from headrace.model.messages import Start
from headrace.model.payloads import check_name, types_of, with_types
from headrace.model.runs import Head, Status, identity_of, scoped
from headrace.model.tags import from_stored
from headrace.model.topics import BATCH, MAIN
from headrace.store.store import Store

RESTARTED_ALREADY = "it has been restarted already"
_GONE = "it is being removed"
_STEPS_LISTED = 30
_RELATIVES_READ = 50
# Each has its input in memory.
_RESTARTED_AT_ONCE = 50


@dataclass(frozen=True)
class Rerun:
    """A fork or restart. If it `existed`, this request has started nothing, and `status` is that run's."""

    workspace: str
    run_id: str
    status: Status = Status.UNKNOWN
    existed: bool = False


async def fork(connection: Connection, head: Head, from_step: str, run_id: str | None = None) -> Rerun:
    """Start a run that reuses this one's results from before that call. Raises Refused, with the reason, if unsafe."""
    store = connection.store
    await connection.require(Feature.RERUNS)
    if head.merged_into:
        raise _cannot_fork(head, f"run {head.merged_into} took its place; fork that")
    await store.database.sync_clock()
    head, journal = await _read_journal(store, head)
    points = fork_points(head, journal)
    call = _call_named(from_step, head, journal, list(points))
    start = _start(head, with_types(head.input, head.types), run_id, "fork", call.encode())
    start.origin_step = str(call)
    if existing := await _existing(store, start):
        return existing
    reused = fork_journal(head, journal, points[call], store.now())
    await _check_nothing_is_undone(store, head, journal, reused, call)
    await _copy_large_values(store, head, start, reused)
    start.copy_id, start.copy_pages = await store.fork_copies.add(scoped(head.workspace, str(start.run_id)), reused)
    return await _send(connection, start)


async def restart(connection: Connection, head: Head, input: bytes | None = None, run_id: str | None = None) -> Rerun:
    """Start a run that reuses nothing, with this one's input unless it is given another."""
    await connection.require(Feature.RERUNS)
    start = _restart_of(head, input, run_id)
    if existing := await _existing(connection.store, start):
        return existing
    await _copy_large_values(connection.store, head, start)
    return await _send(connection, start)


async def restart_all(connection: Connection, heads: Sequence[Head]) -> dict[str, str]:
    """Restart those runs that can be, and return the reasons for the others, by key. The heads need no inputs."""
    store = connection.store
    await connection.require(Feature.RERUNS)
    # A filter that matches a parent often matches its children too, which would then be done twice over.
    reasons = {head.key: f"it is an awaited child; restart its parent, {head.parent}" for head in heads if head.awaited}
    keys = [head.key for head in heads if head.key not in reasons]
    for first in range(0, len(keys), _RESTARTED_AT_ONCE):
        part = keys[first : first + _RESTARTED_AT_ONCE]
        found, _ = await store.heads.read(part)
        await store.heads.fill_inputs(list(found.values()))
        starts = {key: _restart_of(head, None, None) for key, head in found.items() if head.input and not head.expiring}
        taken = await store.heads.peek([_key_of(start) for start in starts.values()], ())
        outgoing = []
        for key in part:
            if key not in starts or _key_of(starts[key]) in taken:
                reasons[key] = RESTARTED_ALREADY if key in starts else _GONE
                continue
            try:
                outgoing.append(connection.outgoing(BATCH, str(starts[key].run_id), starts[key]))
                await _copy_large_values(store, found[key], starts[key])
            except BadInput as error:
                reasons[key] = error.message
        await connection.send(outgoing)
    return reasons


def _restart_of(head: Head, input: bytes | None, run_id: str | None) -> Start:
    input = with_types(head.input, head.types) if input is None else input
    return _start(head, input, run_id, "restart", input + types_of(input).encode())


def _start(head: Head, input: bytes, run_id: str | None, verb: str, request: bytes) -> Start:
    """With no `run_id`, the same request of the same run always gives the same id, and so is safe to repeat."""
    decrypted(input, f"The input of run {head.run_id}")
    if run_id is None:
        digest = hashlib.blake2b(f"{identity_of(head)}/".encode() + request, digest_size=5).hexdigest()
        run_id = f"{head.run_id.encode()[:200].decode(errors='ignore')}-{verb}-{digest}"
    return Start(
        workspace=head.workspace,
        workflow=head.workflow,
        run_id=check_name(run_id, "run_id"),
        input=Raw(input),
        types=types_of(input),
        deadline=None if head.deadline is None else max(head.deadline - (head.not_before or head.created), 1) / 1000,
        cause=head.cause,
        tags=from_stored(head.tags) or None,
        origin=head.run_id,
        only_python=head.flow is None and head.version is not None,
    )


async def _copy_large_values(store: Store, head: Head, start: Start, reused: Sequence[Entry] = ()) -> None:
    """The new run gets its own, since it may outlive its origin."""
    references = {reference_of(start.types), *(reference for entry in reused for reference in references_of(entry))}
    if large := [each for each in references if each is not None]:
        await store.database.sync_clock()
        await store.values.copy(head.key, _key_of(start), large, sender=new_id())


def _key_of(start: Start) -> str:
    return scoped(start.workspace, str(start.run_id))


async def _existing(store: Store, start: Start) -> Rerun | None:
    if (head := await store.heads.get(_key_of(start))) is None:
        if await store.heads.tombstones([_key_of(start)]):
            raise Refused(f"The id {start.run_id} is that of a deleted run; give the new run an id of its own")
        return None
    if (head.origin, head.origin_step) != (start.origin, start.origin_step):
        raise Refused(f"The id {head.run_id} is taken by another run; give the new run an id of its own, or none")
    return Rerun(head.workspace, head.run_id, head.status, existed=True)


async def _send(connection: Connection, start: Start) -> Rerun:
    await connection.send([connection.outgoing(MAIN, str(start.run_id), start)])
    return Rerun(start.workspace, str(start.run_id))


async def _read_journal(store: Store, head: Head) -> tuple[Head, list[Entry]]:
    """The whole of its present generation. The head is read again, to see that no page was deleted meanwhile."""
    while True:
        pages = (await store.journal.read({head.key: head.base})).get(head.key)
        later = await store.heads.get(head.key)
        if later is None or later.expiring or later.order != head.order:
            raise _cannot_fork(head, _GONE)
        if later.base == head.base:
            break
        head = later
    if pages is None:
        raise _cannot_fork(head, "its journal cannot be read; restart it")
    if not head.base and sum(bool(page.entries) for page in pages) < head.copy_pages:
        raise _cannot_fork(head, f"it is a fork that has not begun; fork its origin, {head.origin}")
    return head, [entry for page in pages for entry in page.entries]


def _call_named(name: str, head: Head, journal: Sequence[Entry], calls: list[CallKey]) -> CallKey:
    """A name that was called only once needs no number. A label serves too, such as the id of a flow's step."""
    if is_entity(journal):
        raise _cannot_fork(head, "an entity keeps its state and not its steps; restart it, or send the message again")
    if not isinstance(name, str) or not name:
        raise BadInput(Code.INVALID_INPUT, '`from_step` must name a call, such as "charge#1"')
    if name in calls:
        return CallKey(name)
    named = [call for call in calls if name in (call.name, f"{call.name}#{call.number}")]
    if not named:
        noted = (each for each in journal if isinstance(each, Done | Failed | AttemptFailed))
        labelled = {each.call for each in noted if each.notes and each.notes.label == name}
        named = [call for call in calls if call in labelled]
    if len(named) == 1:
        return named[0]
    listed = named or calls
    half, more = _STEPS_LISTED // 2, len(listed) - _STEPS_LISTED
    known = ", ".join([*listed[:half], f"{more:,} more", *listed[-half:]] if more > 0 else listed)
    what = f"has called {name} more than once" if named else f"has no step {name[:300]} to fork from"
    raise BadInput(Code.INVALID_INPUT, f"run {head.run_id} {what}; it has: {known or 'none, so restart it'}")


async def _check_nothing_is_undone(
    store: Store, head: Head, journal: Sequence[Entry], reused: Sequence[Entry], call: str
) -> None:
    """The run's origin and its other forks share results with it, and any of them may have compensated those."""
    pending, seen = [head], {head.run_id}
    for each in pending:
        if each is not head:
            pages = (await store.journal.read({each.key: each.base})).get(each.key, [])
            journal = [entry for page in pages for entry in page.entries]
        if undoer := undone_by(reused, journal):
            where = "" if each is head else f" in run {each.run_id}"
            raise Refused(
                f"Run {head.run_id} cannot be forked from {call}: that would reuse results which {undoer}{where} may "
                "have undone. Restart it instead, or fork from an earlier step"
            )
        related = await store.heads.reruns_of(each.workspace, each.run_id, _RELATIVES_READ)
        related += [each.origin] if each.origin and each.origin_step else []
        new = [run_id for run_id in related if run_id not in seen][: max(0, _RELATIVES_READ - len(seen))]
        seen.update(new)
        found, _ = await store.heads.read([scoped(each.workspace, run_id) for run_id in new]) if new else ({}, [])
        pending += [other for other in found.values() if other.origin_step or other.run_id == each.origin]


def _cannot_fork(head: Head, reason: str) -> Refused:
    return Refused(f"Run {head.run_id} cannot be forked: {reason}")
