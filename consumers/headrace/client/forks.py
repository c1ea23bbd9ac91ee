"""What a forked child does with the clients that it has inherited."""

import ctypes
import os
from typing import Protocol
from weakref import WeakSet


class Inherited(Protocol):
    def start_afresh(self) -> object:
        """Forget the parent's threads and connections, and return them."""


_living: WeakSet[Inherited] = WeakSet()
start_afresh_after_fork = _living.add


def _after_fork() -> None:
    for each in list(_living):
        # They must never be finalized, not even at exit: that would wait for threads which the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each.start_afresh()))


os.register_at_fork(after_in_child=_after_fork)
