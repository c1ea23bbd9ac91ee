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
    collections: Annotated[list[str], typer.Argument(metavar="COLLECTION...", help="Each becomes a worksheet.")],
    source_uri: Annotated[
        str | None,
        typer.Option(envvar=_SOURCE_URI, metavar="URI", help="The deployment to watch. Default: Headrace's own."),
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
    for collection in collections:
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
        workspace_field=workspace_field,
        enable_images=enable_images,
    )
    distinct = list(dict.fromkeys(collections))
    common.run(watcher.watch(settings, feed, distinct, name=name, workspace_field=workspace_field, backfill=backfill))
