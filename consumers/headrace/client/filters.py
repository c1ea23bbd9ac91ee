"""Which runs an operation applies to, from what people pass and type."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from headrace.client.results import from_cursor, to_cursor
from headrace.model.durations import Duration, parse_duration, to_ms
from headrace.model.errors import BadInput, Code
from headrace.model.notices import warn_once
from headrace.model.payloads import check_name
from headrace.model.runs import Status, order_at
from headrace.model.tags import check_tags, to_stored
from headrace.store.selection import STORED, Selection

# Thirty years. As a duration it would match every run, and it is far more likely to be a Unix time.
_LONGEST_SECONDS = 1e9


@dataclass(frozen=True)
class RunFilter:
    """Which runs an operation applies to. A field that is not given matches everything."""

    workspace: str | None = None
    workflow: str | None = None
    statuses: Collection[Status] = ()
    error_code: str | None = None
    since: datetime | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    run_id: str | None = None

    def selection(self, among: Sequence[Status] = STORED, bound: str | None = None) -> Selection:
        for name in ("workspace", "workflow", "error_code", "run_id"):
            if (value := getattr(self, name)) is not None:
                check_name(value, f"`{name}`")
        if self.since is not None and self.since.tzinfo is None:
            raise BadInput(Code.INVALID_INPUT, "`since` needs a time zone, such as Z or tzinfo=UTC")
        statuses = [status for status in among if not self.statuses or status in self.statuses]
        if self.error_code is not None:
            statuses = [status for status in statuses if status in (Status.FAILED, Status.CANCELLED)]
        after = "" if self.since is None else order_at(max(0, round(self.since.timestamp() * 1000)))
        code, tags = self.error_code and self.error_code.strip(), to_stored(check_tags(self.tags))
        selection = Selection(self.workspace, self.workflow, statuses, code, after, tags=tags, run_id=self.run_id)
        return selection if bound is None else _bounded(selection, bound)


def to_bound(count: int, now: int, before: str) -> str:
    return to_cursor(f"{count}/{now}/{before}")


def _bounded(selection: Selection, bound: str) -> Selection:
    try:
        parts = re.fullmatch(r"([0-9]{1,15})/([0-9]{1,15})/(.*)", from_cursor(bound))
    except BadInput:
        parts = None
    if parts is None:
        raise BadInput(Code.INVALID_INPUT, "`bound` is not one that a count of runs gave")
    return selection._replace(at_most=int(parts[1]), ended_by=int(parts[2]), before=parts[3])


def parse_statuses(given: str | Iterable[str] | None) -> list[Status]:
    """Read one status or several, in any letter case."""
    if given is None:
        return []
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise BadInput(Code.INVALID_INPUT, "`status` is empty; leave it out to match every status")
    names = [str(each).strip().upper() for each in listed]
    for each, name in zip(listed, names, strict=True):
        if name not in Status.__members__:
            raise BadInput(Code.INVALID_INPUT, f"{str(each)[:80]!r} is not a status; give one of {', '.join(STORED)}")
    return [Status(name) for name in names]


def parse_since(given: datetime | Duration | str, now: datetime, what: str) -> datetime:
    """Read a time, or a duration before now, or either as text."""
    if isinstance(given, datetime):
        return given
    try:
        if isinstance(given, str) and "-" in given:
            time = datetime.fromisoformat(given.strip())
            # Times are shown in UTC, so one with no zone is read that way.
            return time if time.tzinfo else time.replace(tzinfo=UTC)
        span = parse_duration(given) if isinstance(given, str) else given
        back = timedelta(milliseconds=to_ms(span))
    except ValueError:
        raise BadInput(
            Code.INVALID_INPUT, f"{what}: {given!r} is neither a duration like 15min nor a time like 2030-01-31T09:00Z"
        ) from None
    if isinstance(given, timedelta | int | float) and not back and given:
        raise BadInput(Code.INVALID_INPUT, f"{what} counts back from now, so a duration must not be negative")
    if isinstance(given, int | float) and given > _LONGEST_SECONDS:
        raise BadInput(
            Code.INVALID_INPUT, f"{what} takes a number as seconds before now; give a Unix time as a datetime"
        )
    return now - back


def parse_tags(given: Iterable[str], what: str, usual: str) -> dict[str, str]:
    """Read tags written as `name=value` or `name:value`. No name has either sign, so the first one divides."""
    tags: dict[str, str] = {}
    for text in given:
        name, *value = re.split("[=:]", text, maxsplit=1)
        if not value:
            raise BadInput(
                Code.INVALID_INPUT, f"{what} takes a name and a value, like customer{usual}amy; not {text[:80]!r}"
            )
        if tags.setdefault(name, value[0]) != value[0]:
            raise BadInput(
                Code.INVALID_INPUT, f"{what} gives {name[:80]!r} two values; a run has one value for each name"
            )
    return check_tags(tags)


def padding_warnings(names: Iterable[tuple[str, object]]) -> list[str]:
    """Say which names have white space around them. None is trimmed, since "acme " may be another tenant."""
    return [
        f"{what} is {name[:300]!r}, with white space around it. Names are exact, so it is not {name.strip()[:300]!r}"
        for what, name in names
        if isinstance(name, str) and name != name.strip()
    ]


def warn_of_padding(names: Iterable[tuple[str, object]]) -> None:
    for warning in padding_warnings(names):
        warn_once(warning)


def tag_texts(tags: Mapping[str, str]) -> list[tuple[str, object]]:
    """Tags, as `padding_warnings` takes names."""
    return [each for name, value in tags.items() for each in (("A tag's name", name), (f"The tag {name!r}", value))]
