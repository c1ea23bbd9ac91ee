"""A replay pauses for each large value that it comes to, so only those that the code keeps are in memory together."""

from collections.abc import Generator
from typing import TypeVar

from headrace.model.flows import FlowVersion
from headrace.model.journal import Entry
from headrace.model.large_values import Reference, reference_of, references_of, restored, with_loaded
from headrace.model.payloads import with_types

_Result = TypeVar("_Result")
_Entry = TypeVar("_Entry", bound=Entry)
# Work that yields what it needs, and is sent the value.
Loading = Generator[Reference | FlowVersion, bytes | None, _Result]


def load_entry(entry: _Entry) -> Loading[_Entry]:
    loaded: dict[Reference, bytes | None] = {}
    for reference in references_of(entry):
        loaded[reference] = yield reference
    return with_loaded(entry, loaded) if loaded else entry


def load_value(json: bytes, types: str) -> Loading[bytes]:
    if reference := reference_of(types):
        return with_types(*restored(json, types, {reference: (yield reference)}))
    return with_types(json, types)
