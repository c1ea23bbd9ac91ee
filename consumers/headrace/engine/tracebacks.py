"""Tracebacks as text to store: users' frames with their files and lines, the causes, and never a local variable."""

from collections.abc import Iterable
from contextlib import suppress
from traceback import FrameSummary, StackSummary, TracebackException
from types import FrameType

MAX_CHARACTERS = 8000
# Of one frame or message, and of one exception's frames.
_PART_CHARACTERS = 1000
_FRAMES = 40
_OURS = __file__.rpartition("engine")[0]


def traceback_of(error: BaseException) -> str:
    """It is empty if the exception is too odd to be shown."""
    with suppress(BaseException):
        summary = TracebackException(type(error), error, error.__traceback__, limit=-_FRAMES, compact=True)
        pending = [summary]
        for each in pending:
            each.stack = _users_frames(each.stack)
            pending += filter(None, (each.__cause__, each.__context__, *(each.exceptions or ())))
        return _text(summary.format())
    return ""


def stack_of(frames: Iterable[FrameType], last_line: str) -> str:
    """Where code is that has not raised, given its frames from the outermost."""
    stack = StackSummary.extract(((frame, frame.f_lineno) for frame in frames), limit=-_FRAMES)
    return _text(["Traceback (most recent call last):\n", *_users_frames(stack).format(), last_line])


def chained(cause: str, between: str, effect: str) -> str:
    return _cut(f"{cause}\n\n{between}\n\n{effect}", MAX_CHARACTERS) if cause else effect


def _users_frames(stack: StackSummary) -> StackSummary:
    # Made anew with no columns, since marking those takes a parse of each line.
    return StackSummary.from_list(
        [FrameSummary(each.filename, each.lineno, each.name) for each in stack if not each.filename.startswith(_OURS)]
    )


def _text(parts: Iterable[str]) -> str:
    text = "".join(_cut(part, _PART_CHARACTERS) for part in parts)
    return _cut(text.rstrip(), MAX_CHARACTERS).encode(errors="replace").decode()


def _cut(text: str, most: int) -> str:
    """The middle goes, since the first cause and the last effect say the most."""
    gap = "\n  ... (cut) ...\n"
    half = (most - len(gap)) // 2
    return text if len(text) <= most else f"{text[:half]}{gap}{text[-half:]}"
