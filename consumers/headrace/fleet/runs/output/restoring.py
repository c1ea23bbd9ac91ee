"""Taking over a run's log: fencing off its last owner, and learning what that one's steps had written."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from headrace.engine.rules.stream_log import CallId, StreamLog
from headrace.model.encrypted import decrypted
from headrace.model.journal import Page
from headrace.model.payloads import with_types
from headrace.model.runs import Head
from headrace.model.streams import LogPage, decode_checkpoints
from headrace.store.streams import DamagedLog, StreamLogs


class Restored(NamedTuple):
    log: StreamLog
    checkpoints: dict[CallId, bytes]


async def restore(logs: StreamLogs, head: Head, journal: Sequence[Page], *, fenced: bool) -> Restored | None:
    """Returns None if a later owner has the log. Raises KeyMissing or DamagedLog if it cannot be read."""
    last = await logs.last(head.key)
    while not fenced:
        if last is not None and last.epoch >= head.epoch:
            return None
        claim = LogPage(0, head.epoch)
        if last is not None:
            claim = LogPage(last.seq + 1, head.epoch, generation=last.generation, states_from=last.states_from)
        outcome = await logs.append([(head.key, claim)])
        if outcome.refused:
            raise DamagedLog(outcome.refused[0])
        # If the last owner got one more page in, the next place is tried.
        fenced = not outcome.fenced
        last = claim if fenced else await logs.last(head.key)
    # Where earlier pages of the journal are gone, the first of these has a save that gives the generation.
    log = StreamLog(-1 if head.base else 0, last)
    if last is not None:
        log.restore(await logs.states(head.key, last.states_from))
    for page in journal:
        for entry in page.entries:
            log.note_recorded(entry)
    return Restored(log, await _checkpoints(logs, head.key, log))


async def _checkpoints(logs: StreamLogs, key: str, log: StreamLog) -> dict[CallId, bytes]:
    wanted, found = log.checkpoint_pages(), {}
    for page in await logs.checkpoints(key, set(wanted.values())) if wanted else ():
        try:
            checkpoints = decode_checkpoints(decrypted(page.checkpoints, "A checkpoint"))
        except msgspec.DecodeError:
            continue
        for each in checkpoints:
            if wanted.get(identity := (each.generation, each.call)) == page.seq:
                found[identity] = with_types(each.value, each.types)
                log.note_checkpoint_size(identity, len(each.value))
    if len(found) < len(wanted):
        raise DamagedLog(f"A checkpoint of {key} cannot be decoded")
    return found
