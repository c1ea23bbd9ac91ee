"""Which version of a workflow's code a generation runs on."""

from headrace.engine.replay.generation import Mismatch
from headrace.engine.replay.summary import JournalSummary
from headrace.model.journal import Adopted
from headrace.model.runs import Head
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.catalog import Catalog


def choose_definition(catalog: Catalog, summary: JournalSummary, flow: WorkflowDefinition | None) -> WorkflowDefinition:
    """The run's own version. A run that has none takes the newest, and so does an entity between two messages.

    It raises Mismatch if this worker does not have that code.
    """
    if flow is not None:
        if summary.version is None:
            summary.add(Adopted(flow.version))
        return flow
    name, saved = summary.head.workflow, summary.saved
    version, newest = summary.version, catalog.newest.get(name)
    between_messages = saved is not None and saved.entity and not summary.outcomes
    if newest is not None and (version is None or (between_messages and newest.version > version)):
        if between_messages and not newest.is_entity:
            raise changed_kind(name)
        version = newest.version
        summary.add(Adopted(version))
    definition = catalog.find(name, version)
    if definition is None:
        raise Mismatch(f"a worker that has workflow {name}" + ("" if version is None else f" version {version}"))
    if saved is not None and saved.entity != definition.is_entity:
        raise changed_kind(name)
    return definition


def changed_kind(name: str) -> Mismatch:
    return Mismatch(f"the replay does not fit: {name} has changed between a workflow and an entity")


def deadline_of(head: Head, definition: WorkflowDefinition) -> int | None:
    """The start's own deadline, or else the one that this version declares."""
    if head.deadline is None and definition.deadline_ms is not None:
        return (head.not_before or head.created) + definition.deadline_ms
    return head.deadline
