"""Tags: the names and values by which runs are found."""

from collections.abc import Iterable, Mapping

from headrace.model.errors import BadInput, Code
from headrace.model.payloads import check_name

MAX_TAGS = 16
MAX_TAG_NAME_BYTES = 64


def check_tags(tags: object) -> dict[str, str]:
    """Return the tags if they are valid. Otherwise raise BadInput."""
    if not isinstance(tags, Mapping):
        raise BadInput(Code.INVALID_MESSAGE, f"`tags` must map names to text, and not be a {type(tags).__name__}")
    if len(tags) > MAX_TAGS:
        raise BadInput(Code.LIMIT_EXCEEDED, f"there are {len(tags):,} tags; a run may have {MAX_TAGS}")
    for name, value in tags.items():
        if (size := len(check_name(name, "a tag's name").encode())) > MAX_TAG_NAME_BYTES:
            raise BadInput(Code.LIMIT_EXCEEDED, f"a tag's name is {size} bytes; the limit is {MAX_TAG_NAME_BYTES}")
        # Filters are written `name=value` on the command line, and `name:value` in a URL.
        if "=" in name or ":" in name:
            raise BadInput(Code.INVALID_MESSAGE, f"the tag {name!r} has `=` or `:` in its name")
        check_name(value, f"the value of the tag {name!r}")
    return dict(tags)


def to_stored(tags: Mapping[str, str]) -> tuple[str, ...]:
    """The form that a head has, in which each tag is one key of an index."""
    return tuple(sorted(f"{name}={value}" for name, value in tags.items()))


def from_stored(stored: Iterable[str]) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in stored)
