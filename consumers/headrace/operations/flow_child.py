"""The process in which flows are tried and replayed. It connects to nothing."""

import os
import resource
import signal
from contextlib import suppress

from headrace.fleet.runtime.pipes import BlockingPipe, limit_memory, parent_socket
from headrace.flows import expressions
from headrace.model.errors import BadInput


def _main() -> None:
    # A signal to the whole process group is the parent's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipe = BlockingPipe(parent_socket())
    memory_mb, cpu_seconds = pipe.read()
    if expressions.can_evaluate():
        expressions.evaluate(["0"], {})
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit_memory(memory_mb)
    pipe.write(None)
    while True:
        work = pipe.read()
        # The kernel ends the process, since an expression cannot be interrupted.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            answer = work()
        except BadInput as error:
            answer = error
        except MemoryError:
            return
        except Exception as error:
            # Its text may quote a payload.
            answer = RuntimeError(type(error).__name__)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.write(answer)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main()
    os._exit(0)
