"""Setting a workspace's limits with one write. `headrace limits set` also counts held runs, which would be measured."""

import time

from benchmarks.services import Namespace
from headrace.model.controls import limits_id

VERY_HIGH = "1000000000/h"
_FOLLOWED_SECONDS = 0.25


def set_limits(space: Namespace, workspace: str, **limits: str) -> None:
    change = {**limits, "changed": round(time.time() * 1000)}
    space.database.controls.update_one({"_id": limits_id(workspace)}, {"$set": change}, upsert=True)
    time.sleep(_FOLLOWED_SECONDS)
