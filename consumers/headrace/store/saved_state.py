"""Reading the state that a run saved last, without replaying it."""

from headrace.model.journal import Saved
from headrace.model.payloads import with_types
from headrace.model.runs import Head, scoped
from headrace.store.store import Store


async def read_saved_state(store: Store, key: str) -> tuple[Head | None, Saved | None]:
    """Read a run's head and its latest save. Either is None if there is none."""
    missed_at_base = None
    while (head := await store.heads.get(key)) is not None:
        saved = await store.journal.last_saved(key, head.base)
        if saved is not None or head.expiring or head.base in (0, missed_at_base):
            return head, saved
        # Compaction may have removed the save between the two reads. The head then points to a later one.
        missed_at_base = head.base
    return None, None


async def read_state(store: Store, key: str) -> tuple[bytes | None, bool]:
    """An entity's fields or what a workflow has set, and whether it is an entity's."""
    head, saved = await read_saved_state(store, key)
    if head is not None and head.merged_into:
        return await read_state(store, scoped(head.workspace, head.merged_into))
    if saved is not None and saved.entity:
        return with_types(saved.data, saved.types), True
    return None if head is None else await store.journal.last_state(key), False
