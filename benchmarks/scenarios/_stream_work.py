"""What the steps of the stream benchmarks do. Both engines run this code, and supply only reading and writing."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

WIDTH = 10
_SMALL_CHUNKS, _SMALL_BYTES = 10_000, 16
_LARGE_CHUNKS, _LARGE_BYTES = 100, 10_000


@dataclass(frozen=True)
class Stage:
    """A step that writes the stream `name`: chunks of its own, or those of its `sources`, in turn and transformed."""

    name: str
    sources: list[str] = field(default_factory=list)
    count: int = 0
    size_bytes: int = 0


@dataclass(frozen=True)
class Case:
    about: str
    # They all execute at once, in one run.
    stages: list[Stage]

    @property
    def outputs(self) -> list[str]:
        """The streams that no step reads. The caller does."""
        return [each.name for each in self.stages if not any(each.name in other.sources for other in self.stages)]

    def expected(self, name: str) -> list[str]:
        return list(chunks_of(next(each for each in self.stages if each.name == name), self.expected))


def chunks_of(stage: Stage, read: Callable[[str], Iterable[str]]) -> Iterator[str]:
    for number in range(stage.count):
        # No two are alike, and neither store can compress one by more than half.
        yield hashlib.shake_128(f"{stage.name} {number}".encode()).hexdigest(stage.size_bytes // 2)
    for chunks in zip(*map(read, stage.sources), strict=True):
        for chunk in chunks:
            yield chunk[len(stage.name) :].swapcase() + stage.name


def cases(scale: float = 1) -> dict[str, Case]:
    small, large = (max(1, round(count * scale)) for count in (_SMALL_CHUNKS, _LARGE_CHUNKS))
    size = f"{large * _LARGE_BYTES / 1e6:g} MB"

    def source(name: str) -> Stage:
        return Stage(name, count=large, size_bytes=_LARGE_BYTES)

    pipeline = [Stage(f"stage{number + 1}", [f"stage{number}"]) for number in range(5)]
    branches = [Stage(f"branch{number}", ["source"]) for number in range(WIDTH)]
    return {
        "first-chunk": Case("Time to first chunk", [Stage("out", count=1, size_bytes=_SMALL_BYTES)]),
        "small-chunks": Case(
            f"One stream of {small:,} small chunks", [Stage("out", count=small, size_bytes=_SMALL_BYTES)]
        ),
        "pipeline": Case(f"Five transforming steps over {size}", [source("stage0"), *pipeline]),
        "parallel": Case(f"Ten parallel streams of {size}", [source(f"out{number}") for number in range(WIDTH)]),
        "fan": Case(
            f"Fan-out of {size} to ten steps, and fan-in",
            [source("source"), *branches, Stage("merged", [each.name for each in branches])],
        ),
    }
