"""What is stored for one row and one `OnRowDate` trigger."""

from msgspec import Struct, field

# The reason under which pending dates are counted among all that waits.
DATE = "date"


class RowDate(Struct, kw_only=True, omit_defaults=True, gc=False):
    """It holds all that its start needs. With no `due` it only remembers which event was the row's newest."""

    key: str = field(name="_id")
    v: int
    workspace: str
    workflow: str
    # Which of the workflow's triggers, and whether the app's code declares it.
    trigger: str
    of_app: bool = False
    # New with every write, so that two lanes cannot both change what they have read.
    revision: str = ""
    # The newest event's time, and its place among those of that millisecond.
    at: int
    order: str
    # Hashes of the last events' ids, since a producer's repeat has a later time than the original.
    seen: tuple[int, ...] = ()
    # The time that the row names, and the time of the first event that asked for a run then.
    time: int | None = None
    since: int | None = None
    # The newest event waits for `when`, for the Router or for a redrive.
    undecided: bool = False
    # It was pending before that, and keeps its place under the cap.
    placed: bool = False
    fires_past: bool = False
    # The last `time` that a run was started for.
    fired: int | None = None
    due: int | None = None
    expires: int | None = None
    input: bytes | None = None
    cause: tuple[str, ...] = ()
    lane: str = ""
    locked: bool = False
