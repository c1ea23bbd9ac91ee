"""Stored forms that an earlier release would misread.

A worker's heartbeat lists the features that it has, and one with no list has none. A feature's form is written only
while every live worker has it, so a fleet can be upgraded one replica at a time.
"""

from enum import StrEnum


class Feature(StrEnum):
    # A signal that a losing branch or a failed `ctx.all` had taken goes back to its run.
    SIGNALS_RETURNED = "signals-returned"
    # Signals that a run has no room for are set aside in its inbox, by name.
    SIGNALS_ASIDE = "signals-aside"
    # A record that is sent for an event is dated now, and has the event's own time in a header.
    EVENT_TIMES = "event-times"
    # A worker takes a large limit's tokens in blocks, which the meter lists.
    TOKEN_LEASES = "token-leases"
    # A run that finds a lock free holds it with no ticket.
    FREE_LOCKS = "free-locks"
    # Tags in a start, a head or a journal.
    TAGS = "tags"
    # A start that names its origin, and a journal that begins with a copy of the origin's.
    RERUNS = "reruns"
    # Payloads and error texts under workspaces' data keys.
    ENCRYPTION = "encryption"
    # Closed workspaces, the tombstones of deleted runs, and retention by workspace or workflow.
    ERASURE = "erasure"
    # What steps write while they execute: chunks of streams, and checkpoints.
    STREAMS = "streams"
    # A journal that opens a hook, and the mail that comes through one.
    HOOKS = "hooks"
    # A reference in place of a value that is stored apart.
    LARGE_VALUES = "large-values"
    # Steps that wait for a limit, with their tickets.
    STEP_LIMITS = "step-limits"
    # Starts that wait in a debounce or a batch, or have been merged into another run.
    MERGED_STARTS = "merged-starts"
    # Tenants' flows and their runs. A worker has it only with the extra `flows`.
    FLOWS = "flows"
    # Dates taken from rows, which an older worker would neither move with their rows nor erase.
    ROW_DATES = "row-dates"


FEATURES = frozenset(Feature)
