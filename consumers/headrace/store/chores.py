"""Which of the fleet's periodic chores have anything to do."""

from enum import StrEnum

from headrace.model.groups import UNGROUPED
from headrace.store.database import Database, Probe
from headrace.store.groups import GROUPED
from headrace.store.schema import ANY_NAME, CLOSINGS, DATES, DIVISIONS, LOCKS, MAIL, RUNS


class Chore(StrEnum):
    DUE_RUNS = "due_runs"
    SENT_RESUMES = "sent_resumes"
    HELD_RUNS = "held_runs"
    DUE_MAIL = "due_mail"
    DUE_DATES = "due_dates"
    DUE_LOCKS = "due_locks"
    DUE_STEP_LIMITS = "due_step_limits"
    DUE_GROUPS = "due_groups"
    UNGROUPED_STARTS = "ungrouped_starts"
    ABANDONED_CLOSINGS = "abandoned_closings"


async def pending_chores(database: Database, within_ms: int) -> set[str]:
    due = {"due": {"$lte": database.now_ms() + within_ms}}
    # With a condition on the workspace, the index `by_workspace` would fit too.
    look = {"look": due["due"]}
    return await database.any_match(
        {
            Chore.DUE_RUNS: Probe(RUNS, {"lane": ANY_NAME, **due}),
            Chore.SENT_RESUMES: Probe(RUNS, {"lane": ANY_NAME, "sent.at": {"$gte": 0}}),
            Chore.HELD_RUNS: Probe(RUNS, {"hold": ANY_NAME}),
            Chore.DUE_MAIL: Probe(MAIL, due),
            Chore.DUE_DATES: Probe(DATES, due),
            Chore.DUE_LOCKS: Probe(LOCKS, due),
            Chore.DUE_STEP_LIMITS: Probe(DIVISIONS, due),
            Chore.DUE_GROUPS: Probe(RUNS, {"reason": GROUPED, **look}),
            Chore.UNGROUPED_STARTS: Probe(RUNS, {"reason": UNGROUPED, **look}),
            Chore.ABANDONED_CLOSINGS: Probe(CLOSINGS, due),
        }
    )
