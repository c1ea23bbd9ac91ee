"""Decoding documents that may have been edited by hand, or written by a newer Headrace."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from headrace.model.encrypted import KeyMissing
from headrace.model.errors import Refused
from headrace.store.database import Document
from headrace.store.schema import from_document
from headrace.store.unreadable import report_unreadable

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
# It raises ValueError for a value of the right type that makes no sense.
Check = Callable[[_Struct], object]


def decode(collection: str, document: Document, kind: type[_Struct], check: Check[_Struct] | None = None) -> _Struct:
    """Decode a document that was asked for by name. Raises Refused if it cannot be read."""
    try:
        value = from_document(document, kind)
        if check is not None:
            check(value)
    except (msgspec.ValidationError, TypeError, ValueError):
        # The error's own text may quote the document.
        raise Refused(f"{document['_id']} in `{collection}` cannot be decoded; repair or delete it") from None
    return value


def readable(
    collection: str, documents: Iterable[Document], kind: type[_Struct], check: Check[_Struct] | None = None
) -> list[_Struct]:
    """Decode the documents that can be read. The others are reported and left out."""
    values = []
    for document in documents:
        try:
            values.append(decode(collection, document, kind, check))
        except (Refused, KeyMissing):
            report_unreadable(collection, document["_id"])
    return values
