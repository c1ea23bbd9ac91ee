"""Values with `${{ }}` in them. What an expression gives is put in as a value, and never read again."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from headrace.flows import limits
from headrace.flows.places import Path
from headrace.flows.values import as_text

_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[{}]""", re.DOTALL)
_SECRET = re.compile(r"secrets\.([A-Za-z_]\w*)", re.ASCII)
_FIELD_PATH = re.compile(
    r"(input|steps|errors|error|run|item|index|previous|form|row|before|event)(\.[A-Za-z_]\w*)*", re.ASCII
)


class Expression:
    """One that only names a field has `names`. It is looked up with no library, so it keeps its type exactly."""

    __slots__ = ("names", "path", "text")

    def __init__(self, text: str, path: Path) -> None:
        self.text = text.strip()
        self.path = path
        self.names = self.text.split(".") if _FIELD_PATH.fullmatch(self.text) else None


class Secret(NamedTuple):
    name: str


class Text(NamedTuple):
    """Text with values put in."""

    parts: tuple[str | Expression | Secret, ...]
    is_url: bool


class WithSecrets(NamedTuple):
    """Text that only the HTTP step completes."""

    parts: tuple[str | Secret, ...]


class Template:
    """Raises ValueError, with a path as its second argument, for a `${{` that is not closed."""

    __slots__ = ("_tree", "expressions", "path", "secrets")

    def __init__(self, value: Any, path: Path) -> None:
        self.path = path
        self.expressions: list[Expression] = []
        self.secrets: list[tuple[str, Path]] = []
        self._tree = self._parse(value, path)

    @classmethod
    def bare(cls, condition: str | bool, path: Path) -> "Template":
        """For `if` and `when`, where `${{ }}` may be left out."""
        text = str(condition).lower() if isinstance(condition, bool) else condition.strip()
        if text.startswith("${{"):
            return cls(text, path)
        template = cls(None, path)
        template._tree = Expression(text, path)
        template.expressions.append(template._tree)
        return template

    @property
    def parts(self) -> tuple[str | Expression | Secret, ...]:
        """Those of a template that is one string."""
        return self._tree.parts if type(self._tree) is Text else (self._tree,)

    def fill(self, values: list[Any]) -> Any:
        """Given the values of `expressions`, in order. Raises ValueError."""
        return _filled(self._tree, iter(values)) if values or self.secrets else self._tree

    def _parse(self, value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {key: self._parse(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._parse(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or "${{" not in value:
            return value
        parts = [part for part in self._parts(value, path) if part != ""]
        # YAML ends a block of text with a line break.
        if not isinstance(parts[0], str) and parts[1:] in ([], ["\n"]):
            return parts[0] if isinstance(parts[0], Expression) else Text((parts[0],), is_url=False)
        return Text(tuple(parts), is_url=self.path[-1:] == ("http",) and path == (*self.path, "url"))

    def _parts(self, text: str, path: Path) -> Iterator[str | Expression | Secret]:
        while "${{" in text:
            before, _, text = text.partition("${{")
            yield before
            end = _end_of_expression(text, path)
            inner, text = text[:end].strip(), text[end + 2 :]
            if secret := _SECRET.fullmatch(inner):
                self.secrets.append((secret[1], path))
                yield Secret(secret[1])
            else:
                self.expressions.append(Expression(inner, path))
                yield self.expressions[-1]
        yield text


def _end_of_expression(text: str, path: Path) -> int:
    depth = 0
    for token in _TOKENS.finditer(text, 0, limits.EXPRESSION_CHARACTERS + 2):
        if token[0] == "}" and not depth and text.startswith("}}", token.start()):
            return token.start()
        depth += (token[0] == "{") - (token[0] == "}")
    raise ValueError(f"this ${{{{ has no }}}} within {limits.EXPRESSION_CHARACTERS:,} characters", path)


def _filled(tree: Any, values: Iterator[Any]) -> Any:
    kind = type(tree)
    if kind is Expression:
        return next(values)
    if kind is dict:
        return {key: _filled(item, values) for key, item in tree.items()}
    if kind is list:
        return [_filled(item, values) for item in tree]
    if kind is not Text:
        return tree
    parts: list[Any] = []
    for part in tree.parts:
        if type(part) is not Expression:
            parts.append(part)
        else:
            parts.append(_in_url(next(values), parts) if tree.is_url else as_text(next(values)))
    return WithSecrets(tuple(parts)) if Secret in map(type, parts) else "".join(parts)


def _in_url(value: Any, before: list[str | Secret]) -> str:
    """In a path, servers read dots as dots however they are encoded, and no id at all as the whole collection."""
    text = as_text(value)
    if text in ("", ".", "..") and "?" not in (start := "".join(part for part in before if isinstance(part, str))):
        if text:
            raise ValueError("a value of only dots cannot be put into a URL's path")
        if start.endswith("/"):
            raise ValueError("a value that is null or empty cannot follow a / in a URL's path")
    return quote(text, safe="")
