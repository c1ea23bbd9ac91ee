"""`headrace flows`."""

import sys
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.flow_files import FileArgument, read_file, report
from headrace.cli.flow_trial import try_flow
from headrace.cli.operating import WorkspaceOption, fields, group, session, when
from headrace.client.flows import AsyncFlows, FlowInfo, read_and_check
from headrace.flows.checking import Surroundings
from headrace.model.flows import InvalidFlow
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.text import visible_lines

app = group()
app.command("try")(try_flow)

FlowArgument = Annotated[str, typer.Argument(metavar="FLOW", help="The flow's name.")]


@app.command()
def check(
    file: FileArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    offline: Annotated[
        bool, typer.Option("--offline", help="Skip the names of steps, worksheets, secrets and flows.")
    ] = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Report every mistake in a flow, and exit with 1 if there is any."""
    source = read_file(file)
    if offline:
        mistakes = read_and_check(source, Surroundings())[1]
    else:
        with session(config) as on:
            mistakes = on.call(AsyncFlows(on.connection).check(source, workspace=workspace))
    report(file, mistakes, json)
    print_json([]) if json else print_note(f"{file} has no mistakes")


@app.command()
def publish(
    file: FileArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Check a flow and put it in force. The same document again makes no new version."""
    source = read_file(file)
    with session(config) as on:
        try:
            _print(on.call(AsyncFlows(on.connection).publish(source, workspace=workspace)), json)
        except InvalidFlow as invalid:
            report(file, invalid.mistakes, json)


@app.command("list")
def list_flows(
    workspace: WorkspaceOption = DEFAULT_WORKSPACE, json: JsonOption = False, config: ConfigOption = None
) -> None:
    """List a workspace's flows."""
    with session(config) as on:
        flows = on.call(AsyncFlows(on.connection).list(workspace=workspace))
    print_json(flows) if json else print_table(map(_row, flows), empty=f"The workspace {workspace} has no flows")


@app.command()
def show(
    name: FlowArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    version: Annotated[int | None, typer.Option(min=1, max=999_999_999, help="In place of the one in force.")] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Print a flow's text."""
    with session(config) as on:
        shown = on.call(AsyncFlows(on.connection).show(name, version=version, workspace=workspace))
    if json:
        return print_json(shown)
    print_note(f"Version {shown.version}, published {when(shown.published)}")
    print((visible_lines(shown.text) if sys.stdout.isatty() else shown.text).rstrip("\n"))


@app.command()
def versions(
    name: FlowArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List a flow's versions, newest first."""
    with session(config) as on:
        listed = on.call(AsyncFlows(on.connection).versions(name, workspace=workspace))
    print_json(listed) if json else print_table(fields(each) | {"published": when(each.published)} for each in listed)


@app.command()
def rollback(
    name: FlowArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    to: Annotated[
        int | None, typer.Option(min=1, max=999_999_999, metavar="VERSION", help="The one before, by default.")
    ] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Put another version in force."""
    with session(config) as on:
        try:
            _print(on.call(AsyncFlows(on.connection).rollback(name, to=to, workspace=workspace)), json)
        except InvalidFlow as invalid:
            report(name, invalid.mistakes, json)


@app.command()
def disable(
    name: FlowArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Stop a flow's triggers, and refuse its starts."""
    with session(config) as on:
        _print(on.call(AsyncFlows(on.connection).disable(name, workspace=workspace)), json)


@app.command()
def enable(
    name: FlowArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Undo a disable."""
    with session(config) as on:
        _print(on.call(AsyncFlows(on.connection).enable(name, workspace=workspace)), json)


@app.command()
def delete(name: FlowArgument, workspace: WorkspaceOption = DEFAULT_WORKSPACE, config: ConfigOption = None) -> None:
    """Delete a flow that no other starts. Its runs go on."""
    with session(config) as on:
        on.call(AsyncFlows(on.connection).delete(name, workspace=workspace))
    print_note(f"Deleted the flow {name}")


@app.command()
def webhook(
    name: FlowArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    renew: Annotated[bool, typer.Option("--renew", help="Make a new one. The old one stops working.")] = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Print the address of a flow's webhook."""
    with session(config) as on:
        url = on.call(AsyncFlows(on.connection).webhook(name, renew=renew, workspace=workspace))
    if url.startswith("/"):
        print_note("The setting `public_url` is missing, so this is only the path on `headrace serve`.")
    print_json({"url": url}) if json else print(url)


def _print(flow: FlowInfo, json: bool) -> None:
    print_json(flow) if json else print_table([_row(flow)])


def _row(flow: FlowInfo) -> dict[str, object]:
    state, triggers = "enabled" if flow.enabled else "disabled", ", ".join(flow.triggers)
    named = {"workspace": flow.workspace, "flow": flow.name, "version": flow.version}
    return named | {"state": state, "triggers": triggers, "changed": when(flow.changed)}
