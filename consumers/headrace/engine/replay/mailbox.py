"""What a run knows of its inbox, and what it wants read next.

A workflow takes signals into its journal only while it has room for them or awaits them. The rest stay in the inbox.
When those hide the one that it awaits, they are set aside by name, and fetched when their name is awaited.
"""

from collections.abc import Collection, Container
from itertools import islice
from typing import NamedTuple

from headrace.engine.replay.signals import Signals
from headrace.model.features import Feature
from headrace.model.letters import Letter, Unread

_NAMES_AT_ONCE = 100


class ReadInbox(NamedTuple):
    """The first page, once these letters of the last one have been set aside."""

    set_aside: tuple[Letter, ...] = ()


class ReadAside(NamedTuple):
    """The oldest signals of these names that have been set aside."""

    names: tuple[str, ...]


class RefuseUnread(NamedTuple):
    """The run has ended, so whatever is left in its inbox must be turned away."""


Read = ReadInbox | ReadAside
MailRequest = Read | RefuseUnread
_NO_NAMES: frozenset[str] = frozenset()


class Mailbox:
    __slots__ = ("_features", "_has_aside", "_none_aside", "more", "of_entity", "seen", "unread")

    def __init__(self, features: Container[str]) -> None:
        self._features = features
        # Of the page last read, what the run has not taken.
        self.unread: list[Letter] = []
        self.more = False
        # An entity's messages wait for its handler to return, and are never set aside. The handler may take callbacks.
        self.of_entity = False
        # The dedupe ids of what it has taken.
        self.seen: set[str] = set()
        self._has_aside = False
        # Names that are known to have nothing set aside.
        self._none_aside = _NO_NAMES

    @property
    def is_empty(self) -> bool:
        return not (self.unread or self.more or self._has_aside)

    def new_page(self, page: Unread) -> None:
        self.unread = []
        self.more, self._has_aside = page.more, page.has_aside
        # An earlier owner's late write may have set more aside.
        self._none_aside = _NO_NAMES

    def clear(self) -> None:
        self.new_page(Unread())

    def note_none_aside(self, names: Collection[str]) -> None:
        self._none_aside = self._none_aside.union(names)

    def next_signal(self, signals: Signals) -> int | None:
        """The position of the first unread signal that the workflow can take."""
        # Where nothing can be set aside, the only way to the next page is to take this one.
        takes_any = signals.has_room or (self.more and bool(signals.waits) and not self._may_set_aside)
        for position, letter in enumerate(self.unread):
            is_oldest = not self._has_aside or letter.name in self._none_aside
            if self.of_entity and letter.request is None:
                continue
            if is_oldest and (takes_any or letter.name in signals.waits):
                return position
        return None

    def wanted(self, awaited: Collection[str]) -> Read | None:
        if self._has_aside:
            unknown = (name for name in awaited if name not in self._none_aside)
            if names := tuple(islice(unknown, _NAMES_AT_ONCE)):
                return ReadAside(names)
        if self.more and (not self.unread or (awaited and self._may_set_aside)):
            return ReadInbox(tuple(self.unread))
        return None

    @property
    def _may_set_aside(self) -> bool:
        return self._has_aside or (Feature.SIGNALS_ASIDE in self._features and not self.of_entity)
