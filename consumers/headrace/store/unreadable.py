"""Saying that a stored document was skipped because it cannot be decoded."""

import time

from headrace.model.logs import log
from headrace.plumbing.log_limiter import LogLimiter

_limiter = LogLimiter(300, max_subjects=1000)


def report_unreadable(collection: str, identity: object) -> None:
    """Log the document, but only once in a while: chores meet the same one again and again."""
    name = str(identity)[:600]
    if _limiter.allows((collection, name), time.monotonic()):
        remedy = "upgrade this process if a newer Headrace wrote it; otherwise repair or delete the document"
        log.error("store.unreadable", collection=collection, id=name, remedy=remedy)
