import json
import os
import subprocess
import sys

import pytest

from headrace.cli.common import print_object, print_table
from headrace.cli.main import COMMANDS
from tests.support.processes import HEADRACE, environment, run_cli

HOSTILE = "[red]a\x1b[2J\nb\u202e"
ESCAPED = r"[red]a\x1b[2J\nb\u202e"


def test_help_lists_every_command_and_imports_nothing_heavy():
    done = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"pydantic", "pymongo", "confluent_kafka"}
    assert all(f"  {name} " in done.stdout for name in COMMANDS)


@pytest.mark.parametrize("args", [("--config", "absent.yaml", "dev"), ("dev", "--config", "absent.yaml")])
def test_an_error_is_one_line(args, home):
    done = run_cli(*args, env={"HEADRACE_HOME": home}, check=False)
    assert done.returncode == 1
    assert done.stderr == "Error: Cannot read the config file absent.yaml: No such file or directory\n"


def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*HEADRACE, "--version"], stdout=writer, stderr=subprocess.PIPE, env=environment())
    os.close(writer)
    assert done.returncode != 0
    assert done.stderr == b""


def test_tables_keep_text_as_text_and_whole(capsys):
    print_table([{"run": HOSTILE, "lag": 5}, {"run": "x" * 256, "lag": 1000}])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines] == [["RUN", "LAG"], [ESCAPED, "5"], ["x" * 256, "1000"]]
    print_object({"run": HOSTILE})
    assert capsys.readouterr().out == f"run  {ESCAPED}\n"


def test_a_table_in_json_is_a_list_of_objects(capsys):
    print_table([{"RUN": HOSTILE, "LAG": 2**63}], json=True)
    assert json.loads(capsys.readouterr().out) == [{"run": HOSTILE, "lag": 2**63}]
    print_table([], json=True, empty="No runs")
    assert json.loads(capsys.readouterr().out) == []


def logged(log_format):
    program = f"""
import logging, structlog
from headrace.model.logs import configure_logging
from headrace.model.settings import Settings
configure_logging(Settings(log_format={log_format!r}))
structlog.get_logger().debug("hidden")
structlog.get_logger().info("run.failed", run={HOSTILE!r})
logging.getLogger("library").warning("%s", {HOSTILE!r})
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr


def test_logs_are_json_away_from_a_terminal():
    ours, foreign = map(json.loads, logged("auto").splitlines())
    assert (ours["event"], ours["run"], ours["level"]) == ("run.failed", HOSTILE, "info")
    assert (foreign["event"], foreign["logger"]) == (HOSTILE, "library")


def test_console_logs_cannot_be_forged():
    assert [ESCAPED in line for line in logged("console").splitlines()] == [True, True]
