"""What a date trigger makes of one row event."""

from headrace.engine.rules import matching
from headrace.engine.rules.date_times import firing_time
from headrace.engine.rules.matching import RowListener
from headrace.engine.rules.row_dates import DateChange, event_time
from headrace.model.errors import BadInput
from headrace.model.messages import Row, RowMessage
from headrace.model.records import Record
from headrace.model.row_dates import RowDate
from headrace.model.runs import STORED_FORMAT
from headrace.sdk.steps import chain_of
from headrace.sdk.triggers import OnRowDate

# A workflow that sets its own next date at least this far ahead is a recurrence, and not a runaway loop.
_RECURRENCE_MS = 60_000


def date_change(
    listener: RowListener,
    message: RowMessage,
    row: Row | RowMessage,
    event_id: str,
    record: Record,
    order: str,
    lane: str,
    now: int,
) -> DateChange:
    """The verdict is what it would be if the trigger's `when` agrees."""
    trigger = listener.trigger
    assert isinstance(trigger, OnRowDate)
    date = RowDate(
        key=matching.date_key(message.workspace, row.row_id or "", listener),
        v=STORED_FORMAT,
        workspace=message.workspace,
        workflow=listener.workflow,
        trigger=listener.name,
        of_app=not listener.of_flow,
        at=event_time(record, now),
        order=order,
        seen=(matching.short_hash(event_id),),
        fires_past=trigger.past == "fire",
    )
    if row.event == "deleted":
        return DateChange(date, "deleted")
    try:
        value = matching.field_of(row.row, trigger.field)
    except BadInput:
        return DateChange(date, "unreadable")
    if value is None or value == "":
        return DateChange(date, "missing")
    date.time = firing_time(trigger, value)
    if date.time is None:
        return DateChange(date, "unreadable")
    date.input, date.cause = matching.date_input(message, row, with_types=listener.of_flow), chain_of(message.cause)
    date.lane, date.locked = lane, listener.locked
    if trigger.allow_self and listener.workflow in date.cause and date.time >= date.at + _RECURRENCE_MS:
        date.cause = ()
    return DateChange(date, "loop" if matching.loop_of(listener, date.cause) else "set")
