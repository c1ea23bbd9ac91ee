"""`headrace retention`."""

from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_table
from headrace.cli.operating import AnyWorkspaceOption, Session, age, group, session
from headrace.client.retention import RetentionRule

app = group()

WorkflowOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this workflow.")]


@app.command()
def show(workspace: AnyWorkspaceOption = None, json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show how long finished runs are kept. The first row that fits a run holds for it."""
    with session(config) as on:
        _print(on, workspace, json)


@app.command("set")
def set_rule(
    keep: Annotated[str, typer.Argument(metavar="DURATION", help="Such as 12h or 90d; at least an hour.")],
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Set how long finished runs are kept. Those that are older already are deleted within a minute."""
    with session(config) as on:
        on.call(on.retention.set(keep, workspace=workspace, workflow=workflow))
        _print(on, workspace, json)


@app.command()
def reset(
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Remove a rule."""
    with session(config) as on:
        on.call(on.retention.reset(workspace=workspace, workflow=workflow))
        _print(on, workspace, json)


def _print(on: Session, workspace: str | None, json: bool) -> None:
    policy = on.call(on.retention.show(workspace))
    if json:
        return print_json(policy)
    rules = sorted(policy.rules, key=lambda rule: (rule.workspace is None, rule.workflow is None))
    print_table(
        {"workspace": rule.workspace or "(any)", "workflow": rule.workflow or "(any)", "keep": age(rule.seconds)}
        for rule in (*rules, RetentionRule(None, None, policy.default_seconds))
    )
