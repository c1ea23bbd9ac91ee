"""The signals that a workflow has received, and its waits for them."""

import weakref
from collections import deque
from collections.abc import Generator
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from headrace.engine.replay.calls import Arrived, Call, Listener, SignalCarrier
from headrace.engine.replay.recorded import Timer
from headrace.model.call_keys import CallKey
from headrace.model.errors import BadInput, Cancelled
from headrace.model.features import Feature
from headrace.model.letters import Letter, Reply
from headrace.model.runs import Failure, failure
from headrace.sdk.codec import Codec

if TYPE_CHECKING:
    from headrace.engine.replay.generation import Generation

# Past this, signals that nothing awaits stay in the inbox. Each counts for extra, to bound their number.
_BUFFER_BYTES = 500_000
_BYTES_EACH = 1000


class SignalWait(SignalCarrier):
    __slots__ = ("_dormant", "_signals", "codec", "name", "taken", "timer")

    def __init__(self, generation: "Generation", name: str, codec: Codec, timeout_ms: int | None) -> None:
        super().__init__(generation)
        self._signals, self.name, self.codec = generation.signals, name, codec
        self.taken: Arrived | None = None
        self.timer: Timer | None = None
        # It takes no signal until it is awaited again.
        self._dormant = False
        self._signals.add_wait(self)
        if timeout_ms is not None and not self.done:
            self.timer = Timer(generation, timeout_ms, limits_a_wait=True)
            self.timer.listen(self._lapsed)

    def __await__(self) -> Generator[Call, None, Any]:
        self._rouse()
        return super().__await__()

    def listen(self, listener: Listener) -> None:
        self._rouse()
        super().listen(listener)

    def read(self, letter: Letter) -> Any:
        """The value that a signal would give it. Raises BadInput for one that it cannot take."""
        return self.codec.decode(letter.payload, letter.types)

    def timed_out(self) -> TimeoutError:
        return TimeoutError(f"no signal named {self.name} came in time")

    def take(self, signal: Arrived, value: Any) -> None:
        self.taken = self._signals.undelivered[self] = signal
        self.end(value)
        self.ended_at = signal[0]

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        if self.done:
            return
        if not self._dormant:
            self._signals.remove_wait(self)
        self._dormant = False
        super().end(value, error)
        if self.timer is not None:
            self.timer.lose(Cancelled())

    def lose(self, reason: Cancelled) -> None:
        super().lose(reason)
        if self.taken is not None:
            self._signals.undelivered.pop(self, None)
            self._signals.put_first(self.taken)
            self.taken = None

    def pop_signals(self) -> list[Arrived]:
        signal = self._signals.undelivered.pop(self, None)
        return [] if signal is None else [signal]

    def stand_down(self) -> None:
        # A second listener is some other code that still waits for it.
        idle = self in self._signals.undelivered if self.done else not self._dormant and len(self.listeners) < 2
        if idle and self._signals.may_return():
            if not self.done:
                self._signals.remove_wait(self)
            self.done, self.value, self.taken, self._dormant = False, None, None, True
            self._signals.put_back(self.pop_signals())

    def _rouse(self) -> None:
        if self._dormant:
            self._dormant = False
            self._signals.add_wait(self)

    def _lapsed(self, timer: Call) -> None:
        if timer.error is not None:
            self.end(error=timer.error)
        else:
            self.end(error=self.timed_out())


class Signals:
    __slots__ = ("_buffers", "_bytes", "_generation", "undelivered", "waits")

    def __init__(self, generation: "Generation") -> None:
        # Weak, so that a run's values are freed when it ends and not at the next collection.
        self._generation: Generation = weakref.proxy(generation)
        self._buffers: dict[str, deque[Arrived]] = {}
        self._bytes = 0
        # Only names that have a wait.
        self.waits: dict[str, deque[SignalWait]] = {}
        # Taken by waits whose values no code has had.
        self.undelivered: dict[SignalWait, Arrived] = {}

    @property
    def has_room(self) -> bool:
        return self._bytes < _BUFFER_BYTES

    def receive(self, letter: Letter) -> None:
        self._generation.clock += 1
        self._buffer(letter).append((self._generation.clock, letter))
        self._match(letter.name)

    def add_wait(self, wait: SignalWait) -> None:
        self.waits.setdefault(wait.name, deque()).append(wait)
        self._match(wait.name)

    def remove_wait(self, wait: SignalWait) -> None:
        self.waits[wait.name].remove(wait)
        if not self.waits[wait.name]:
            del self.waits[wait.name]

    def put_first(self, signal: Arrived) -> None:
        self._buffer(signal[1]).appendleft(signal)

    def may_return(self) -> bool:
        return self._generation.uses(Feature.SIGNALS_RETURNED)

    def give_back(self, signals: list[Arrived]) -> None:
        """Make these unread again, and let open waits have whatever has come back."""
        unmatched = [name for name in self.waits if name in self._buffers]
        if (signals or unmatched) and self.may_return():
            self.put_back(signals)
            for name in unmatched:
                self._match(name)

    def put_back(self, signals: list[Arrived]) -> None:
        for signal in signals:
            self.put_first(signal)
        for name in dict.fromkeys(letter.name for _, letter in signals):
            if name in self._buffers:
                self._buffers[name] = deque(sorted(self._buffers[name], key=itemgetter(0)))
                self._match(name)

    def unread(self) -> tuple[Letter, ...]:
        if not self._buffers and not self.undelivered:
            return ()
        unread = [*self.undelivered.values(), *(signal for buffer in self._buffers.values() for signal in buffer)]
        return tuple(letter for _, letter in sorted(unread, key=itemgetter(0)))

    def discard(self, name: str) -> list[Letter]:
        letters = [letter for _, letter in self._buffers.pop(name, ())]
        self._bytes -= sum(map(_size, letters))
        return letters

    def refuse(self, letter: Letter, why: Failure) -> None:
        generation = self._generation
        # The fact keeps a replay from making a second dead letter.
        if (key := CallKey(f"@invalid {letter.id}")) not in generation.summary.facts:
            generation.fact(key, 0)
            generation.summary.answer(letter, Reply(failure=why))

    def _buffer(self, letter: Letter) -> deque[Arrived]:
        self._bytes += _size(letter)
        return self._buffers.setdefault(letter.name, deque())

    def _match(self, name: str) -> None:
        while name in self._buffers and name in self.waits:
            signal = _, letter = self._buffers[name].popleft()
            self._bytes -= _size(letter)
            if not self._buffers[name]:
                del self._buffers[name]
            wait = self.waits[name][0]
            try:
                value = wait.read(letter)
            except BadInput as error:
                self.refuse(letter, failure(error.code, error.message))
            else:
                wait.take(signal, value)


def _size(letter: Letter) -> int:
    if (request := letter.request) is None:
        return len(letter.payload) + _BYTES_EACH
    return len(letter.payload) + _BYTES_EACH + len(request.body or b"") + sum(map(len, request.headers.values()))
