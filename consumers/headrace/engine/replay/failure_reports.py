"""Starting the workflow that `on_failure=` names, as a detached child of the run that has failed."""

import hashlib

import msgspec
from msgspec import Raw

from headrace.engine.replay.summary import JournalSummary
from headrace.model.call_keys import ON_FAILURE, CallKey, CallKind
from headrace.model.errors import Code
from headrace.model.journal import StartChild
from headrace.model.large_values import own_types, reference_of
from headrace.model.runs import Status, identity_of, without_traceback
from headrace.sdk.catalog import Catalog
from headrace.sdk.values import shapes


def report_failure(catalog: Catalog, summary: JournalSummary) -> None:
    """Call it when the run has just ended. The start is journaled ahead of the ending, so it cannot be lost."""
    head, ended = summary.head, summary.ended
    if ended is None or ended.status is not Status.FAILED or ended.failure is None:
        return
    definition = catalog.find(head.workflow, summary.version) or catalog.find(head.workflow, None)
    definition = definition if head.flow is None else None
    handler = catalog.on_failure(definition)
    if handler is None or handler in (*head.cause, head.workflow):
        return
    # A run that its own lock turned away was never admitted.
    if definition and definition.lock and ended.failure.code == Code.ALREADY_EXECUTING and summary.outcomes == 1:
        return
    saved = summary.saved
    input, types = (saved.data, saved.types) if saved and not saved.entity else (Raw(head.input), head.types)
    # The report is a run's input, which its workspace's keys may read.
    error = without_traceback(ended.failure)
    report = {"run_id": head.run_id, "workflow": head.workflow, "input": input, "error": error}
    shape = shapes.unpack(own_types(types))
    report_shape = shape and ["mapping", ["builtins", "dict"], [shapes.PLAIN] * 4, [None, None, shape, None]]
    key = CallKey.of(CallKind.CHILD.named(ON_FAILURE), head.retries + 1)
    unique = hashlib.blake2b(f"{identity_of(head)}/{key}".encode(), digest_size=12).hexdigest()
    if key not in summary.recorded:
        data, run_id = Raw(msgspec.json.encode(report)), f"{handler[:40]}-{unique}"
        reference, types = reference_of(types), shapes.pack(report_shape or None)
        types = reference.ahead_of(types) if reference else types
        start = StartChild(key, ended.at, run_id, handler, data, False, types=types)
        summary.pending.insert(-1, start)
