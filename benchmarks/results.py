"""Result files. One invocation writes one file, so figures that share a file were measured together."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.processes import ROOT

DIRECTORY = ROOT / "benchmarks" / "results"


def _commit() -> str:
    try:
        return subprocess.run(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
        ).stdout.strip()
    except FileNotFoundError:
        return ""


class Results:
    """Fill `data` and call `save` as figures come."""

    def __init__(self, name: str, directory: Path = DIRECTORY) -> None:
        began = datetime.now(UTC)
        self.path = directory.absolute() / f"{name}-{began:%Y%m%dT%H%M%S}.json"
        machine = {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": os.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "python": platform.python_version(),
            "load_before": round(os.getloadavg()[0], 2),
        }
        self.data: dict[str, Any] = {"run": f"{began:%Y-%m-%d %H:%M:%S} UTC", "commit": _commit(), "machine": machine}

    def save(self, **figures: Any) -> Path:
        self.data.update(figures)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps(self.data, indent=1) + "\n")
        return draft.replace(self.path)
