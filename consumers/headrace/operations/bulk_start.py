"""Starts from JSON Lines or CSV, one at a time, so that memory does not follow the length of the input."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

import msgspec
from msgspec import Raw

from headrace.model import payloads
from headrace.model.errors import BadInput, Code
from headrace.model.messages import Start, encode_message
from headrace.model.records import Outgoing
from headrace.operations.csv_rows import CsvOptions, CsvRows, wrong_encoding

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_id = msgspec.json.Decoder(str | int).decode
_raw = msgspec.json.Decoder(Raw).decode


@dataclass(frozen=True)
class BulkStart:
    workflow: str
    workspace: str
    lane: str
    # The field of each input that is its run id.
    id_field: str | None = None
    # Goes into the ids that come from content, so that the same lines can be started anew.
    name: str = ""
    tags: dict[str, str] | None = None
    # None for JSON Lines.
    csv: CsvOptions | None = None

    def __post_init__(self) -> None:
        payloads.check_name(self.workflow, "the workflow's name")
        payloads.check_name(self.workspace, "the workspace")

    def records(self, text: TextIO) -> Iterator[Outgoing]:
        """Make a start from each line or row, keyed by its run id. A bad one raises BadInput, with its number.

        Without `id_field` an id stands for a line and all the lines before it. So equal lines are separate runs, and
        input that is repeated, mended from some line on, or added to, keeps the ids that it had.
        """
        content = hashlib.blake2b(ascii((self.workflow, self.name)).encode(), digest_size=12)
        inputs = _json_lines(text) if self.csv is None else _csv_rows(text, self.csv)
        for index, (number, data) in enumerate(inputs, 1):
            try:
                content.update(data + b"\n")
                run_id = f"{index}-{content.hexdigest()}" if self.id_field is None else _run_id(data, self.id_field)
                start = Start(
                    workspace=self.workspace, workflow=self.workflow, run_id=run_id, input=Raw(data), tags=self.tags
                )
                value = encode_message(start)
            except BadInput as error:
                raise BadInput(error.code, f"line {number}: {error.message}") from None
            yield Outgoing(self.lane, run_id.encode(), value)


def _json_lines(text: TextIO) -> Iterator[tuple[int, bytes]]:
    first = True
    for number, line in enumerate(iter(lambda: text.readline(payloads.MAX_BYTES + 1), ""), 1):
        if len(line) > payloads.MAX_BYTES:
            raise BadInput(Code.LIMIT_EXCEEDED, f"line {number}: the input is over the size limit of 900 KB")
        if line.isspace():
            continue
        try:
            data, first = parse_json(line, "the input"), False
        except BadInput as error:
            cause = error.message
            if isinstance(error.__context__, UnicodeError):
                cause = wrong_encoding(text)
            elif first and not line.lstrip().startswith(("{", "[")):
                cause += "; for CSV give --format csv"
            raise BadInput(error.code, f"line {number}: {cause}") from None
        yield number, data


def _csv_rows(text: TextIO, options: CsvOptions) -> Iterator[tuple[int, bytes]]:
    for number, row in CsvRows(text, options):
        if len(data := msgspec.json.encode(row)) > payloads.MAX_BYTES:
            raise BadInput(Code.LIMIT_EXCEEDED, f"line {number}: the row is over the size limit of 900 KB")
        yield number, data


def parse_json(text: str, what: str) -> bytes:
    """Check JSON text, and return it with no spare white space. `text` was decoded with `surrogateescape`."""
    try:
        data = text.strip().encode()
        payloads.check_limits(data, what)
        return msgspec.json.format(_raw(data), indent=-1)
    except UnicodeEncodeError:
        raise BadInput(Code.INVALID_JSON, f"{what} is not UTF-8; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise BadInput(Code.INVALID_JSON, f"{what} is not one JSON value: {error}") from None


def _run_id(data: bytes, field: str) -> str:
    try:
        fields = _fields(data)
    except msgspec.ValidationError:
        raise BadInput(Code.INVALID_INPUT, f"the input is not an object, so it has no field `{field}`") from None
    if field not in fields:
        raise BadInput(Code.INVALID_INPUT, f"there is no field `{field}`, only: {', '.join(fields)[:200] or 'none'}")
    try:
        return payloads.check_name(str(_id(fields[field])), f"the field `{field}`")
    except msgspec.ValidationError:
        raise BadInput(Code.INVALID_INPUT, f"the field `{field}` must be text or a whole number") from None
