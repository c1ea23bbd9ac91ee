"""Deleting a finished run with the children that it awaited."""

from collections.abc import Sequence

from headrace.client.connection import Connection
from headrace.model.errors import Refused
from headrace.model.features import Feature
from headrace.model.runs import Head, child_mark, scoped
from headrace.store.store import Store

_AT_ONCE = 500


class NoSuchRun(Refused):
    def __init__(self, workspace: str, run_id: str) -> None:
        super().__init__(f"The workspace {workspace} has no run {run_id}")


async def delete_run(connection: Connection, workspace: str, run_id: str) -> int:
    """The run itself goes last, so that a deletion which was cut off can be repeated."""
    store, key = connection.store, scoped(workspace, run_id)
    await connection.require(Feature.ERASURE)
    await connection.prepare()
    if (head := await store.heads.get(key)) is None:
        if await store.heads.tombstones([key]):
            return 0
        raise NoSuchRun(workspace, run_id)
    if not head.status.finished:
        raise _refusal(head, f"it is {head.status}; cancel it, or wait for it to end")
    if head.awaited and head.parent:
        parent = await store.heads.get(scoped(workspace, head.parent))
        if parent is not None and head.order.endswith(child_mark(parent, run_id)):
            raise _refusal(head, f"it is an awaited child; delete its parent, {head.parent}")
    batches = await _family(store, head)
    if child := next((each for batch in batches for each in batch if not each.status.finished), None):
        raise _refusal(head, f"its child {child.run_id} is {child.status}; cancel that, or wait for it to end")
    # Only its parent's retry reopens an awaited child, so marking the run holds the whole family still.
    if not await store.expiry.mark_deleting([head]):
        raise _refusal(head, "it has just been retried")
    deleted = 0
    for batch in reversed(batches):
        await store.expiry.mark_deleting(batch)
        deleted += len(await store.expiry.remove_marked([each.key for each in batch], tombstones=True))
    return deleted


async def _family(store: Store, head: Head) -> list[Sequence[Head]]:
    """The run and its awaited descendants, in batches, parents first."""
    batches: list[Sequence[Head]] = [[head]]
    for parents in batches:
        children = await store.expiry.awaited_children(parents)
        batches += (children[first : first + _AT_ONCE] for first in range(0, len(children), _AT_ONCE))
    return batches


def _refusal(head: Head, reason: str) -> Refused:
    return Refused(f"Run {head.run_id} cannot be deleted: {reason}")
