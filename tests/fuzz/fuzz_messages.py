"""Fuzzes the message parsers. It needs `pip install atheris`; libFuzzer adds to the first directory.

python -m tests.fuzz.fuzz_messages "$(mktemp -d)" topics/examples -max_total_time=30
"""

import sys

import atheris

with atheris.instrument_imports(include=["headrace"]):
    from tests.fuzz.checks import check_message

if __name__ == "__main__":
    atheris.Setup(sys.argv, atheris.instrument_func(check_message))
    atheris.Fuzz()
