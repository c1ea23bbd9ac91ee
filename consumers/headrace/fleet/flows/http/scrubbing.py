"""Taking echoes of secrets out of what a server has said. The time that it takes is linear in the text."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from urllib.parse import quote, quote_plus, unquote

MARK = "[secret]"
# No secret or answer has these: one stands for the mark, so that it is not searched again, and one parts texts.
_GAP, _BETWEEN = "\udc00", "\udc01"
_JSON_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+")')
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
# How many encodings, one inside another, are undone.
_LAYERS = 3
# Of a secret that is a URL, the path is the secret part, unless it is as short as /api/v1.
_PATH_OF_URL = re.compile(r"https?://[^/]+/(.{12,})", re.IGNORECASE)


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = list(secrets)

    def is_slow_on(self, characters: int) -> bool:
        return (characters + 10 * sum(map(len, self._secrets))) * len(self._secrets) > 20_000

    def __call__(self, text: str) -> str:
        return self.each([text])[0]

    def each(self, texts: list[str]) -> list[str]:
        """In one pass, however many there are."""
        if not self._secrets or not texts:
            return texts
        pairs = zip(texts, self._with_gaps(_BETWEEN.join(texts)).split(_BETWEEN), strict=True)
        return [new.replace(_GAP, MARK) if _GAP in new else old for old, new in pairs]

    def in_json(self, text: str) -> str:
        """Scrub the strings of valid JSON, so that it stays valid."""
        if not self._secrets:
            return text
        parts = _JSON_STRING.split(text)
        strings = json.loads(f"[{','.join(parts[1::2])}]")
        for index, (old, new) in enumerate(zip(strings, self.each(strings), strict=True)):
            if new != old:
                parts[2 * index + 1] = json.dumps(new, ensure_ascii=False)
        return "".join(parts)

    def _with_gaps(self, text: str) -> str:
        text = decoded = self._replaced(text)
        # Encoders differ in what they escape. Where the usual forms miss an echo, the text is given decoded.
        for _ in range(_LAYERS):
            before = decoded
            for decode in (_unescaped, unquote):
                if (plain := decode(decoded)) != decoded and (decoded := self._replaced(plain)) != plain:
                    text = decoded
            if decoded == before:
                break
        return text

    def _replaced(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, _GAP)
        return text

    @cached_property
    def _forms(self) -> list[str]:
        """Longest first, since one secret may hold another."""
        # A header is sent without the spaces around it.
        values = {each for secret in self._secrets for each in (secret, secret.strip())}
        values |= {found[1] for value in values if (found := _PATH_OF_URL.fullmatch(value))}
        return sorted({form for value in values for form in _forms_of(value)}, key=lambda form: (-len(form), form))


def _forms_of(secret: str) -> Iterator[str]:
    # Hosts come back in lower case, and many servers read a header's bytes as Latin-1.
    yield from (secret, secret.lower(), secret.encode().decode("latin-1"), secret.replace(" ", "+"))
    yield from (quote(secret), quote(secret, safe=""), quote_plus(secret))
    in_json = json.dumps(secret, ensure_ascii=False)[1:-1]
    yield from (in_json, json.dumps(secret)[1:-1], in_json.replace("/", "\\/"))
    for sent in {secret, in_json, quote(secret, safe=""), quote_plus(secret)}:
        for form in _in_base64(sent.encode()):
            yield from (form, form.replace("+", "-").replace("/", "_"))


def _in_base64(data: bytes) -> Iterator[str]:
    """Alone, and at each of the three offsets within longer data, less the characters that its neighbours share."""
    yield from (alone := base64.b64encode(data).decode(), alone.rstrip("="))
    for offset, first in enumerate((0, 2, 3)):
        yield base64.b64encode(bytes(offset) + data).decode()[first : (offset + len(data)) * 4 // 3]


def _unescaped(text: str) -> str:
    return _JSON_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"').encode(errors="replace").decode(), text)
