"""`headrace keys`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from headrace.cli import common
from headrace.cli.common import ConfigOption, JsonOption
from headrace.client.description import as_datetime
from headrace.model.errors import ConfigError, Refused
from headrace.model.payloads import check_name
from headrace.store.keys import Key, Keys
from headrace.store.mongo import MongoDatabase

app = typer.Typer(no_args_is_help=True)

_T = TypeVar("_T")
_COLUMNS = ("id", "name", "scope", "workspace", "created", "revoked", "manage")


@app.command()
def create(
    workspace: Annotated[str | None, typer.Option(help="Confine the key to this workspace.")] = None,
    operator: Annotated[bool, typer.Option("--operator", help="Allow every workspace and the fleet.")] = False,
    manage: Annotated[
        bool, typer.Option("--manage", help="Let a workspace's key manage its flows, and delete its data.")
    ] = False,
    name: Annotated[str, typer.Option(help="Who or what uses it.")] = "",
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Make a key and print it, once. From the first key on, `headrace serve` asks everyone for one."""
    if operator == (workspace is not None):
        raise ConfigError("Give either --workspace NAME or --operator")
    if workspace is not None:
        check_name(workspace, "--workspace")
    if name:
        check_name(name, "--name")
    key, secret = _with_keys(config, lambda keys: keys.create(workspace, name, manage=manage))
    if json:
        common.print_json({**_row(key), "key": secret})
    else:
        common.print_note(f"Made key {key.id}. Only its hash is stored, so copy it now:")
        print(secret)


@app.command("list")
def list_keys(json: JsonOption = False, config: ConfigOption = None) -> None:
    """List the keys, without their secrets."""
    rows = map(_row, _with_keys(config, Keys.all))
    common.print_table(rows, json=json, columns=_COLUMNS, empty="There are no keys, so the API serves loopback only")


@app.command()
def revoke(
    id: Annotated[str, typer.Argument(help="The id from `keys list`, or the key itself.")], config: ConfigOption = None
) -> None:
    """Revoke a key. Every server refuses it within two seconds."""
    id = check_name(id.split("_")[1] if id.startswith("hr_") else id, "the id")
    if not _with_keys(config, lambda keys: keys.revoke(id)):
        raise Refused("No key has that id; `headrace keys list` shows them")
    common.print_note(f"Revoked key {id}")


def _row(key: Key) -> dict[str, object]:
    scope = "operator" if key.workspace is None else "workspace"
    values = (key.id, key.name, scope, key.workspace, as_datetime(key.created), as_datetime(key.revoked))
    return dict(zip(_COLUMNS, (*values, key.may_manage), strict=True))


def _with_keys(config: Path | None, use: Callable[[Keys], Awaitable[_T]]) -> _T:
    settings = common.settings(config)

    async def session() -> _T:
        database = MongoDatabase(settings, wait_out_outages=False)
        try:
            return await use(Keys(database))
        finally:
            await database.close()

    return common.run(session())
