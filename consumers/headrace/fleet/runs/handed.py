"""Letters that were passed to an owned run in memory, and whose senders wait to hear that they are stored."""

import asyncio
from collections.abc import Sequence

from headrace.model.journal import Entry


class HandedLetters:
    __slots__ = ("_unstored",)

    def __init__(self) -> None:
        # Each one's outcome, with its sender's future.
        self._unstored: list[tuple[Entry, asyncio.Future[bool]]] = []

    def add(self, outcome: Entry, stored: asyncio.Future[bool]) -> None:
        self._unstored.append((outcome, stored))

    def confirm(self, entries: Sequence[Entry]) -> None:
        """These entries have been stored."""
        while self._unstored and any(entry is self._unstored[0][0] for entry in entries):
            if not (stored := self._unstored.pop(0)[1]).done():
                stored.set_result(True)

    def give_back(self) -> None:
        """The rest will not be stored, so their senders must mail them."""
        while self._unstored:
            if not (stored := self._unstored.pop()[1]).done():
                stored.set_result(False)
