"""Which runs to read, as filters for the indexes that can find them."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.model.runs import FINISHED, OPEN, Head, Status
from headrace.store.database import Document
from headrace.store.schema import ANY_NAME

STORED = (*OPEN, *FINISHED)


class Selection(NamedTuple):
    """Which runs to list. `after` and `before` are `order` values, and exclusive."""

    workspace: str | None = None
    workflow: str | None = None
    statuses: Sequence[Status] = STORED
    error_code: str | None = None
    after: str = ""
    before: str = "~"
    # As heads store them. A run must have them all.
    tags: Sequence[str] = ()
    run_id: str | None = None
    # Leave out the runs that ended after this time, and stop a walk after this many.
    ended_by: int | None = None
    at_most: int | None = None

    @property
    def narrows_state(self) -> bool:
        return self.workflow is not None or len(self.statuses) < len(STORED)

    @property
    def sifted(self) -> bool:
        """Whether no one index holds all that it asks."""
        return self.error_code is not None or len(self.tags) + self.narrows_state > 1

    def indexed(self, tag: str | None = None) -> Document:
        """The part that one index holds: that of this tag, or else that of workflows and statuses."""
        where: Document = {} if self.workspace is None else {"workspace": self.workspace}
        return (
            where
            | (self._state() if tag is None else {"tags": tag})
            | {"order": {"$gt": self.after, "$lt": self.before}}
        )

    def index_name(self, tag: str | None = None) -> str:
        if tag is None:
            return index_for(self.workspace)
        return "tagged" if self.workspace is None else "tagged_in"

    def whole(self, tag: str | None = None) -> Document:
        """All that it asks but a run id, for the index that `indexed` is for."""
        where = self.indexed(tag) | (self._state() if self.narrows_state else {})
        if others := [{"tags": each} for each in self.tags if each != tag]:
            where["$and"] = others
        if self.error_code is not None:
            where["error.code"] = {"$in": _spellings(self.error_code)}
        return where

    def admits(self, head: Head) -> bool:
        return (
            not head.deleted
            and self.workflow in (None, head.workflow)
            and head.status in self.statuses
            and all(tag in head.tags for tag in self.tags)
            and (self.error_code is None or (head.error is not None and head.error.code in _spellings(self.error_code)))
            and (self.ended_by is None or (head.ended or 0) <= self.ended_by)
        )

    def past(self, order: str, newest_first: bool) -> "Selection":
        return self._replace(before=order) if newest_first else self._replace(after=order)

    def _state(self) -> Document:
        return {"workflow": self.workflow or ANY_NAME, "status": {"$in": [status.value for status in self.statuses]}}


def index_for(workspace: str | None) -> str:
    return "by_workflow" if workspace is None else "by_workspace"


def _spellings(code: str) -> list[str]:
    """Headrace's codes are in capitals. An app's own may not be."""
    return list(dict.fromkeys((code, code.upper(), code.lower())))
