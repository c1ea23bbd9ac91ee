"""`headrace watch`: turn changes to MongoDB collections into row events."""

import os
from typing import Annotated

import typer

from headrace.cli import common
from headrace.model.errors import ConfigError
from headrace.model.payloads import check_name

_SOURCE_URI = "HEADRACE_SOURCE_URI"
_SOURCE_DATABASE = "HEADRACE_SOURCE_DATABASE"

app = typer.Typer()


@app.command()
def watch(
    collections: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COLLECTION]...", help="Each becomes a worksheet. Default: those of flows.worksheets."),
    ] = None,
    source_uri: Annotated[
        str | None,
        typer.Option(
            envvar=_SOURCE_URI,
            metavar="URI",
            help="The deployment to watch. Default: flows.source_uri for worksheets, else Headrace's own.",
        ),
    ] = None,
    source_database: Annotated[
        str | None,
        typer.Option(
            envvar=_SOURCE_DATABASE,
            metavar="NAME",
            help="Its database. Default: the one in --source-uri, else Headrace's own.",
        ),
    ] = None,
    workspace_field: Annotated[
        str | None, typer.Option(metavar="PATH", help="The field that names a row's workspace.")
    ] = None,
    name: Annotated[
        str, typer.Option(help="Tells apart two deployments whose database and collection have the same names.")
    ] = "default",
    enable_images: Annotated[
        bool, typer.Option(help="Turn on the collections' pre- and post-images where they are off.")
    ] = True,
    backfill: Annotated[
        bool, typer.Option("--backfill", help="Also set OnRowDate triggers for the rows that exist. No OnRow fires.")
    ] = False,
    config: common.ConfigOption = None,
) -> None:
    """Turn changes to MongoDB collections into row events. A second watcher of a collection is its standby."""
    from headrace.store.change_feed import ChangeFeed
    from headrace.watcher import watch as watcher

    # They have been read as this command's options; the settings would warn of them as unknown.
    for variable in (_SOURCE_URI, _SOURCE_DATABASE):
        os.environ.pop(variable, None)
    settings = common.settings(config)
    listed = {name: each.workspace_field for name, each in settings.flows.worksheets.items()}
    if not collections:
        if not listed:
            raise typer.BadParameter("name the collections to watch, or list them in the setting flows.worksheets")
        if workspace_field is not None:
            raise typer.BadParameter("flows.worksheets gives each collection's field; leave out --workspace-field")
    # A worksheet's events must be of the rows and the workspaces that flows' steps find.
    if not collections or (listed.keys() >= set(collections) and workspace_field is None):
        source_uri = source_uri or settings.flows.source_uri
    collections = collections or list(listed)
    for collection in collections:
        if workspace_field is not None and listed.get(collection, workspace_field) != workspace_field:
            raise ConfigError(f"flows.worksheets gives `{collection}` the workspace field `{listed[collection]}`")
        check_name(collection, "a collection's name")
        if "$" in collection or collection.startswith("system."):
            raise ConfigError(f"`{collection}` cannot be watched: the name has a $ or starts with `system.`")
    if workspace_field is not None and any(not part or part.startswith("$") for part in workspace_field.split(".")):
        raise ConfigError("--workspace-field should be a field's name or a dotted path, such as `tenant.id`")
    check_name(name, "--name")
    feed = ChangeFeed(
        source_uri or settings.mongo.uri,
        source_database or (None if source_uri else settings.mongo.database),
        default_database=settings.mongo.database,
        workspace_fields={each: listed.get(each, workspace_field) for each in collections},
        enable_images=enable_images,
    )
    common.run(watcher.watch(settings, feed, name=name, backfill=backfill))
