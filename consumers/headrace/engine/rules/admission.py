"""Admission: what the controls say about a workspace and workflow, and which new runs may start."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from headrace.model.controls import DEFAULTS, Control, is_of_workspace, limits_id, names_in, workflow_id
from headrace.model.durations import Rate, parse_rate
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.meters import Meter, soft_meter, workflow_meter

DISABLED = "disabled"
HARD_LIMIT = "hard-limit"
PAUSED = "paused"
SOFT_LIMIT = "soft-limit"
WORKFLOW_RATE = "workflow-rate"
BEHIND_HELD = "behind-held-runs"
LANE_SHARE = "lane-share"
SLOW = "slow-workflow"
SUSPECT = "crash-suspect"

REMEDIES = {
    PAUSED: "its workflow is paused; `headrace workflows resume` lets it go",
    SOFT_LIMIT: "its workspace is over the soft limit; it starts as tokens return, sooner after `headrace limits set`",
    WORKFLOW_RATE: "its workflow is over its own rate=; it starts as tokens return",
    BEHIND_HELD: "earlier runs of its workflow are held; `headrace limits show` and `headrace workflows list` say why",
}

_rate = lru_cache(maxsize=1024)(parse_rate)


class Rules(NamedTuple):
    """The limits and switches that apply to one workflow in one workspace."""

    hard: Rate | None
    soft: Meter | None
    own: Meter | None
    paused_until: int
    disabled: bool
    slow: bool
    # False if no run of it can ever have been held.
    may_hold: bool


class Applicant(NamedTuple):
    """A new run that asks to start."""

    rules: Rules
    # The queue that it would be held in.
    queue: str
    # The hard limit's meter for its period; None if it is not counted.
    hard: Meter | None
    manual: bool


def admit(
    applicants: Iterable[Applicant], allowance: Mapping[Meter, int], held: Collection[str], now: int
) -> tuple[list[str | None], Counter[Meter]]:
    """Decide which new runs may start.

    Returns, in order, the reason that stops each or None; and the tokens that they take from each meter.
    """
    reasons: list[str | None] = []
    drawn: Counter[Meter] = Counter()
    for rules, queue, hard, manual in applicants:
        reason = None
        if rules.disabled:
            reason = DISABLED
        elif hard is not None and drawn[hard] >= allowance.get(hard, 0):
            reason = HARD_LIMIT
        else:
            if hard is not None:
                drawn[hard] += 1
            if rules.paused_until > now:
                reason = PAUSED
            elif not manual:
                reason = draw(rules, allowance, drawn, behind=queue in held)
        reasons.append(reason)
    return reasons, drawn


def draw(rules: Rules, allowance: Mapping[Meter, int], drawn: Counter[Meter], *, behind: bool = False) -> str | None:
    """Take a token from the workspace's bucket and from the workflow's, or take neither and say why."""
    soft, own = rules.soft, rules.own
    if soft is not None and drawn[soft] >= allowance.get(soft, 0):
        return SOFT_LIMIT
    if own is not None and drawn[own] >= allowance.get(own, 0):
        return WORKFLOW_RATE
    if behind:
        return BEHIND_HELD
    if soft is not None:
        drawn[soft] += 1
    if own is not None:
        drawn[own] += 1
    return None


def round_robin(
    queues: Iterable[tuple[str, Rules, int]], allowance: Mapping[Meter, int]
) -> tuple[Counter[str], Counter[Meter]]:
    """Share tokens among queues of held runs, one run from each queue at a time.

    Each queue is a (name, rules, length). Returns how many runs each may release, and the tokens that this takes.
    """
    released: Counter[str] = Counter()
    drawn: Counter[Meter] = Counter()
    left = list(queues)
    while left:
        left = [each for each in left if released[each[0]] < each[2] and draw(each[1], allowance, drawn) is None]
        released.update(queue for queue, _, _ in left)
    return released, drawn


class Policy:
    """Derives each workflow's rules from the stored controls. `defaults` holds the fleet's settings."""

    def __init__(self, defaults: Control) -> None:
        self.defaults = defaults
        self.controls: dict[str, Control] = {}
        # The tombstones of erased workspaces, by workspace.
        self.erasures: dict[str, Control] = {}
        self.changes = 0
        self._rules: dict[tuple[str, str], Rules] = {}
        self._default_is_tenant = defaults.limits_default_workspace

    def update(self, controls: Iterable[Control]) -> None:
        for control in controls:
            if self.controls.get(control.id) != control:
                self.controls[control.id] = control
                self._rules.clear()
                self.changes += 1
                if control.closed_at:
                    self._note_erasure(control)
        self._default_is_tenant = any(self.limits(DEFAULT_WORKSPACE))

    def _note_erasure(self, erasure: Control) -> None:
        """Forget the workspace's controls too. They are the only ones that are ever deleted."""
        workspace = names_in(erasure.id)[-1]
        self.erasures[workspace] = erasure
        for control in list(self.controls.values()):
            if control.changed <= erasure.changed and is_of_workspace(control.id, workspace):
                del self.controls[control.id]

    def is_erased(self, workspace: str | None, time_ms: int = 0) -> bool:
        """Whether something of that date must be dropped. With no date, whether the workspace is closed."""
        erasure = self.erasures.get(workspace or "")
        return erasure is not None and (erasure.is_closed or 0 < time_ms <= erasure.erased_until)

    def limits(self, workspace: str) -> tuple[Rate | None, Rate | None]:
        """The soft and the hard limit."""
        own = self.controls.get(limits_id(workspace))
        soft, hard = (own.soft, own.hard) if own else (None, None)
        if workspace != DEFAULT_WORKSPACE or self.defaults.limits_default_workspace or soft or hard:
            soft, hard = soft or self.defaults.soft, hard or self.defaults.hard
        return _rate(soft) if soft else None, _rate(hard) if hard else None

    def is_tenant(self, workspace: str) -> bool:
        return workspace != DEFAULT_WORKSPACE or self._default_is_tenant

    def rules(self, workspace: str, workflow: str) -> Rules:
        rules = self._rules.get((workspace, workflow))
        if rules is None:
            if len(self._rules) > 50_000:
                self._rules.clear()
            rules = self._rules[workspace, workflow] = self._derive(workspace, workflow)
        return rules

    def _derive(self, workspace: str, workflow: str) -> Rules:
        soft, hard = self.limits(workspace)
        everywhere = self.controls.get(workflow_id(workflow)) or Control("")
        here = self.controls.get(workflow_id(workflow, workspace)) or Control("")
        # Only a flow has a rate in one workspace.
        own = _rate(rate) if (rate := here.rate or everywhere.rate) else None
        fleet = self.controls.get(DEFAULTS) or Control("")
        # A limit that has been lifted may have left runs held, which new ones must not overtake.
        lifted = (
            everywhere.has_held
            or here.has_held
            or (fleet.has_held_default if workspace == DEFAULT_WORKSPACE else fleet.has_held)
        )
        ever_stopped = everywhere.paused_until or here.paused_until or limits_id(workspace) in self.controls
        return Rules(
            hard,
            soft_meter(workspace, soft) if soft else None,
            workflow_meter(workspace, workflow, own) if own else None,
            max(everywhere.paused_until, here.paused_until),
            everywhere.disabled or here.disabled,
            next(slow for slow in (here.slow, everywhere.slow, everywhere.declared_slow) if slow is not None),
            bool(soft or own or lifted or ever_stopped),
        )
