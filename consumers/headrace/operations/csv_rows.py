"""The rows of a CSV file as spreadsheets save it. Where the table's layout is in doubt, it names the flag to pass."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple, TextIO

from headrace.model import payloads
from headrace.model.errors import BadInput, Code

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
# What `surrogateescape` leaves of bytes that do not decode, and what UTF-16 looks like in another encoding.
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_HEADER_LINE = "give the header's line with --header-line"
_TOO_LARGE = "the row is over the size limit of 900 KB, or a quote in it is never closed"


class _Row(NamedTuple):
    # Its first and last lines in the file.
    line: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class CsvOptions:
    delimiter: str | None = None
    header_line: int | None = None
    # Whether a row may end before its last columns.
    pad_rows: bool = False


class CsvRows:
    """It reads the header at once, and then gives each row's line number and its cells by column."""

    def __init__(self, text: TextIO, options: CsvOptions) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), payloads.MAX_BYTES))
        self._options = options
        self._lines = _lines(text)
        self._sample = _sample(self._lines)
        delimiter = options.delimiter
        if self._sample and (declared := _SEP_LINE.fullmatch(self._sample[0][1])):
            delimiter, self._sample = delimiter or declared[1], self._sample[1:]
        if options.header_line:
            self._lines = (each for each in chain(self._sample, self._lines) if each[0] >= (options.header_line or 0))
            self._sample = _sample(self._lines)
        elif self._sample and re.match(r'\s*\[?\{\s*"', self._sample[0][1]):
            raise _bad(self._sample[0][0], "this is JSON, not CSV; for JSON Lines give --format jsonl")
        self._delimiter = delimiter or self._find_delimiter()
        rows, at = self._sampled(self._delimiter)
        if rows and not options.header_line:
            _check_is_header(rows, at)
        self.header_line = rows[at].line if rows else 0
        # A file that is typed by hand may have a space after every delimiter.
        spaced = bool(rows and rows[at].cells[1:]) and all(cell[:1] == " " for cell in rows[at].cells[1:])
        lines = (each for each in chain(self._sample, self._lines) if each[0] >= self.header_line)
        self._rows = _rows(lines, self._delimiter, spaced=spaced)
        header = next(self._rows, None)
        if header is None and options.header_line:
            raise _bad(options.header_line, "there is no header here or below; check --header-line")
        self._names = _names(header) if header else []
        self.columns = [name for name in self._names if name]

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        names, width = self._names, len(self._names)
        for line, _, cells in self._rows:
            if len(cells) != width:
                cells = self._fitted(line, cells)
            if width > 1 and cells[0].lstrip("\ufeff") == names[0] and cells[1:] == names[1:]:
                raise _bad(line, "the header is repeated here; remove it")
            row = dict(zip(names, cells, strict=True))
            if "" in row:
                del row[""]
                for index, name in enumerate(names):
                    if not name and cells[index].strip():
                        raise _bad(line, f"column {index + 1} has a value but no name; name it, or {_HEADER_LINE}")
            yield line, row

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        width = len(self._names)
        if len(cells) > width and not "".join(cells[width:]).strip():
            return cells[:width]
        if len(cells) < width and self._options.pad_rows:
            return cells + [""] * (width - len(cells))
        remedy = "Give --pad-rows if the rest are empty" if len(cells) < width else "Quote a cell that holds one"
        raise _bad(
            line,
            f"the header on line {self.header_line} has {width} columns, and this row has {len(cells)}, with "
            f"{self._delimiter!r} as the delimiter. {remedy}, or check --delimiter and --header-line",
        )

    def _sampled(self, delimiter: str) -> tuple[list[_Row], int]:
        """The first rows, and which is the header. Rows of one cell above a wider one are a title."""
        rows: list[_Row] = []
        # The sample may end inside quotes. A real fault is met again when the rows are read.
        with suppress(BadInput):
            rows.extend(_rows(iter(self._sample), delimiter))
        if self._options.header_line:
            return rows, 0
        return rows, next((index for index, row in enumerate(rows) if row.filled > 1), 0)

    def _find_delimiter(self) -> str:
        """The one that gives the most rows as wide as their header."""
        scores = {}
        for delimiter in _DELIMITERS:
            rows, at = self._sampled(delimiter)
            if rows and (width := len(rows[at].cells)) > 1:
                scores[delimiter] = sum(len(row.cells) == width for row in rows[at:]), -rows[at].line
        best = [each for each in scores if scores[each] == max(scores.values())] or [","]
        if len(best) > 1:
            raise _bad(-scores[best[0]][1], f"the delimiter may be {' or '.join(map(repr, best))}; give --delimiter")
        return best[0]


