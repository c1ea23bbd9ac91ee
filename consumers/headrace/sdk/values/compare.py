"""Whether a value has come back equal, and of the same types throughout."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from headrace.sdk.values.fields import values_of
from headrace.sdk.values.hints import is_record
from headrace.sdk.values.scalars import SECRETS, zone_of

_SCALARS = frozenset((str, int, bool, type(None)))
_SAMPLE = 500


def difference(sent: Any, back: Any, *, with_unset: bool = True, quick: bool = False) -> str | None:
    """The path to the first part that differs, which names no data, or None.

    `with_unset` counts it as a difference if a model no longer knows which of its fields were left at their defaults.
    If `quick`, a long list that is equal has only some of its items' types compared.
    """
    kind = type(sent)
    if kind is not type(back):
        return ""
    if kind in _SCALARS:
        return None if sent == back else ""
    if quick and kind is list and len(sent) > 2 * _SAMPLE and sent == back:
        sent, back = sent[:: len(sent) // _SAMPLE], back[:: len(back) // _SAMPLE]
    if (parts := _parts(sent)) is None:
        return None if _are_equal(sent, back) else ""
    others = _parts(back) or []
    for (path, a), (other_path, b) in zip(parts, others, strict=False):
        if (inner := difference(a, b, with_unset=with_unset, quick=quick) if path == other_path else "") is not None:
            return path + inner
    unset_differs = with_unset and getattr(sent, "model_fields_set", None) != getattr(back, "model_fields_set", None)
    return "" if len(parts) != len(others) or unset_differs else None


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, SECRETS):
        return [("", value.get_secret_value())]
    if is_record(type(value)):
        private = getattr(value, "__pydantic_private__", None) or {}
        named = [*((field.name, item) for field, item in values_of(value)), *private.items()]
        return [(f".{name}", item) for name, item in named]
    if isinstance(value, Mapping):
        return [("[...]", each) for pair in value.items() for each in pair]
    return [("[...]", each) for each in value] if isinstance(value, list | tuple | deque) else None


def _are_equal(sent: Any, back: Any) -> bool:
    if isinstance(sent, set | frozenset):
        return bool(sent == back) and _kinds(sent) == _kinds(back)
    # NaN is not equal to itself, and a lazy value cannot be looked at twice.
    same = isinstance(sent, Iterator) or sent == back or (sent != sent and back != back)
    return bool(same) and zone_of(sent) == zone_of(back)


def _kinds(items: Iterable[Any]) -> Counter[type]:
    return Counter(map(type, items))
