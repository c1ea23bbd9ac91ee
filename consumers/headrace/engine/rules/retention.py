"""How long finished runs are kept, where operators have set rules."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace.model.controls import RETENTION, Control, names_in
from headrace.model.durations import to_ms

ANY = ""


class RetentionRules(NamedTuple):
    default_ms: int
    # By workspace and workflow. Either may be ANY.
    rules_ms: dict[tuple[str, str], int]

    @classmethod
    def of(cls, default_ms: int, controls: Iterable[Control]) -> "RetentionRules":
        named = ((names_in(each.id), each.keep_seconds) for each in controls if each.keep_seconds is not None)
        return cls(default_ms, {(n[1], n[2]): to_ms(keep) for n, keep in named if n[0] == RETENTION and len(n) == 3})

    def own_ms(self, workspace: str, workflow: str) -> int | None:
        """What a rule that names this workspace says. With ANY for the workspace, one that names the workflow alone."""
        return self.rules_ms.get((workspace, workflow)) or self.rules_ms.get((workspace, ANY))

    def shortest_ms(self) -> int:
        """Of the times that hold for every workspace."""
        return min([self.default_ms, *(ms for (workspace, _), ms in self.rules_ms.items() if workspace == ANY)])

    def workspaces(self) -> list[str]:
        return sorted({workspace for workspace, _ in self.rules_ms} - {ANY})

    def workflows(self) -> set[str]:
        return {workflow for _, workflow in self.rules_ms} - {ANY}

    def keeping_longer(self, workflow: str) -> list[str]:
        """The workspaces that keep this workflow's runs for longer than the others do."""
        usual = self.own_ms(ANY, workflow) or self.default_ms
        return [workspace for workspace in self.workspaces() if (self.own_ms(workspace, workflow) or 0) > usual]
