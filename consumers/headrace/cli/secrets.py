"""`headrace secrets`."""

import sys
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_note, print_table
from headrace.cli.operating import WorkspaceOption, group, session, when
from headrace.client.secrets import AsyncSecrets
from headrace.model.errors import BadInput, Code
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.secrets import check_hosts, check_secret_name

app = group()

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="As in ${{ secrets.NAME }}.")]
# Well past what a secret may have, so that an endless pipe is refused too.
_READ_BYTES = 100_000


# The parser's own refusal of a second argument would print it.
@app.command("set", context_settings={"allow_extra_args": True})
def set_secret(
    context: typer.Context,
    name: NameArgument,
    host: Annotated[
        list[str],
        typer.Option("--host", metavar="HOST", help="Where it may go, such as api.example.com. Repeat it for more."),
    ],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    config: ConfigOption = None,
) -> None:
    """Store or replace a secret. Its value is read from stdin, or asked for."""
    if context.args or "=" in name:
        raise BadInput(Code.INVALID_INPUT, "others can see a command's arguments; pipe the value in, or leave it out")
    check_secret_name(name)
    hosts = check_hosts(part for each in host for part in each.split(","))
    value = _read_value()
    with session(config) as on:
        on.call(AsyncSecrets(on.connection).set(name, value, hosts=hosts, workspace=workspace))
    print_note(f"Set the secret {name} of {workspace}, for {', '.join(hosts)}")


@app.command("list")
def list_secrets(
    workspace: WorkspaceOption = DEFAULT_WORKSPACE, json: JsonOption = False, config: ConfigOption = None
) -> None:
    """List a workspace's secrets, without their values."""
    with session(config) as on:
        secrets = on.call(AsyncSecrets(on.connection).list(workspace=workspace))
    rows = (
        {"name": each.name, "hosts": each.hosts if json else ", ".join(each.hosts), "changed": when(each.changed)}
        for each in secrets
    )
    print_table(rows, json=json, empty=f"The workspace {workspace} has no secrets")


@app.command()
def delete(name: NameArgument, workspace: WorkspaceOption = DEFAULT_WORKSPACE, config: ConfigOption = None) -> None:
    """Delete a secret. Steps that name it fail from now on."""
    with session(config) as on:
        on.call(AsyncSecrets(on.connection).delete(name, workspace=workspace))
    print_note(f"Deleted the secret {name} of {workspace}")


def _read_value() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Value", hide_input=True, err=True))
    text = sys.stdin.buffer.read(_READ_BYTES).decode("utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise BadInput(Code.INVALID_INPUT, "the value is not UTF-8 text; save it as UTF-8, or encode it in base64")
    return text.rstrip("\r\n")
