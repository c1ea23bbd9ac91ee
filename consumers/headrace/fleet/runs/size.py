"""How many bytes an owned run counts for, and when it has grown enough to make way."""

from headrace.engine.rules.memory import Memory, MemoryReservation
from headrace.model.large_values import full_size
from headrace.model.payloads import SMALL_BYTES
from headrace.model.runs import Head

# What a run has written is in memory only if its code keeps it, so the first of it is not counted.
_FREE_BYTES = 256_000
# Pages before a save are deleted at the unclaim, and a claim after a crash reads them all.
_MOST_SUPERSEDED_BYTES = 8_000_000
# Sizes are stored in such steps, so that runs which are unclaimed alike still share an update.
_HINT_BYTES = 65_536


class RunSize:
    __slots__ = (
        "_at_claim",
        "_head",
        "_input",
        "_mail",
        "_memory",
        "_refused",
        "_reservation",
        "_results",
        "_superseded",
        "replay",
    )

    def __init__(self, reservation: MemoryReservation, memory: Memory, head: Head) -> None:
        self._reservation = reservation
        self._memory = memory
        self._head = head
        # Its input and the journal that a replay needs.
        self.replay = self._at_claim = self._input = full_size(head.input, head.types)
        self._superseded = self._mail = self._refused = self._results = 0

    def begin(self, size_bytes: int) -> None:
        self.replay = self._at_claim = size_bytes

    @property
    def must_let_go(self) -> bool:
        """Whether it has grown enough to make way. It must have doubled, so its replays add up to twice its last."""
        doubled = self.replay > max(2 * self._at_claim, _FREE_BYTES)
        return self._superseded > _MOST_SUPERSEDED_BYTES or (doubled and self._reservation.must_make_way)

    @property
    def hint(self) -> int | None:
        """What to store as its size, if that has changed."""
        size = self.replay + self._refused
        hint = -(-size // _HINT_BYTES) * _HINT_BYTES if size > _HINT_BYTES or self._refused else 0
        return hint if hint or self._head.size else None

    def reserve_mail(self, size_bytes: int) -> bool:
        """Ask for room for a page of mail, which takes the place of the last."""
        if granted := size_bytes <= SMALL_BYTES or self._reservation.reserve(self._counted + size_bytes):
            self._mail = size_bytes
        self._refused = 0 if granted else size_bytes
        return granted

    def add_result(self, size_bytes: int) -> None:
        self._results += size_bytes
        self._memory.change_unwritten(self._head.workspace, size_bytes)

    def written(self, size_bytes: int, saves: bool) -> bool:
        """Note a page. True if the run is large enough to be counted."""
        if self._results:
            self.forget_results(size_bytes)
        if saves:
            self._superseded += self.replay - self._input
            self.replay = self._at_claim = self._input + size_bytes
        else:
            self.replay += size_bytes
            if self.replay - self._at_claim <= _FREE_BYTES:
                return False
        self._reservation.resize(self._counted + self._mail)
        return True

    def forget_results(self, most_bytes: int | None = None) -> None:
        gone = self._results if most_bytes is None else min(self._results, most_bytes)
        if gone:
            self._results -= gone
            self._memory.change_unwritten(self._head.workspace, -gone)

    @property
    def _counted(self) -> int:
        return self.replay if self.replay - self._at_claim > _FREE_BYTES else self._at_claim
