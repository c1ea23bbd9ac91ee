"""The path of a draft's trial or of a stored run, each found in a child process and given as JSON."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec import Raw, Struct

from headrace.engine.replay.flow_path import visits_of
from headrace.flows.definition import Flow
from headrace.flows.expressions import can_evaluate
from headrace.flows.paths import StepPath, path_of, shape_of
from headrace.flows.reading import Source
from headrace.flows.trial import Samples, try_flow
from headrace.model.encrypted import decrypted
from headrace.model.errors import BadInput, Code, ConfigError, Refused
from headrace.model.flows import NEEDS_THE_EXTRA, FlowVersion
from headrace.model.journal import Entry, OpenHook
from headrace.model.large_values import Reference, reference_of, references_of
from headrace.model.runs import Head
from headrace.operations.flow_processes import FlowProcesses
from headrace.store.store import Store

_READ_BYTES = 32_000_000
_Stored = dict[Reference | FlowVersion, bytes | None]


class RunPath(Struct):
    """The steps that a run has come to, and its version of the flow. Unless it is `whole`, the run went further."""

    steps: list[StepPath]
    whole: bool
    document: Raw


async def trial(processes: FlowProcesses, source: Source, samples: Samples, workspace: str) -> bytes:
    """The JSON of a `Trial`. Raises InvalidFlow, and BadInput for bad samples or a limit that was passed."""
    if not can_evaluate():
        raise ConfigError(NEEDS_THE_EXTRA)

    async def prepare() -> Callable[[], bytes]:
        return partial(_trial, source, samples, workspace, datetime.now(UTC))

    return await processes.run(workspace, "the trial", prepare)


async def run_path(processes: FlowProcesses, store: Store, head: Head, *, in_full: bool) -> bytes:
    """The JSON of a `RunPath`. Unless it is `in_full`, it has only the shape of the flow, and no form's link."""
    if head.flow is None:
        raise Refused(f"The run {head.run_id} is not a flow's, so it has no path")
    version = FlowVersion(head.workspace, head.workflow, head.flow)
    decrypted(head.input, "The run's input")

    async def prepare() -> Callable[[], bytes]:
        if (document := await store.load(head.key, version)) is None:
            raise Refused(f"Version {version.version} of the flow {version.name} is no longer stored")
        journal = await _journal(store, head)
        references = {each for entry in journal for each in references_of(entry)}
        references.update(filter(None, [reference_of(head.types)]))
        if sum(each.size for each in references) > _READ_BYTES:
            raise _too_large()
        stored: _Stored = {each: await store.load(head.key, each) for each in references}
        return partial(_run_path, head, journal, stored | {version: document}, document, in_full)

    return await processes.run(head.workspace, "the replay of the run", prepare)


async def _journal(store: Store, head: Head) -> list[Entry]:
    def room(key: str, size_bytes: int) -> bool:
        if size_bytes > _READ_BYTES:
            raise _too_large()
        return True

    if (pages := (await store.journal.read({head.key: head.base}, room)).get(head.key)) is None:
        raise Refused("The run's journal cannot be read")
    return [entry for page in pages for entry in page.entries]


def _too_large() -> BadInput:
    return BadInput(Code.LIMIT_EXCEEDED, f"a path is drawn for a run that has stored up to {_READ_BYTES // 10**6} MB")


def _trial(source: Source, samples: Samples, workspace: str, now: datetime) -> bytes:
    return msgspec.json.encode(try_flow(source, samples, workspace, now))


def _run_path(head: Head, journal: list[Entry], stored: _Stored, document: bytes, in_full: bool) -> bytes:
    visits, whole = visits_of(head, journal, stored, max(head.created, head.not_before or 0))
    if in_full:
        return msgspec.json.encode(RunPath(path_of(visits), whole, Raw(document)))
    shape = msgspec.json.encode(shape_of(Flow(msgspec.json.decode(document))))
    data = msgspec.json.encode(RunPath(path_of(visits, in_full=False), whole, Raw(shape)))
    # An error may carry a link out of `notify`.
    for token in (entry.token for entry in journal if type(entry) is OpenHook):
        data = data.replace(token.encode(), b"(hidden)")
    return data
