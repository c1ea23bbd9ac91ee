"""The topics, declared once. Code uses these names; the broker layer adds `kafka.topic_prefix`."""

from dataclasses import dataclass
from typing import Literal

MAIN = "WorkFlow"
PROCESS = "WorkFlow-Process"
BUTTON = "WorkFlow-Button"
BATCH = "WorkFlow-Batch"
ROUTER = "WorkFlow-Router"
ROWS = "WorkSheet"
ROWS_BATCH = "WorkSheet-Batch"
ROWS_ROUTER = "WorkSheet-Router"
CONTROL = "WorkFlow-Control"
DEAD_LETTER = "WorkFlow-DeadLetter"

RETENTION_DAYS = 7
GROUP = "md-workflow-consumer"
# No Kafka topic has a colon in its name, so a user's own topic can never be taken for one of ours.
_USER_MARK = "user:"

Role = Literal["consumer", "router"]


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    role: Role | None
    carries: str


TOPICS = (
    Topic(MAIN, "consumer", "New main runs"),
    Topic(PROCESS, "consumer", "Children, and resumes of main and manual runs"),
    Topic(BUTTON, "consumer", "Manual runs: a person is waiting"),
    Topic(BATCH, "consumer", "Bulk starts, with their children and resumes"),
    Topic(ROUTER, "router", "Throttled and redirected runs, slow workflows and crash suspects"),
    Topic(ROWS, "consumer", "Single row changes to match against triggers"),
    Topic(ROWS_BATCH, "consumer", "Row changes of imports and bulk edits"),
    Topic(ROWS_ROUTER, "router", "Row changes of a flooding worksheet"),
    Topic(CONTROL, "consumer", "Signals, updates, queries and cancels"),
    Topic(DEAD_LETTER, None, "What could not be handled, with its cause and origin in headers"),
)
LANES = tuple(topic.name for topic in TOPICS if topic.role)
RUN_LANES = (MAIN, PROCESS, BUTTON, BATCH, ROUTER)
ROW_LANES = (ROWS, ROWS_BATCH, ROWS_ROUTER)
START_LANES = {"main": MAIN, "button": BUTTON, "batch": BATCH}


def user_lane(kafka_name: str) -> str:
    """The lane that reads a user's own topic."""
    return _USER_MARK + kafka_name


def is_user_lane(lane: str) -> bool:
    return lane.startswith(_USER_MARK)


def kafka_topic(lane: str, prefix: str) -> str:
    return label(lane) if is_user_lane(lane) else prefix + lane


def label(lane: str) -> str:
    """A lane's name in metrics and reports."""
    return lane.removeprefix(_USER_MARK)


def kafka_group(lane: str, prefix: str) -> str:
    return f"{prefix}{GROUP}.{label(lane)}"


def resume_lane(lane: str) -> str:
    """Where the children and resumes of a run that was started on `lane` go."""
    return BATCH if lane == BATCH else PROCESS
