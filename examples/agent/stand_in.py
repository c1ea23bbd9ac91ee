"""A stand-in for a language model. Like a real one, it is slow, and does not say the same thing twice."""

import asyncio
from collections.abc import AsyncIterator

# Each sentence has several wordings.
PLAN = [
    ("I have looked into your order.", "I have found your order."),
    (
        "The teapot was broken on its way, so you should have your money back.",
        "Since the teapot arrived in pieces, I propose a refund.",
    ),
    ("A person has to approve that.", "That needs a person's approval."),
]
APPROVED = [("It is approved, and the refund is on its way.",)]
DECLINED = [("It was not approved, so nothing has changed.",)]
_WORD_SECONDS = 0.08


async def generate(script: list[tuple[str, ...]], *, after: str, seed: int) -> AsyncIterator[str]:
    """Yield the words that follow the whole sentences in `after`."""
    for wordings in script[after.count(".") :]:
        for word in wordings[seed % len(wordings)].split():
            await asyncio.sleep(_WORD_SECONDS)
            yield f"{word} "
