"""A flow's text, read as YAML 1.2 or JSON, with the line of each of its parts."""

import math
import re
from typing import Any, NamedTuple

import msgspec
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from headrace.flows import limits
from headrace.flows.places import Path, place_of
from headrace.model.flows import FlowMistake, InvalidFlow

Source = str | bytes | dict[str, Any]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
# A number with a leading zero is a code, and stays text.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# The parser leaves no trace of a lone !, so `! done` would be read as `done`.
_TAG = re.compile(r"(?:&\S++\s++)?(!\S*)")
# As in `title: Order #${{ input.number }}`.
_CUT_SHORT = re.compile(r" ++#(\$\{\{|\d)")

# Text that is copied from a page has these where YAML needs a space.
_NO_BREAK = re.compile(r"^[ -]*+(?:\w++:)?\xa0", re.MULTILINE)
_USE_SPACES = "this has a no-break space; use ordinary spaces"


class Document(NamedTuple):
    content: Any
    text: str
    lines: dict[Path, int]
    # Those that did not stop the reading.
    mistakes: list[FlowMistake]

    def line_of(self, path: Path) -> int | None:
        return next((line for end in range(len(path), -1, -1) if (line := self.lines.get(path[:end]))), None)


def read(source: Source) -> Document:
    """Raises InvalidFlow if there is no document to check."""
    text = _text_of(source)
    # Editors indent JSON with tabs, which this parser refuses. JSON has none inside its strings.
    spaced = text.replace("\t", " ") if text.lstrip().startswith("{") else text
    yaml, reader = YAML(typ="base", pure=True), _Reader(text)
    yaml.max_depth = limits.DOCUMENT_DEPTH
    try:
        root = yaml.compose(spaced)
    except MarkedYAMLError as error:
        raise InvalidFlow([_syntax_mistake(error, text)]) from None
    except ReaderError as error:
        raise _invalid("this has a control character; remove it", text.count("\n", 0, error.position) + 1) from None
    except (YAMLError, ValueError, OverflowError, AssertionError):
        raise _invalid("this is not valid YAML; check its directives and backslash escapes") from None
    if root is None:
        raise _invalid("the flow is empty; it needs a `name` and `steps`")
    content = reader.value(root, ())
    return Document(content, text, {} if isinstance(source, dict) else reader.lines, reader.mistakes)


def _text_of(source: Source) -> str:
    if isinstance(source, dict):
        try:
            source = msgspec.json.encode(source)
        except (TypeError, ValueError, RecursionError) as error:
            raise _invalid(f"the flow cannot be written as JSON: {error}") from None
        source = msgspec.json.format(source) if len(source) < limits.DOCUMENT_BYTES // 8 else source
    if not isinstance(source, str | bytes):
        raise _invalid(f"a flow is given as its text or as a dict, not as a {type(source).__name__}")
    data = source if isinstance(source, bytes) else source.encode(errors="replace")
    if len(data) > limits.DOCUMENT_BYTES:
        raise _invalid(f"the flow has over {limits.DOCUMENT_BYTES:,} bytes; split it into sub-processes")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _invalid("this is not UTF-8; save the file as UTF-8", data.count(b"\n", 0, error.start) + 1) from None


def _invalid(message: str, line: int | None = None) -> InvalidFlow:
    return InvalidFlow([FlowMistake(message, line)])


