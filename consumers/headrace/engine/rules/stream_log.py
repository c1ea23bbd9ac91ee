"""What a run's log of chunks and checkpoints says, and its next page. It has no I/O and no clock."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Raw

from headrace.model.journal import Done, Entry, Saved
from headrace.model.payloads import SMALL_BYTES, types_of
from headrace.model.streams import CallState, Checkpoint, LogPage, Reset, Section, chunk_id, encode_list

# A generation's number, and a call's key in it.
CallId = tuple[int, str]


class _Call:
    def __init__(self) -> None:
        # By stream: its first chunk since the last checkpoint or reset, or "" if there is none.
        self.written: dict[str, str] = {}
        self.closes: list[str] = []
        # How many of those came before its checkpoint, and so hold for its next execution too.
        self.kept_closes = 0
        self.checkpoint: int | None = None
        self.checkpoint_is_large = False
        # The page that last said all this.
        self.said_at = 0


class StreamLog:
    """The methods that add to the next page must be called in the order in which things happened."""

    def __init__(self, generation: int, last: LogPage | None = None) -> None:
        self.generation = generation
        self.seq = 0 if last is None else last.seq + 1
        # Earlier owners may have closed streams that `closed` does not have.
        self.has_history = last is not None
        self.closed: set[str] = set()
        self._page_generation = generation if last is None else last.generation
        # In the order of `said_at`.
        self._calls: dict[CallId, _Call] = {}
        # The streams whose close is recorded, and waits for other calls. Each has the calls that closed it.
        self._closing: dict[str, list[CallId]] = {}
        self._opened: set[str] = set()
        # Pages whose large checkpoints nothing will read again.
        self.superseded: list[int] = []
        self._begin_page()

    def _begin_page(self) -> None:
        self._page = LogPage(self.seq, 0)
        self._sections: list[Section] = []
        self._checkpoints: dict[CallId, bytes] = {}
        self._changed: dict[CallId, None] = {}
        self._places = 0

    # What earlier owners left

    def restore(self, pages: Iterable[LogPage]) -> None:
        for page in pages:
            for state in page.states:
                call = _Call()
                call.written, call.closes, call.kept_closes = dict(state.written), state.closes, state.kept_closes
                call.checkpoint, call.said_at = state.checkpoint, page.seq
                self._calls.pop((state.generation, state.call), None)
                self._calls[state.generation, state.call] = call

    def checkpoint_pages(self) -> dict[CallId, int]:
        calls = self._calls.items()
        return {identity: call.checkpoint for identity, call in calls if call.checkpoint is not None}

    def note_checkpoint_size(self, identity: CallId, size_bytes: int) -> None:
        self._calls[identity].checkpoint_is_large = size_bytes > SMALL_BYTES

    def knows(self, identity: CallId) -> bool:
        return identity in self._calls

    # What steps do

    def add_chunks(self, identity: CallId, stream: str, values: Sequence[bytes], binary: bool) -> None:
        call = self._calls.get(identity) or self._change(identity)
        if not call.written.get(stream):
            self._change(identity).written[stream] = chunk_id(self.seq, self._places)
        self._open(stream)
        self._sections.append(Section(stream, identity[1], self._places, Raw(b"[%b]" % b",".join(values)), binary))
        self._places += len(values)

    def add_close(self, identity: CallId, stream: str) -> None:
        if stream not in (call := self._change(identity)).closes:
            call.closes.append(stream)

    def add_checkpoint(self, identity: CallId, value: bytes) -> None:
        call = self._change(identity)
        self._supersede(call)
        call.written, call.kept_closes = dict.fromkeys(call.written, ""), len(call.closes)
        call.checkpoint, call.checkpoint_is_large = self.seq, len(value) > SMALL_BYTES
        self._checkpoints[identity] = value

    def add_restart(self, identity: CallId) -> None:
        """Void all that the call has done since its checkpoint."""
        call = self._calls.get(identity)
        if call is None or not (any(call.written.values()) or len(call.closes) > call.kept_closes):
            return
        for stream, since in self._change(identity).written.items():
            if since:
                self._page.resets.append(Reset(stream, identity[1], since, chunk_id(self.seq, self._places)))
                self._places += 1
        call.written, call.closes = dict.fromkeys(call.written, ""), call.closes[: call.kept_closes]

    def _change(self, identity: CallId) -> _Call:
        call = self._calls.pop(identity) if identity in self._calls else _Call()
        self._calls[identity] = call
        call.said_at, self._changed[identity] = self.seq, None
        return call

    def _open(self, stream: str) -> None:
        if stream not in self._opened:
            self._opened.add(stream)
            self._page.opens.append(stream)

    def _supersede(self, call: _Call) -> None:
        page, call.checkpoint = call.checkpoint, None
        if page is None or page == self.seq or not call.checkpoint_is_large:
            return
        if not any(each.checkpoint == page for each in self._calls.values()):
            self.superseded.append(page)

    # What the journal records

    def note_recorded(self, entry: Entry) -> None:
        """It is never written that a call is over, since each owner sees that in the journal."""
        if type(entry) is Done and (call := self._calls.get(identity := (self.generation, entry.call))) is not None:
            self._supersede(call)
            call.written = {}
            for stream in call.closes:
                self._closing.setdefault(stream, []).append(identity)
            if not call.closes:
                del self._calls[identity]
        elif type(entry) is Saved:
            self.close_streams(lambda stream, writers: False)
            self.generation = entry.generation
            self._calls = {identity: call for identity, call in self._calls.items() if identity[0] >= self.generation}
            self._opened.clear()

    def close_streams(self, is_in_use: Callable[[str, Iterable[CallId]], bool]) -> None:
        """Carry out the recorded closes. `is_in_use` is given a stream, and the unrecorded calls that wrote to it."""
        for stream in list(self._closing):
            if not is_in_use(stream, (identity for identity, call in self._calls.items() if stream in call.written)):
                self.closed.add(stream)
                self._open(stream)
                self._page.closes.append(stream)
                for identity in self._closing.pop(stream):
                    if not any(name in self._closing for name in self._calls[identity].closes):
                        del self._calls[identity]

    # The next page

    @property
    def has_news(self) -> bool:
        return bool(self._page.closes or self._sections or self._changed)

    def take_page(self, epoch: int, now: int) -> LogPage:
        page = self._page
        page.epoch, page.at, page.generation = epoch, now, self.generation
        page.saved, self._page_generation = self.generation > self._page_generation, self.generation
        page.states = [_state(each, self._calls[each]) for each in self._changed if each in self._calls]
        page.states_from = next((call.said_at for call in self._calls.values()), self.seq)
        if self._sections:
            page.chunks = encode_list(self._sections)
        if self._checkpoints:
            page.checkpoints = encode_list(
                [Checkpoint(*identity, Raw(value), types_of(value)) for identity, value in self._checkpoints.items()]
            )
        self.seq += 1
        self._begin_page()
        return page


def _state(identity: CallId, call: _Call) -> CallState:
    generation, key = identity
    return CallState(key, generation, list(call.written.items()), list(call.closes), call.kept_closes, call.checkpoint)