def _check_is_header(rows: list[_Row], at: int) -> None:
    """Refuse a layout in which a title or a row of values could be taken for the header."""
    header, below = rows[at], rows[at + 1 : at + 3]
    if at and len(rows[0].cells) == 1:
        # A single column needs no quotes around another locale's delimiter.
        unbroken = all(row.end + 1 == following.line for row, following in pairwise(rows[: at + 1]))
        named = len(rows[0].cells[0].split()) == 1 or header.cells[1][:1] == " "
        if not below or (unbroken and named):
            raise _bad(
                rows[0].line,
                f"this may be a title, or the header of a single column; give --header-line {header.line} for a "
                f"title, or else --header-line {rows[0].line} --delimiter tab",
            )
    for cell in header.cells:
        if re.fullmatch(r"[\W\d]*\d[\W\d]*", cell):
            raise _bad(
                header.line, f"{cell[:40]!r} looks like a value, not a column's name; add a header, or {_HEADER_LINE}"
            )
    set_apart = len(below) == 2 and below[0].line > header.end + 1 and below[1].line == below[0].end + 1
    if set_apart and all(cell.strip()[:1].isalpha() for cell in below[0].cells if cell.strip()):
        raise _bad(header.line, f"the header may be this line or line {below[0].line}; {_HEADER_LINE}")


def _names(header: _Row) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if name and count > 1:
            raise _bad(header.line, f"{count} columns are named {name[:40]!r}; rename them, or {_HEADER_LINE}")
    return names


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(payloads.MAX_BYTES + 1), ""), 1):
        if _UNDECODED.search(line):
            raise _bad(number, wrong_encoding(text))
        if len(line) > payloads.MAX_BYTES:
            raise _bad(number, _TOO_LARGE, Code.LIMIT_EXCEEDED)
        yield number, line.removeprefix("\ufeff") if number == 1 else line


def wrong_encoding(text: TextIO) -> str:
    name = text.encoding.upper().removesuffix("-SIG")
    return f"the input is not {name}; save it as UTF-8, or give its --encoding, such as cp1252 or utf-16"


def _sample(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    """The first lines, from the first that is not empty."""
    first = next((each for each in lines if each[1].strip(_DELIMITERS + " \n")), None)
    sample, size = [first] if first else [], 0
    for each in islice(lines, _SAMPLE_LINES):
        sample.append(each)
        if (size := size + len(each[1])) > 2 * payloads.MAX_BYTES:
            break
    return sample


def _rows(lines: Iterator[tuple[int, str]], delimiter: str, *, spaced: bool = False) -> Iterator[_Row]:
    """The rows that are not empty."""
    first = last = size = 0

    def within_limit() -> Iterator[str]:
        nonlocal first, last, size
        for last, line in lines:
            first, size = first or last, size + len(line)
            if size > payloads.MAX_BYTES:
                raise _bad(first, _TOO_LARGE, Code.LIMIT_EXCEEDED)
            yield line

    try:
        for cells in csv.reader(within_limit(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if "".join(cells).strip():
                yield _Row(first, last, cells)
            first = size = 0
    except csv.Error as error:
        cause = f"a quote is not closed where its cell ends ({error}); double any quote in a cell, or check --delimiter"
        raise _bad(first, cause) from None


def _bad(line: int, cause: str, code: Code = Code.INVALID_INPUT) -> BadInput:
    return BadInput(code, f"line {line}: {cause}")
