"""The records that a watched collection's changes become: row events, or dead letters that name the row."""

import hashlib
from datetime import UTC, datetime
from typing import Any

import msgspec

from headrace.flows.row_rules import CAUSE
from headrace.model import records
from headrace.model.errors import BadInput, Code
from headrace.model.field_types import if_room
from headrace.model.messages import DEFAULT_WORKSPACE, RowMessage, encode_message
from headrace.model.records import Outgoing
from headrace.model.topics import DEAD_LETTER, ROWS
from headrace.store.change_feed import Change, Gap, StreamPosition

_MARKER = "#"
_MAX_CAUSES = 100
_SHOWN_CHARACTERS = 300


class RowEvents:
    def __init__(self, worksheet: str, workspace_field: str | None) -> None:
        self._worksheet = worksheet
        self._workspace_field = workspace_field

    def record(self, change: Change, position: StreamPosition) -> Outgoing:
        try:
            message = self._outline(change, position)
            message.workspace = self.workspace(change)
            message.cause = _chain(change.cause)
            check_images(change)
            message.row = msgspec.Raw(msgspec.json.encode(change.row))
            message.before = msgspec.Raw(msgspec.json.encode(change.before))
            message.field_types = if_room(change.types, len(message.row) + len(message.before))
            # After its type byte, a resume token begins with the oplog's timestamp.
            headers = {records.EVENT_ORDER: position.token[2:18].lower().encode()} if position.token else None
            return Outgoing(ROWS, _key(message), encode_message(message), headers, position.at_ms)
        except BadInput as error:
            return self.dead_letter(change, position, error)

    def dead_letter(self, change: Change, position: StreamPosition, error: BadInput) -> Outgoing:
        """Make a change's dead letter. It has no images, and can be redriven if the rest of the event is valid."""
        message = self._outline(change, position)
        explanation = f"row {message.row_id} of {self._worksheet}: {error.message}"
        headers = {records.ERROR_CODE: error.code.encode(), records.ERROR_MESSAGE: explanation.encode()}
        try:
            message.workspace = self.workspace(change)
            message.cause = _chain(change.cause)
            value = encode_message(message)
            headers |= {
                records.WORKSPACE: message.workspace.encode(),
                records.ORIGIN_TOPIC: ROWS.encode(),
                records.ORIGIN_TIMESTAMP: b"%d" % position.at_ms,
            }
        except BadInput:
            message = self._outline(change, position)
            value = msgspec.json.encode(message)
        return Outgoing(DEAD_LETTER, _key(message), value, headers)

    def gap_letter(self, gap: Gap) -> Outgoing:
        since, until = (datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="seconds") for ms in gap)
        explanation = f"changes to {self._worksheet} from {since} until {until} left the oplog before they were read"
        value = msgspec.json.encode({"worksheet": self._worksheet, "lost_from": since, "lost_until": until})
        headers = {records.ERROR_CODE: Code.HISTORY_LOST.encode(), records.ERROR_MESSAGE: explanation.encode()}
        return Outgoing(DEAD_LETTER, self._worksheet.encode(), value, headers)

    def _outline(self, change: Change, position: StreamPosition) -> RowMessage:
        # A change has the same resume token on every delivery, to any watcher.
        event_id = hashlib.blake2b(f"{position.token}".encode(), digest_size=16).hexdigest()
        # An id that is cut is still over the limit, so it is refused and not taken for another.
        row_id = change.row_id[:_SHOWN_CHARACTERS]
        return RowMessage(worksheet=self._worksheet, id=event_id, row_id=row_id, event=change.event)

    def workspace(self, change: Change) -> str:
        if self._workspace_field is None:
            return DEFAULT_WORKSPACE
        if type(change.workspace) in (str, int):
            return str(change.workspace)
        if not change.images_bytes:
            raise _no_images()
        raise BadInput(
            Code.INVALID_MESSAGE, f"`{self._workspace_field}` must name the workspace, as text, an id or a whole number"
        )


def _key(message: RowMessage) -> bytes:
    return f"{message.workspace}/{message.worksheet}/{message.row_id}".encode()


def _chain(cause: Any) -> tuple[str, ...]:
    if cause is None:
        return ()
    if not isinstance(cause, list) or len(cause) > _MAX_CAUSES or not all(isinstance(name, str) for name in cause):
        raise BadInput(Code.INVALID_MESSAGE, f"`{CAUSE}` must be a list of at most {_MAX_CAUSES} workflow names")
    return tuple(name for name in cause if not name.startswith(_MARKER))


def check_images(change: Change) -> None:
    if change.row is not None or change.before is not None:
        return
    if change.images_bytes:
        raise BadInput(Code.LIMIT_EXCEEDED, f"the change is {change.images_bytes:,} bytes; the size limit is 900 KB")
    if change.event != "deleted":
        raise _no_images()


def _no_images() -> BadInput:
    return BadInput(Code.INVALID_MESSAGE, "MongoDB has no image of this change: images were off, or have expired")
