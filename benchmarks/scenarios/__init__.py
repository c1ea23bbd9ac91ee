"""Measurements of one situation each. A module here is a command: `backlog_memory.py` is `backlog-memory`.

Its docstring's first line is its help, and it has `def run(results: Results) -> None`, which prints its figures and
keeps them with `results.save(name=value)`. It may also have `def add_arguments(parser)`; its options then reach
`run` as keyword arguments. Modules whose names begin with an underscore, or that have no `run`, are not commands.
One with `NEEDS_PEERS = True` is run in the peers' virtualenv, and imports them only inside `run`.

    def run(results: Results) -> None:
        with services() as on, namespace(on) as space, worker("benchmarks.engines.headrace_app:app", space) as child:
            with PeakMemory(child.pid) as memory, Meter({"worker": [child.pid], **on.components}) as meter:
                ...
        results.save(peak_mb=memory.peak_mb, cpu_seconds=meter.cpu_seconds)
"""

import importlib
import pkgutil
from types import ModuleType


def discover() -> dict[str, ModuleType]:
    names = [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]
    modules = {name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "run")}
