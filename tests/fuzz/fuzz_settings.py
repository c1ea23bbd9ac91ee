"""Fuzzes config files: any bytes give settings or a ConfigError. It needs `pip install atheris`.

python -m tests.fuzz.fuzz_settings "$(mktemp -d)" config -max_total_time=30
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["headrace", "ruamel"]):
    import headrace.model.config_file  # noqa: F401
    from headrace.model.errors import ConfigError
    from headrace.model.settings import load_settings

if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:

        def check(data):
            Path(file.name).write_bytes(data)
            with suppress(ConfigError):
                load_settings(Path(file.name))

        atheris.Setup(sys.argv, check)
        atheris.Fuzz()
