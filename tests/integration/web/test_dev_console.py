import httpx

from headrace.stack.server import free_port, is_free
from tests.support import wait_for
from tests.support.fleet import Worker
from tests.support.processes import HEADRACE, environment


def test_dev_serves_the_console_until_it_stops(settings, tmp_path, home):
    port = free_port([])
    command = [*HEADRACE, "dev", "tests.apps.shop:app", "--port", str(port)]
    dev = Worker(command, environment(settings) | {"HEADRACE_HOME": str(home)}, tmp_path / "dev.log")
    try:
        url = f"http://127.0.0.1:{port}/"
        wait_for(lambda: f"The console is at {url}" in dev.log, what=lambda: dev.log)
        assert "<title>Headrace</title>" in httpx.get(url, timeout=60, trust_env=False).text
        assert dev.terminate() == 0
        assert is_free(port)
    finally:
        dev.kill()
