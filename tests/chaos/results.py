"""What the chaos and soak commands share: where they save, and how they are interrupted."""

import json
import os
import platform
import signal
import sys
import time
from pathlib import Path

import psutil

from headrace.stack.install import KAFKA_VERSION, MONGODB_VERSION

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def new_directory(given, kind):
    directory = (given or Path(__file__).with_name("results") / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    if directory.exists() and any(directory.iterdir()):
        sys.exit(f"{directory} is not empty: name a new directory")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def save(file, value):
    file.write_text(json.dumps(value, indent=2, default=repr) + "\n")


def machine():
    return {
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "kafka": KAFKA_VERSION,
        "mongodb": MONGODB_VERSION,
    }


def run_command(main):
    """The first Ctrl-C or SIGTERM unwinds it, and later ones cannot cut the clean-up short."""

    def interrupt(*_):
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        print("Stopping the replicas and servers", file=sys.stderr, flush=True)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        # Under nohup a hang-up is to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        sys.exit(0 if main() else 1)
    except KeyboardInterrupt:
        sys.exit(130)
