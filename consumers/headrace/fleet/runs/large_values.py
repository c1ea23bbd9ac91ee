"""Moving an owned run's large values to and from the store. Each run does so by itself, so no group commit waits."""

from collections.abc import Callable, Sequence

from msgspec import Raw

from headrace.model.encrypted import KeyMissing
from headrace.model.journal import Entry
from headrace.model.large_values import (
    Reference,
    Value,
    has_large_value,
    reference_of,
    set_apart,
    with_loaded,
    with_values,
)
from headrace.model.letters import Letter, Unread
from headrace.model.payloads import MAX_BYTES
from headrace.store.large_values import LargeValues


async def store_apart(values: LargeValues, key: str, entries: Sequence[Entry]) -> list[Entry]:
    """Store the entries' large values, and return entries that name them. Raises WriteRefused."""
    large: dict[Reference, bytes | Raw] = {}

    def apart(json: bytes | Raw, types: str) -> Value:
        if len(json) <= MAX_BYTES:
            return json, types
        reference, value = set_apart(json, types)
        large[reference] = json
        return value

    entries = [with_values(entry, apart) if has_large_value([entry]) else entry for entry in entries]
    for reference, json in large.items():
        await values.put(key, reference, json)
    return list(entries)


def has_large_letter(page: Unread) -> bool:
    return any(letter.types and reference_of(letter.types) for letter in page.letters)


def up_to_large_letter(page: Unread) -> Unread:
    """The page, ended before its first letter whose value has yet to be loaded. Cancels and grants stay."""
    for position, letter in enumerate(page.letters):
        if letter.types and reference_of(letter.types):
            return page._replace(letters=[*page.letters[:position], *_urgent(page.letters[position:])], more=True)
    return page


def _urgent(letters: Sequence[Letter]) -> list[Letter]:
    return [each for each in letters if each.kind in ("cancel", "lock")]


async def with_one_loaded(values: LargeValues, key: str, page: Unread, room: Callable[[int], bool]) -> Unread:
    """The page with its first large value, if there is room for that, and ended before its second."""
    position, reference = next((i, r) for i, each in enumerate(page.letters) if (r := reference_of(each.types)))
    size_bytes = reference.size + sum(len(each.payload) for each in page.letters)
    if not room(size_bytes):
        return up_to_large_letter(page)._replace(refused_bytes=size_bytes)
    try:
        data = await values.get(key, reference)
    except KeyMissing:
        return up_to_large_letter(page)._replace(encrypted=True)
    letters = list(page.letters)
    letters[position] = with_loaded(letters[position], {reference: data})
    return up_to_large_letter(page._replace(letters=letters))
