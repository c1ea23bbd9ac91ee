"""A step that is called with no workflow, and what it writes."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from headrace.model import payloads
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.sdk import streams


@dataclass
class Written:
    """What steps have written, with values as readers get them."""

    streams: dict[str, list[Any]] = field(default_factory=dict)
    closed: list[str] = field(default_factory=list)
    checkpoints: list[Any] = field(default_factory=list)
    progress: list[Any] = field(default_factory=list)


class _Writer(streams.StreamWriter):
    def __init__(self, name: str, written: Written) -> None:
        self._name = name
        self._written = written
        self._closed = False

    def write(self, value: Any) -> None:
        if self._closed:
            raise streams.closed_error(self._name)
        data = streams.encode_chunk(value, self._name)
        value = bytes(value) if isinstance(value, streams.BINARY) else msgspec.json.decode(data)
        self._written.streams[self._name].append(value)

    async def awrite(self, value: Any) -> None:
        self.write(value)

    def close(self) -> None:
        self._closed = True
        if self._name not in self._written.closed:
            self._written.closed.append(self._name)


@dataclass
class LoneStep:
    """What `current_step()` gives to such a step."""

    name: str
    resources: Any
    written: Written = field(default_factory=Written)
    last_checkpoint: Any = None
    stopping: bool = False
    execution: int = 1
    idempotency_key: str = field(default_factory=lambda: secrets.token_hex(16))
    attempt: int = 1
    run_id: str = "kit.call"
    workflow: str = "kit.call"
    workspace: str = DEFAULT_WORKSPACE
    cancelled: bool = False
    cause: list[str] = field(default_factory=list)
    _writers: dict[str, _Writer] = field(default_factory=dict)

    def stream(self, name: str) -> _Writer:
        if not isinstance(name, str) or name not in self._writers:
            self.written.streams.setdefault(streams.check_stream(name, len(self._writers)), [])
            self._writers[name] = _Writer(name, self.written)
        return self._writers[name]

    def checkpoint(self, value: Any) -> None:
        self.last_checkpoint = streams.decode_checkpoint(streams.encode_checkpoint(value), self.name)
        self.written.checkpoints.append(self.last_checkpoint)

    async def acheckpoint(self, value: Any) -> None:
        self.checkpoint(value)

    def heartbeat(self, progress: Any = None) -> None:
        if progress is not None:
            self.written.progress.append(payloads.decode(streams.encode_progress(progress)))
