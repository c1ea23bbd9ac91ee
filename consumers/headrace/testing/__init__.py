"""Run workflows on the real engine with no services."""

from headrace.testing.kit import DeadLetter, Kit
from headrace.testing.replay import NonDeterminism
from headrace.testing.virtual_loop import Stalled

__all__ = ["DeadLetter", "Kit", "NonDeterminism", "Stalled"]
