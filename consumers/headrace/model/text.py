"""Makes users' text safe to show in a terminal."""

import re

# Controls, line separators, marks that reorder text, and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """The text with its control characters written as escapes, so that it cannot move the cursor or forge a line."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def visible_lines(text: str) -> str:
    """Like `visible`, but line breaks are kept."""
    return "\n".join(visible(line) for line in text.split("\n"))


def one_line(text: str) -> str:
    return visible(" ".join(line.strip() for line in text.split("\n")))
