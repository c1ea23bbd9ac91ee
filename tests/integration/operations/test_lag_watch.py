"""`headrace lag --watch` follows a backlog until Ctrl-C."""

import json
import signal
import subprocess

import headrace
from tests.support.processes import HEADRACE, environment


def test_it_shows_new_lag_and_ends_without_a_traceback(settings):
    command = [*HEADRACE, "lag", "--watch", "--json", "--interval", "200ms"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with headrace.Client(settings) as client:
        client.start("unserved")
        with subprocess.Popen(command, env=environment(settings), **pipes) as watch:
            totals = (sum(row["lag"] for row in json.loads(line)) for line in watch.stdout)
            try:
                assert next(totals) == 1
                client.start_many("unserved", range(4))
                assert 5 in totals
            finally:
                watch.send_signal(signal.SIGINT)
            assert "Traceback" not in watch.communicate()[1]
    assert watch.returncode == 130
