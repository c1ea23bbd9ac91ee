"""What must hold for any bytes. The property tests and the fuzzers share it."""

from contextlib import suppress

from headrace.model import messages, payloads, records
from headrace.model.errors import BadInput
from headrace.model.records import Record


def check_message(data):
    """Every parser accepts the bytes or raises BadInput, and what it accepts can be written and read again."""
    for decode in (messages.decode_message, messages.decode_rows):
        try:
            message = decode(data)
        except BadInput:
            continue
        assert decode(messages.encode_message(message)) == message
        for row in getattr(message, "rows", None) or ():
            with suppress(BadInput):
                messages.decode_row(row)
    with suppress(BadInput):
        payloads.decode(messages.decode_value(data))
    record = Record("WorkFlow", 0, 0, 0, None, None, {records.ATTEMPT: data, records.MESSAGE_ID: data})
    assert 0 < len(messages.message_id(record).encode()) <= payloads.MAX_NAME_BYTES
    with suppress(BadInput):
        assert messages.delivery_attempt(record) >= 1
