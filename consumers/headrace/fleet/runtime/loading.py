"""Loading the app in a process of the fleet."""

import sysconfig
import traceback
from pathlib import Path

from headrace.model.errors import ConfigError
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import AppSpec, load_app

_NOT_THE_APPS = (
    "<",
    str(Path(__file__).parents[1]) + "/",
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)


def load_catalog(app_spec: AppSpec) -> Catalog:
    """Import the app. Any failure is a ConfigError that names the last line of the app's own code that it passed."""
    try:
        return Catalog(load_app(app_spec))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next((f for f in reversed(frames) if not f.filename.startswith(_NOT_THE_APPS)), None)
        if isinstance(error, ConfigError) and place is None:
            raise
        where = "" if place is None else f" at {place.filename}:{place.lineno}"
        raise ConfigError(f"the app {app_spec} failed to import{where}: {type(error).__name__}: {error}") from None
