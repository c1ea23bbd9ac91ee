"""What every command shares: its options, settings and ways of printing."""

import dataclasses
import json as json_module
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from datetime import date, timedelta
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.cells import cell_len

from headrace.model.text import visible

if TYPE_CHECKING:
    from headrace.model.settings import Settings

T = TypeVar("T")

ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def settings(config: Path | None = None, **overrides: Any) -> "Settings":
    """Load the settings and send logs to stderr. Pass flags as overrides: one that is None was not given."""
    from headrace.model.logs import configure_logging
    from headrace.model.settings import load_settings

    loaded = load_settings(config, **overrides)
    configure_logging(loaded)
    return loaded


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(coroutine)


def print_table(
    rows: Iterable[Mapping[str, object]], *, json: bool = False, columns: Sequence[str] = (), empty: str = ""
) -> None:
    """Print rows under their keys, or under `columns`. With no rows, `empty` is said on stderr."""
    listed = list(rows)
    names = list(columns or dict.fromkeys(name for row in listed for name in row))
    if json:
        print_json([{name.lower().replace(" ", "_"): row.get(name) for name in names} for row in listed])
    elif not listed and empty:
        print_note(empty)
    elif names:
        print(format_table(listed, names), flush=True)


def format_table(rows: Sequence[Mapping[str, object]], columns: Sequence[str]) -> str:
    """Aligned plain text, one line a row. Nothing is cut or wrapped, so any id can be copied or piped."""
    aligned = []
    for name in columns:
        values = [row.get(name) for row in rows]
        cells = [visible(name).upper(), *map(_text, values)]
        numeric = {type(value) for value in values if value is not None} in ({int}, {float}, {int, float})
        width = max(map(cell_len, cells))
        padded = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        aligned.append([gap + cell if numeric else cell + gap for cell, gap in padded])
    return "\n".join("  ".join(line).rstrip() for line in zip(*aligned, strict=True))


def print_object(value: object, *, json: bool = False) -> None:
    """Print a mapping as one field a line, and anything else as JSON."""
    if json or not isinstance(value, Mapping) or not value:
        print_json(value)
        return
    fields = [(visible(str(name)), _text(item)) for name, item in value.items()]
    width = max(len(name) for name, _ in fields)
    print("\n".join(f"{name:<{width}}  {text}" for name, text in fields), flush=True)


def print_json(value: object) -> None:
    print(json_module.dumps(value, indent=2, default=_plain), flush=True)


def print_note(text: str) -> None:
    """Say something to the person at the terminal, apart from the data on stdout."""
    typer.echo(visible(text), err=True)


def _text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping | list | tuple):
        return visible(json_module.dumps(value, ensure_ascii=False, default=_plain))
    return visible(str(value if isinstance(value, str | int | float) else _plain(value)))


def _plain(value: object) -> object:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if fields := getattr(value, "__struct_fields__", None):
        return {name: getattr(value, name) for name in fields}
    return str(value)
