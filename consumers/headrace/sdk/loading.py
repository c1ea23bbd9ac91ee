"""Finding an app from its name on a command line, and entering its lifespan."""

import importlib
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from headrace.model.errors import ConfigError
from headrace.sdk.app import App

# The default of a `resources` argument, for which None is a value like any other.
FROM_LIFESPAN: Any = object()
_SCRIPTS = ("__main__", "__mp_main__")


class Imports(NamedTuple):
    """How another process can make an app that this one has in memory."""

    path: list[str]
    modules: list[str]
    spec: str

    def __str__(self) -> str:
        return self.spec


AppSpec = str | Imports


def imports_of(app: App) -> Imports | None:
    """None if the app or one of its workflows is made in a function, or in the script that was run."""
    homes = [
        (name, attribute)
        for name, module in list(sys.modules.items())
        for attribute, value in list(getattr(module, "__dict__", {}).items())
        if value is app and name not in _SCRIPTS
    ]
    code = [each.code for versions in app._all_workflows().values() for each in versions.values()]
    if not homes or any(each.__module__ in _SCRIPTS or "<locals>" in each.__qualname__ for each in code):
        return None
    modules = [*(name for name, _ in homes), *(each.__module__ for each in code)]
    return Imports(list(sys.path), list(dict.fromkeys(modules)), ":".join(homes[0]))


def load_app(spec: AppSpec) -> App:
    """Import the app that `spec` names: `module:attribute`, `file.py:attribute`, or either without the attribute."""
    if isinstance(spec, Imports):
        sys.path[:] = spec.path
        for name in spec.modules:
            importlib.import_module(name)
        spec = spec.spec
    location, _, attribute = spec.partition(":")
    folder, module_name = Path.cwd(), location
    if location.endswith(".py") or "/" in location:
        path = Path(location).resolve()
        if not path.is_file():
            raise ConfigError(f"the app file {location} does not exist")
        folder, module_name = path.parent, path.stem
        if module_name in sys.modules and getattr(sys.modules[module_name], "__file__", None) != str(path):
            raise ConfigError(f"the app file {location} has the name of a module that is in use; rename it")
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"no module named {module_name}; give APP as module:attribute or as a file") from None
    apps = {name: value for name, value in vars(module).items() if isinstance(value, App)}
    if not attribute and len(set(apps.values())) == 1:
        return next(iter(apps.values()))
    if (attribute or "app") not in apps:
        found = ", ".join(apps) or "none"
        raise ConfigError(f"{location} has no headrace.App named {attribute or 'app'}; it has: {found}")
    return apps[attribute or "app"]


@asynccontextmanager
async def resources_of(lifespan: Any) -> AsyncIterator[Any]:
    if lifespan is None:
        yield None
        return
    managers = (AbstractContextManager, AbstractAsyncContextManager)
    manager = lifespan if isinstance(lifespan, managers) else lifespan()
    async with AsyncExitStack() as stack:
        if isinstance(manager, AbstractAsyncContextManager):
            yield await stack.enter_async_context(manager)
        elif isinstance(manager, AbstractContextManager):
            yield stack.enter_context(manager)
        else:
            raise ConfigError("lifespan must be a context manager; decorate it with @contextlib.contextmanager")
