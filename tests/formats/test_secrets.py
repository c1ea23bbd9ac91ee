"""The fixture's secret on a real worker, with the command and the routes that change it."""

import pytest

from headrace import Client, RunFailed
from tests.formats import fixture
from tests.formats.secret_forms import VALUE
from tests.integration.fairness.tenant import PATIENT
from tests.integration.web.conftest import make_key
from tests.support.http_servers import http_server
from tests.support.processes import changed, run_cli
from tests.support.web import serving

HERE = {"workspace": fixture.WORKSPACE}
PATH = f"/workspaces/{fixture.WORKSPACE}/secrets"


def test_a_stored_secret_is_sent_replaced_and_deleted(fleet):
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-secrets.jsonl"))
    settings = changed(fleet.settings, encryption=fixture.KEYS)
    allowed = {"flows__allow_networks": "127.0.0.1", "log_level": "debug"}
    worker = fleet.start(fixture.APP, ready=False, encryption=fixture.KEYS, **allowed, **PATIENT)
    keys = [make_key(settings, **HERE, manage=True), make_key(settings, **HERE), make_key(settings, "b", manage=True)]
    with (
        http_server(lambda request: request.reply(body=request.headers["x-key"].encode())) as echo,
        serving(settings, fleet.directory) as server,
        server.client(keys[0]) as api,
        Client(settings) as client,
    ):
        worker.wait_ready()
        request = {"url": f"http://127.0.0.1:{echo.port}", "headers": {"X-Key": "${{ secrets.billing }}"}}
        flow = {"name": "echo", "steps": [{"id": "it", "http": request}], "result": "${{ steps.it.text }}"}
        client.flows.publish(flow, **HERE)

        def sent():
            assert client.start("echo", **HERE).result(90) == "[secret]"
            return echo.seen[-1][1]["x-key"]

        assert sent() == VALUE
        command = ("secrets", "set", "billing", "--host", "127.0.0.1", "-w", fixture.WORKSPACE)
        run_cli(*command, settings=settings, encryption=fixture.KEYS, input="\ufefffrom-a-file\r\n")
        assert sent() == "from-a-file"

        body = {"value": "from-the-api", "hosts": ["127.0.0.1"]}
        for key in keys[1:]:
            with server.client(key) as other:
                answers = other.get(PATH), other.put(f"{PATH}/billing", json=body), other.delete(f"{PATH}/billing")
                assert [each.status_code for each in answers] == [403] * 3
        assert api.put(f"{PATH}/billing", json=body | {"hosts": []}).status_code == 422
        stored = api.put(f"{PATH}/billing", json=body).json()
        assert (list(stored), api.get(PATH).json()["items"]) == (["name", "hosts", "changed"], [stored])
        assert sent() == "from-the-api"

        assert [api.delete(f"{PATH}/billing").status_code for _ in range(2)] == [204, 404]
        with pytest.raises(RunFailed, match="no secret named billing"):
            sent()
        assert [
            each for each in (VALUE, "from-a-file", "from-the-api") if each in worker.log + server.process.log
        ] == []