def _syntax_mistake(error: MarkedYAMLError, text: str) -> FlowMistake:
    # An unclosed quote or bracket is noticed far below the place where it was opened.
    opened = error.context_mark if "block" not in (error.context or "block") else None
    number, problem = (opened or error.problem_mark).line + 1, error.problem or ""
    line = "".join(text.split("\n")[error.problem_mark.line : error.problem_mark.line + 1])
    if "depth" in problem:
        return FlowMistake(f"this is nested over {limits.DOCUMENT_DEPTH} levels deep", number)
    if "\t" in line:
        return FlowMistake("YAML allows no tabs here; use spaces", error.problem_mark.line + 1)
    if line.startswith("```"):
        return FlowMistake("this is Markdown; remove the lines of ```", error.problem_mark.line + 1)
    if pasted := _NO_BREAK.search(text):
        return FlowMistake(_USE_SPACES, text.count("\n", 0, pasted.start()) + 1)
    if "another document" in problem:
        return FlowMistake("a file holds one flow; put what follows --- in another", error.problem_mark.line + 1)
    if "alias" in f"{error.context} {problem}":
        return FlowMistake(
            "YAML takes a leading * for an alias, and none has this name; put quotes around this", number
        )
    if text.lstrip().startswith("{"):
        return FlowMistake(
            f"not valid JSON ({problem}); check its commas, and that it has no comments", error.problem_mark.line + 1
        )
    if "${{" in line or re.match(r"[\s-]*(if|when):", line):
        return FlowMistake(f"not valid YAML ({problem}); put quotes around the expression", error.problem_mark.line + 1)
    return FlowMistake(f"not valid YAML ({problem})" + "; check its indentation" * ("<block" in problem), number)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self.lines: dict[Path, int] = {}
        self.mistakes: list[FlowMistake] = []
        self._count = self._size = 0

    def value(self, node: Node, path: Path) -> Any:
        line = self.lines.setdefault(path, node.start_mark.line + 1)
        self._count += 1
        self._size += len(node.value) if isinstance(node, ScalarNode) else 0
        if self._count > limits.DOCUMENT_VALUES or self._size > 2 * limits.DOCUMENT_BYTES:
            raise _invalid(
                f"the flow is too large; it may hold {limits.DOCUMENT_VALUES:,} values, with its aliases expanded", line
            )
        if len(path) > limits.DOCUMENT_DEPTH:
            raise _invalid(f"this is nested over {limits.DOCUMENT_DEPTH} levels deep", line)
        tag = found[1] if (found := _TAG.match(self._text, node.start_mark.index)) else None
        if tag == "!!str" and isinstance(node, ScalarNode):
            return _whole_characters(node.value)
        if tag:
            self._mistake("YAML takes a leading ! for a tag; put quotes around this", line, path)
        if isinstance(node, SequenceNode):
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        return self._mapping(node, path) if isinstance(node, MappingNode) else self._scalar(node, path)

    def _mapping(self, node: MappingNode, path: Path) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                self._mistake("a key must be text; an expression is written ${{ like_this }}", line, path)
            elif (name := _whole_characters(key.value)) in values:
                self._mistake(f"`{name}` is given twice", line, path)
            elif name.startswith("\xa0") and not key.style:
                self._mistake(_USE_SPACES, line, path)
            elif name == "<<":
                self._mistake("YAML 1.2 has no merge keys; write the keys out", line, path)
            else:
                self.lines[*path, name], self._size = line, self._size + len(name)
                values[name] = self.value(value, (*path, name))
        return values

    def _scalar(self, node: Node, path: Path) -> Any:
        text = _whole_characters(node.value)
        if getattr(node, "style", None):
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if len(text) > 100 or not _NUMBER.fullmatch(text):
            if _CUT_SHORT.match(self._text, node.end_mark.index):
                why = "YAML takes all after ` #` for a comment; put quotes around the text, or a space after the #"
                self._mistake(why, node.end_mark.line + 1, path)
            return text
        number = int(text) if text.lstrip("+-").isdigit() else float(text)
        if not math.isfinite(number) or (isinstance(number, int) and not -(2**63) <= number < 2**63):
            self._mistake("this number is too large; put quotes around it to keep it as text", self.lines[path], path)
            return text
        return number

    def _mistake(self, message: str, line: int, path: Path) -> None:
        self.mistakes.append(FlowMistake(message, line, place_of(path)))


def _whole_characters(text: str) -> str:
    """JSON escapes a rare character as two halves, which the parser leaves apart."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
