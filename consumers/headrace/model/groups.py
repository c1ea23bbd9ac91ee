"""Groups of starts that wait to become one run: a debounce's burst, or a batch."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from headrace.model.runs import scoped, unscoped

Control = Literal["debounce", "batch"]
# These are also the `reason` of a start that waits in a group.
DEBOUNCE: Control = "debounce"
BATCH: Control = "batch"
# The `reason` of one that has no group yet, because its time has not come or its key function has not answered.
UNGROUPED = "ungrouped"


class Group(NamedTuple):
    """Its name holds all its options, so any worker can close it, whatever has been deployed since."""

    workspace: str
    workflow: str
    control: Control
    period_ms: int
    max_wait_ms: int
    max_size: int
    # A hash of the key.
    digest: str

    @property
    def name(self) -> str:
        return "/".join((scoped(self.workspace, self.workflow), *map(str, self[2:])))

    @classmethod
    def named(cls, name: str) -> "Group":
        """Raises ValueError."""
        scope, control, period_ms, max_wait_ms, max_size, digest = name.rsplit("/", 5)
        kind = BATCH if control == BATCH else DEBOUNCE
        return cls(*unscoped(scope), kind, int(period_ms), int(max_wait_ms), int(max_size), digest)


class Member(Struct, gc=False):
    """As much of a waiting start's head as it takes to decide when its group closes."""

    run_id: str
    order: str
    created: int
    arrived: int
    size: int = 0
    not_before: int | None = None
    cause: tuple[str, ...] = ()


class Merge(Struct, omit_defaults=True):
    """Starts that one run takes the place of, oldest first. One that is cancelled in time is left out."""

    into: str
    members: list[str]
    size_bytes: int = 0
    cause: tuple[str, ...] = ()
    # `into` is a later start of the same burst, and not a run to make.
    is_partial: bool = False


class Closing(Struct, omit_defaults=True):
    """What a worker is doing to a group. It is stored first, so that any other can finish it in the same way."""

    group: str = field(name="_id")
    v: int
    token: str
    at: int
    # When another worker takes it over.
    due: int
    merges: list[Merge]
    # The JSON of the heads of those members that are not stored yet.
    heads: bytes = b"[]"
