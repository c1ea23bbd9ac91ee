"""Flows on a real worker, published over HTTP and by command."""

import pytest

import headrace
from tests.integration.web.conftest import make_key
from tests.support import wait_for
from tests.support.processes import run_cli

YAML = {"content-type": "application/yaml"}
FLOW = "name: twice\nsteps: []\nresult: ${{ input.map(n, n * 2) }}\n"


def test_only_a_managing_key_publishes_and_any_key_starts(server, shop_settings, workspace):
    base = f"/workspaces/{workspace}"
    keys = make_key(shop_settings, workspace), make_key(shop_settings, workspace, manage=True)
    with server.client(keys[0]) as plain, server.client(keys[1]) as manager:

        def result():
            return plain.post(f"{base}/runs?wait=60", json={"workflow": "twice", "input": [1, 2]}).json()["result"]

        assert plain.put(f"{base}/flows/twice", content=FLOW, headers=YAML).status_code == 403
        assert manager.put("/workspaces/acme/flows/twice", content=FLOW, headers=YAML).status_code == 403
        assert "application/yaml" in manager.put(f"{base}/flows/twice", content=FLOW).json()["detail"]
        assert "line 1: name: this must be other" in manager.put(f"{base}/flows/other", content=FLOW, headers=YAML).text
        checked = manager.post(f"{base}/flow-check", content=FLOW + "step: 1", headers=YAML).json()
        assert [each["line"] for each in checked["mistakes"]] == [4]
        assert manager.put(f"{base}/flows/twice", content=FLOW, headers=YAML).json()["version"] == 1
        assert result() == [2, 4]
        assert (
            manager.put(f"{base}/flows/twice", json={"name": "twice", "steps": [], "result": 2}).json()["version"] == 2
        )
        assert result() == 2
        assert manager.post(f"{base}/flows/twice/rollback").json()["version"] == 1
        assert manager.get(f"{base}/flows/twice").json()["shown"]["text"] == FLOW
        assert plain.get(f"{base}/flows/twice").status_code == 403
        assert [each["name"] for each in plain.get(f"{base}/flows").json()["items"]] == ["twice"]
        assert manager.delete(f"{base}/flows/twice").status_code == 204
        assert manager.get(f"{base}/flows/twice").status_code == 404


def test_the_command_names_file_and_line_and_a_cron_follows_its_flow(server, shop_settings, workspace, tmp_path):
    def flows(*arguments):
        return run_cli("flows", *arguments, "--workspace", workspace, settings=shop_settings, check=False)

    (file := tmp_path / "tick.yaml").write_text("name: tick\ntrigger: {cron: '* * * * * *'}\nsteps:\n  - slep: 1\n")
    refused = flows("publish", file)
    assert (refused.returncode, refused.stdout) == (
        1,
        f"{file}:4: steps[0].slep: `slep` is not a key here; did you mean sleep?\n",
    )
    file.write_text(file.read_text().replace("slep", "set"))
    assert flows("publish", file).returncode == 0
    for name, is_doubted in (("tick", False), ("tik", True)):
        resumed = run_cli("workflows", "resume", name, "--workspace", workspace, settings=shop_settings)
        assert ("check the spelling" in resumed.stderr) == is_doubted
    with headrace.Client(shop_settings) as client:
        wait_for(lambda: list(client.runs.list(workspace=workspace, status="COMPLETED")))
        client.flows.disable("tick", workspace=workspace)
        assert not list(client.schedules.list(workspace=workspace))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("size(['aaaaaaaaaa']" + ".map(x, x + x + x + x)" * 15 + "[0])", "too much memory"),
        (
            "[['aaaaaaaaaa']"
            + ".map(x, x + x)" * 21
            + "[0]].map(s, lists.range(9000).filter(i, s.upperAscii().contains('b')))",
            "5 s|memory",
        ),
    ],
    ids=["memory", "time"],
)
def test_a_costly_expression_fails_its_own_run_alone(server, shop_settings, shop_fleet, workspace, expression, words):
    with headrace.Client(shop_settings) as client:
        steps = [{"set": f"${{{{ {expression} }}}}", "continue_on_error": True}]
        client.flows.publish({"name": "costly", "steps": steps}, workspace=workspace)
        client.flows.publish(FLOW, workspace=f"{workspace}-quiet")
        costly = client.start("costly", workspace=workspace)
        assert client.start("twice", [3], workspace=f"{workspace}-quiet").result(60) == [6]
        with pytest.raises(headrace.RunFailed, match=f"LIMIT_EXCEEDED: steps.0..set: .*({words})"):
            costly.result(120)
    assert shop_fleet.workers[0].alive
    assert "costly" not in shop_fleet.workers[0].get("/metrics")[1]
