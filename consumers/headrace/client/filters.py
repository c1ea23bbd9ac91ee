"""Which runs an operation applies to."""

import re
from collections.abc import Iterable

from headrace.model.errors import BadInput, Code
from headrace.model.tags import check_tags


def parse_tags(given: Iterable[str], what: str, usual: str) -> dict[str, str]:
    """Read tags written as `name=value` or `name:value`. No name has either sign, so the first one divides."""
    tags: dict[str, str] = {}
    for text in given:
        name, *value = re.split("[=:]", text, maxsplit=1)
        if not value:
            raise BadInput(
                Code.INVALID_INPUT, f"{what} takes a name and a value, like customer{usual}amy; not {text[:80]!r}"
            )
        if tags.setdefault(name, value[0]) != value[0]:
            raise BadInput(
                Code.INVALID_INPUT, f"{what} gives {name[:80]!r} two values; a run has one value for each name"
            )
    return check_tags(tags)
