"""Running `headrace` as a user would, with a test's settings in its environment."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from headrace.model.setting_sources import SettingSources
from headrace.model.settings import Settings
from headrace.stack.versions import KAFKA, MONGODB

ROOT = Path(__file__).parents[2]
HEADRACE = (sys.executable, "-m", "headrace")


def changed(settings, **overrides):
    """A copy with overrides, given as to `load_settings`."""
    layers = SettingSources(Settings)
    layers.add(settings.model_dump(exclude_unset=True), "")
    layers.add(overrides, "")
    return Settings(**layers.merged())


def environment(settings=None, **overrides):
    """This process's environment, with these settings in place of any that it had."""
    ours = ("HEADRACE_", "ENV_WORKFLOW_")
    kept = ("HEADRACE_HOME", KAFKA.variable, MONGODB.variable)
    variables = {k: v for k, v in os.environ.items() if k in kept or not k.startswith(ours)}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    for name, value in changed(settings or Settings(), **overrides).model_dump(exclude_unset=True).items():
        section = isinstance(value, dict) and name != "partitions"
        leaves = {f"{name}__{key}": leaf for key, leaf in value.items()} if section else {name: value}
        for key, leaf in leaves.items():
            variables[f"HEADRACE_{key.upper()}"] = json.dumps(leaf) if isinstance(leaf, dict | tuple) else str(leaf)
    return variables


@dataclass
class Finished:
    returncode: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def run_cli(*args, settings=None, env=None, input="", cwd=ROOT, check=True, timeout=120, **overrides):
    """Run a command to its end, which must be a success unless `check=False`. None in `env` unsets a variable."""
    variables = {**environment(settings, **overrides), **(env or {})}
    done = subprocess.run(
        [*HEADRACE, *map(str, args)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        input=input.encode() if isinstance(input, str) else input,
        cwd=cwd,
        capture_output=True,
        timeout=timeout,
    )
    finished = Finished(done.returncode, done.stdout.decode(), done.stderr.decode())
    assert not (check and done.returncode), f"{args} exited with {done.returncode}:\n{finished.stdout}{finished.stderr}"
    return finished
