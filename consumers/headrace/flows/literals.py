"""Text that was meant as an expression, and would be used as it stands with no error."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from headrace.flows.places import Path
from headrace.flows.templates import Template

_VARIABLES = "input|steps|errors|error|run|item|previous|form|secrets"
_OTHER_BRACES = re.compile(rf"(?:(?<!\$)\{{\{{|\$\{{)\s*((?:{_VARIABLES})\.[\w.]+)\s*\}}")
_FIELD_PATH = re.compile(rf"({_VARIABLES})\.(\w+)[\w.]*")


def faults_in_literals(value: Any, path: Path, known: Collection[tuple[str, str]]) -> Iterator[tuple[Path, str]]:
    """`known` has the variables' fields that exist. Others, such as input.csv, may well be text.

    The value must be a valid template.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            if "${{" in key:
                yield (*path, key), "a key is never computed; give the whole map as one ${{ {KEY: VALUE} }}"
            yield from faults_in_literals(item, (*path, key), known)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from faults_in_literals(item, (*path, index), known)
    elif isinstance(value, str):
        bare = _FIELD_PATH.fullmatch(value)
        if bare and (bare.groups() in known or path[-1] in ("id", "key")):
            yield path, f"this is only text; write ${{{{ {value} }}}}, or ${{{{ '{value}' }}}} if you mean the text"
        elif braced := _OTHER_BRACES.search(" ".join(p for p in Template(value, path).parts if isinstance(p, str))):
            yield path, f"this is only text; write ${{{{ {braced[1]} }}}}, or put the text in a ${{{{ '...' }}}}"
