"""Merges settings from a file, the environment and overrides, and remembers where each came from.

No message here repeats a value: any of them may be a password.
"""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from headrace.model.errors import ConfigError
from headrace.model.notices import warn_once

CONFIG_VARIABLE = "HEADRACE_CONFIG"
# Per role, the setting for its step threads, and another environment variable that sets it.
THREAD_SETTINGS = {
    "consumer": ("threads", "ENV_WORKFLOW_CONSUMER_THREADS"),
    "router": ("router_threads", "ENV_WORKFLOW_ROUTER_CONSUMER_THREADS"),
}
_NOT_SETTINGS = re.compile(r"home|config|app|url|api_key|(test|bench|demo|internal)_.*")
# Kubernetes describes a Service named headrace-metrics as HEADRACE_METRICS_PORT=tcp://10.0.0.1:9464.
_SERVICE_LINK = re.compile(r"(tcp|udp)://\S+:\d+")
_OPTIONS = "kafka.options"
_PARTITIONS = "partitions"
_MAX_DEPTH = 10
_LOGGER = "headrace.settings"


def nearest(word: str, choices: Iterable[str]) -> str:
    """A clause that suggests the choice most like `word`, or nothing."""
    by_spelling = {
        spelling.lower(): choice for choice in choices for spelling in (choice, re.split(r"\.|__", choice)[-1])
    }
    matches = difflib.get_close_matches(word.lower(), by_spelling, n=1)
    return f"; did you mean {by_spelling[matches[0]]}?" if matches else ""


def setting_names(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{inner}" for inner in setting_names(field.annotation))
        else:
            yield name


class SettingSources:
    """Settings by dotted name. Each source that is added beats the earlier ones."""

    def __init__(self, model: type[BaseSettings]) -> None:
        self._model = model
        self._names = list(setting_names(model))
        self._sections = {name.split(".")[0] for name in self._names if "." in name}
        self._values: dict[str, object] = {}
        self._origins: dict[str, str] = {}

    def add(self, values: Mapping[str, object], origin: str) -> None:
        given: dict[str, object] = {}
        for name, value in self._flatten("", values, origin):
            if name in given:
                raise ConfigError(f"Setting {_label(name, origin)} is given twice")
            given[name] = value
        if _PARTITIONS in given:  # One number is for every topic, whatever a weaker source said of some.
            self._values = {name: value for name, value in self._values.items() if not _within(name, _PARTITIONS)}
        for name, value in given.items():
            key = f"{_PARTITIONS}.default" if name == _PARTITIONS else name
            self._values[key], self._origins[key] = value, origin

    def add_file(self, path: Path) -> None:
        from headrace.model.config_file import read_config  # Most commands have no file, and YAML is slow to import.

        self.add(read_config(path), str(path))

    def add_environment(self) -> None:
        source = EnvSettingsSource(self._model)
        prefix = source.env_prefix.lower()
        for name, variable in THREAD_SETTINGS.values():
            self.add({name: source.env_vars.get(variable.lower()) or None}, variable)
        for variable, value in sorted(source.env_vars.items()):
            key = variable.removeprefix(prefix)
            if key == variable or value is None or _NOT_SETTINGS.fullmatch(key):
                continue
            name = key.replace("__", ".")
            if name.startswith(f"{_OPTIONS}."):
                name = name.replace("_", ".")  # A shell allows no dot in a variable's name.
            if not (self._knows(name) or name in self._sections):
                spellings = ((prefix + known.replace(".", "__")).upper() for known in self._names)
                warn_once(f"Ignoring {variable.upper()}, which is not a setting{nearest(variable, spellings)}", _LOGGER)
            elif key.endswith("_port") and _SERVICE_LINK.fullmatch(value):
                warn_once(f"Ignoring {variable.upper()}, which holds the address of a Kubernetes Service", _LOGGER)
            elif value or name == "kafka.topic_prefix":
                self.add({name: self._decode(name, value, variable.upper())}, variable.upper())

    def merged(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for name, value in self._values.items():
            *parents, leaf = name.split(".", 2 if _within(name, _OPTIONS) else 1)
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = value
        if list(tree.get(_PARTITIONS, ())) == ["default"]:
            tree[_PARTITIONS] = tree[_PARTITIONS]["default"]
        return tree

    def explain(self, error: ValidationError) -> str:
        problems: dict[str, str] = {}
        mapped = isinstance(self.merged().get(_PARTITIONS), dict)
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            if path[0] == _PARTITIONS and len(path) > 1:  # Each side of the union complains; one of them applies.
                if mapped != path[1].startswith("dict"):
                    continue
                del path[1]
            name = ".".join(path[:3])
            origins = dict.fromkeys(self._origins[key] for key in self._values if _within(key, name))
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            problems.setdefault(_label(name, ", ".join(filter(None, origins))), reason)
        return "; ".join(f"Setting {label}: {reason}" for label, reason in problems.items())

    def _knows(self, name: str) -> bool:
        return name in self._names or _within(name, _OPTIONS) or _within(name, _PARTITIONS)

    def _decode(self, name: str, text: str, variable: str) -> object:
        if name in (_OPTIONS, _PARTITIONS, *self._sections) and text.lstrip().startswith("{"):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise ConfigError(f"Setting {_label(name, variable)} is not valid JSON") from None
        return text

    def _flatten(self, parent: str, values: Mapping[Any, object], origin: str) -> Iterator[tuple[str, object]]:
        for key, value in values.items():
            name = parent + str(key).strip().lower().replace("__", ".")
            if _within(name, _PARTITIONS):
                name = name.replace("_", "-")
            if isinstance(value, BaseModel):
                value = value.model_dump(exclude_unset=True)
            if not (self._knows(name) or name in self._sections):
                hint = nearest(name, [*self._names, *self._sections])
                raise ConfigError(f"Unknown setting {_label(name, origin)}{hint}")
            if name.count(".") > _MAX_DEPTH:
                raise ConfigError(f"Setting {_label(name, origin)} is nested more than {_MAX_DEPTH} deep")
            if isinstance(value, Mapping) and (name in (_PARTITIONS, *self._sections) or _within(name, _OPTIONS)):
                yield from self._flatten(f"{name}.", value, origin)
            elif value is not None and name in (_OPTIONS, *self._sections):
                raise ConfigError(f"Setting {_label(name, origin)} should be a mapping of names to values")
            elif value is not None:
                yield name, value


def _within(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.")


def _label(name: str, origin: str) -> str:
    return f"{name} (in {origin})" if origin else name
