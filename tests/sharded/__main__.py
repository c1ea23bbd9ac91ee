import os
import subprocess
import sys

from headrace.stack.native import throwaway_stack
from tests.support.processes import ROOT
from tests.support.services import FAILPOINTS

SUITE = ("tests/contracts", "tests/integration")


def main(arguments):
    names_tests = any((ROOT / argument.partition("::")[0]).exists() for argument in arguments)
    command = [sys.executable, "-m", "pytest", "-p", "tests.sharded.plugin", "-m", "not slow", *arguments]
    with throwaway_stack(shards=2, mongo_arguments=FAILPOINTS) as stack:
        variables = {**os.environ, **stack.addresses.environment()}
        return subprocess.run(command if names_tests else [*command, *SUITE], env=variables, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
