"""Everything that users may build on is listed in tests/public_surface.txt.

A line may be added there. One that changes or goes breaks somebody's program.
`python -m tests.unit.test_public_surface` rewrites the file.
"""

import dataclasses
import importlib
import inspect
import re

import typer
from pydantic import BaseModel

import headrace
import headrace.testing
from headrace.cli.main import COMMANDS
from headrace.client.async_run import AsyncRun
from headrace.client.finding import RunFilters
from headrace.client.limits import WorkspaceLimits
from headrace.client.results import BulkResult, Refusal
from headrace.client.retention import RetentionPolicy, RetentionRule
from headrace.client.schedules import ScheduleInfo
from headrace.client.workflows import Switches, WorkflowSummary
from headrace.client.workspaces import Erasure
from headrace.model.errors import Code
from headrace.model.settings import Settings
from headrace.web.app import _SUBJECTS
from headrace.web.paths import API
from tests.support.processes import ROOT

SNAPSHOT = ROOT / "tests" / "public_surface.txt"


def parameters(function):
    signature = inspect.signature(function)
    listed = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
    ]
    return str(signature.replace(parameters=listed, return_annotation=signature.empty)).replace("Ellipsis", "...")


def members(name, value):
    if not inspect.isclass(value):
        yield f"{name}{parameters(value)}"
        return
    ours = [each for each in value.__mro__ if each.__module__.startswith("headrace")]
    has_init = any("__init__" in vars(each) for each in ours) and not getattr(value, "_is_protocol", False)
    made_by_users = has_init and value not in (AsyncRun, headrace.Run, headrace.RunDescription)
    yield f"{name}{parameters(value) if made_by_users else ''}"
    names = {member for each in ours for member in (*vars(each), *getattr(each, "__dataclass_fields__", ()))}
    for member in sorted(each for each in names if not each.startswith("_")):
        found = getattr(value, member, None)
        yield f"{name}.{member}{parameters(found) if inspect.isfunction(found) else ''}"


def python_api():
    for module in (headrace, headrace.testing):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    client = headrace.AsyncClient(Settings())
    for part in ("locks", "rows", "runs", "limits", "workflows", "schedules", "workspaces", "retention"):
        yield from list(members(f"client.{part}", type(getattr(client, part))))[1:]
    yield from (f"client.runs filter {name}" for name in RunFilters.__annotations__)
    for kind in (
        BulkResult,
        Refusal,
        WorkspaceLimits,
        Switches,
        WorkflowSummary,
        ScheduleInfo,
        Erasure,
        RetentionPolicy,
        RetentionRule,
    ):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))


def flags(name, command):
    for subname, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{name} {subname}", subcommand)
    for parameter in command.params:
        if "completion" not in parameter.name:
            yield f"{name} {parameter.opts[0] if parameter.opts[0].startswith('-') else parameter.name.upper()}"


def commands():
    for name in COMMANDS:
        module = importlib.import_module(f"headrace.cli.{name.replace('-', '_')}")
        yield f"headrace {name}"
        yield from flags(f"headrace {name}", typer.main.get_command(module.app))


def settings(model=Settings, prefix="setting "):
    for name, field in model.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def routes():
    for subject in _SUBJECTS:
        for route in subject.routes.router.routes:
            yield from (f"{method} {API}{route.path}" for method in sorted(route.methods))


def metrics():
    """Other tests hold that page to what workers, the watcher and the exporter serve."""
    page = (ROOT / "docs" / "monitoring.md").read_text()
    return (f"metric {name}" for name in sorted(set(re.findall(r"^\| `(headrace_\w+)`", page, re.MULTILINE))))


def surface():
    return [*python_api(), *commands(), *settings(), *routes(), *metrics(), *(f"code {code}" for code in Code)]


def test_the_public_surface_is_as_listed():
    assert surface() == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
