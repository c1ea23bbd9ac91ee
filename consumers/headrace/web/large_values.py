"""Answers that hold large values. They go out a part at a time, so a slow caller costs little memory."""

from collections.abc import AsyncIterator

from msgspec import Raw
from starlette.responses import Response, StreamingResponse

from headrace.model.errors import Code
from headrace.model.large_values import Reference, missing, reference_of
from headrace.store.large_values import LargeValues
from headrace.web.problems import ProblemError, answer

# No JSON has this byte.
_GAP = b"\0"


class LargeAnswer:
    """Make the answer's values with `value`, in the order of their fields, and then call `response`."""

    def __init__(self, values: LargeValues, key: str) -> None:
        self._values = values
        self._key = key
        self._references: list[Reference] = []

    async def value(self, json: bytes | Raw, types: str, what: str, *, required: bool = True) -> Raw:
        """A large value that is gone is an error if it is `required`, and is otherwise left as its short text."""
        if (reference := reference_of(types)) is None:
            return Raw(json)
        if not await self._values.has(self._key, reference):
            if required:
                raise ProblemError(410, Code.VALUE_MISSING, missing(what).message)
            return Raw(json)
        # A missing key is an error now, and not once the answer has begun.
        await anext(self._values.parts(self._key, reference, 1), None)
        self._references.append(reference)
        return Raw(_GAP.join(reference.around(json)))

    def response(self, body: object) -> Response:
        response = answer(body)
        if not self._references:
            return response
        first, *rest = bytes(response.body).split(_GAP)

        async def parts() -> AsyncIterator[bytes]:
            yield first
            for reference, after in zip(self._references, rest, strict=True):
                async for part in self._values.parts(self._key, reference, 1):
                    yield part
                yield after

        length = len(response.body) + sum(each.size - len(_GAP) for each in self._references)
        return StreamingResponse(parts(), headers={"content-length": str(length)}, media_type=response.media_type)
