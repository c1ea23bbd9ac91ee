import json

import pytest

from headrace import RunFailed, Status
from headrace.client.runs import RunFilter
from headrace.model.errors import BadInput
from tests.support.waiting import wait_for

HOSTILE = "[bold red]x[/] \x1b[2J\r\n\u202e/%"


def wait_status(run, status):
    wait_for(lambda: run.describe().status is status, what=lambda: f"{status}, not {run.describe()}")


def test_show_tells_steps_children_mail_and_the_wait(client, command, workspace):
    run = client.start("family", 21, workspace=workspace, run_id="a")
    run.signal("unasked", 1, id="s-1")

    def shown():
        return command("runs", "show", "a", "-w", workspace, "--json").json()

    wait_for(lambda: "go" in (run.describe().waiting_for or ""))
    detail = shown()
    assert (detail["status"], detail["input"], detail["result"]) == ("WAITING", 21, None)
    calls = [(span["kind"], span["name"], span["status"]) for span in detail["timeline"] if span["call"]]
    assert calls == [("step", "double", "completed"), ("child", "echo", "completed"), ("timer", "timer", "completed")]
    assert all(span["started"] <= span["ended"] for span in detail["timeline"])
    assert [(child["workflow"], child["status"]) for child in detail["children"]] == [("echo", "COMPLETED")]
    # A workflow's signals leave the inbox for the journal when they come, whether or not it waits for them.
    wait_for(lambda: ("signal", "unasked") in [(span["kind"], span["name"]) for span in shown()["timeline"]])
    wait_for(lambda: shown()["unread"] == [])

    command("signal", "a", "go", "true", "-w", workspace)
    assert run.result(30) == shown()["result"] == 42
    assert "double" in command("runs", "show", "a", "-w", workspace).stdout


def test_the_timeline_keeps_each_failed_attempt_across_a_retry(shared, client, command, workspace):
    run = client.start("breaks", workspace, workspace=workspace, run_id="a")
    wait_status(run, Status.FAILED)
    shared.ledger.open_gate(workspace)
    command("runs", "retry", "a", "-w", workspace)
    assert run.result(30) == "through"
    spans = command("runs", "show", "a", "-w", workspace, "--json").json()["timeline"]
    step, retry = (span for span in spans if span["kind"] != "queued")
    assert (step["status"], step["attempts"], retry["kind"]) == ("completed", 3, "retry")
    assert [(each["attempt"], each["error"]["type"]) for each in step["failures"]] == [
        (n, "ValueError") for n in (1, 2)
    ]
    assert "only a FAILED run" in command("runs", "retry", "a", "-w", workspace, check=False).stderr


def test_a_long_journal_is_shown_by_its_end(client, on, workspace):
    assert client.start("count_up", 1500, workspace=workspace, run_id="a").result(60) == 1500
    detail = on.call(on.runs.show("a", workspace=workspace))
    assert detail.truncated
    assert detail.result == 1500
    assert 900 < len(detail.timeline) <= 1000


def test_pages_hold_every_match_once_newest_first(client, on, workspace):
    ids = [f"r{index}" for index in range(7)]
    for run_id in ids:
        run = client.start("breaks" if run_id in ("r1", "r4") else "echo", "shut", workspace=workspace, run_id=run_id)
        wait_for(lambda run=run: run.describe().status.finished)

    def listed(**filters):
        found, cursor = [], None
        while True:
            page = on.call(on.runs.list(RunFilter(workspace, **filters), limit=2, cursor=cursor))
            found += [run.run_id for run in page.items]
            if (cursor := page.cursor) is None:
                return found

    assert listed() == ids[::-1]
    assert listed(workflow="breaks") == listed(statuses=[Status.FAILED]) == listed(error_code="STEP_FAILED")
    assert listed(workflow="breaks") == ["r4", "r1"]
    assert listed(since=client.run("r5", workspace=workspace).describe().created) == ["r6", "r5"]
    assert listed(error_code="STEP_FAILED", statuses=[Status.WAITING]) == []
    assert on.call(on.runs.list(limit=1)).items[0].run_id == "r6"
    with pytest.raises(BadInput, match="cursor"):
        on.call(on.runs.list(cursor="é"))


def test_cancel_and_retry_by_filter_count_first_and_spare_the_rest(shared, client, command, workspace):
    waiting = client.start_many("tidy", [None] * 3, workspace=workspace)
    failed = client.start_many("breaks", [workspace] * 2, workspace=workspace)
    elsewhere = client.start("tidy", workspace=f"{workspace}-other")
    for run in [*waiting, elsewhere]:
        wait_status(run, Status.WAITING)
    for run in failed:
        wait_status(run, Status.FAILED)

    assert "give a run's id" in command("runs", "cancel", check=False).stderr
    assert command("runs", "cancel", "-w", workspace, "--dry-run", "--json").json() == {"matched": 3}
    command("runs", "cancel", waiting[0].id, "-w", workspace, "--force")
    wait_status(waiting[0], Status.CANCELLED)
    assert command("runs", "cancel", "-w", workspace, "--workflow", "tidy", "--json").json()["done"] == 2
    for run in waiting:
        wait_status(run, Status.CANCELLED)
    assert [shared.ledger.count("cleaned", run_id=run.id) for run in waiting] == [0, 1, 1]
    assert elsewhere.describe().status is Status.WAITING

    shared.ledger.open_gate(workspace)
    assert command("runs", "retry", "-w", workspace, "--code", "step_failed", "--json").json()["done"] == 2
    assert [run.result(30) for run in failed] == ["through"] * 2


def test_start_waits_for_a_result_or_a_failure(command, workspace):
    value = {"big": 2**63, "$a.b": "\x00🙂"}
    assert command("start", "echo", "--input", json.dumps(value), "-w", workspace, "--wait").json() == value
    assert command("start", "echo", "--id", "mine", "--lane", "button", "-w", workspace).stdout == "mine\n"
    failed = command("start", "breaks", "--input", '"shut"', "-w", workspace, "--wait", "--json", check=False)
    assert (failed.returncode, failed.json()["status"], failed.json()["error"]["code"]) == (1, "FAILED", "STEP_FAILED")
    assert "--input is not one JSON value" in command("start", "echo", "--input", "{a}", check=False).stderr
    assert "has no run typo" in command("runs", "show", "typo", check=False).stderr


def test_update_and_query_print_their_answers(client, command, workspace):
    client.start("Tally", workspace=workspace, run_id="t")
    for _ in range(2):
        assert command("update", "t", "add", "5", "--id", "once", "-w", workspace).json() == 5
    rejected = command("update", "-w", workspace, "t", "add", "--", "-1", check=False)
    assert (rejected.returncode, rejected.stderr) == (1, "no going back")
    assert command("query", "t", "current", "-w", workspace).json() == 5


def test_markup_and_control_characters_stay_text(client, command):
    run = client.start("breaks", HOSTILE, workspace=HOSTILE, run_id=HOSTILE)
    with pytest.raises(RunFailed):
        run.result(30)
    run.signal(HOSTILE, HOSTILE)
    wait_for(lambda: command("dead-letters", "list", "-w", HOSTILE, "--json").json())
    for args in (
        ("runs", "list"),
        ("runs", "show", HOSTILE),
        ("dead-letters", "list"),
        ("limits", "show"),
        ("locks", "set", HOSTILE, HOSTILE),
        ("locks", "list"),
        ("workflows", "slow", HOSTILE),
        ("workflows", "list"),
    ):
        done = command(*args, "-w", HOSTILE)
        assert r"[bold red]x[/] \x1b[2J\r\n\u202e/%" in done.stdout, args
        assert not set(done.stdout + done.stderr) & set("\x1b\r\u202e"), args
    assert command("runs", "list", "-w", HOSTILE, "--json").json()[0]["run_id"] == HOSTILE


def test_commands_find_and_change_runs_by_tag(shared, client, command, workspace, tmp_path):
    amy, there = ("--tag", f"customer={workspace}=amy"), ("-w", workspace)
    (tmp_path / "gates").write_text(f'"{workspace}"\n' * 2)
    command("start", "breaks", "--from", tmp_path / "gates", "--wait", *amy, *there, check=False)
    command("start", "tidy", "--id", f"{workspace}-t", "--tag", "region:eu", *amy, *there)
    spared = client.start("tidy", workspace=workspace, tags={"customer": "bob"})
    for run in (spared, tidy := client.run(f"{workspace}-t", workspace=workspace)):
        wait_status(run, Status.WAITING)

    assert command("runs", "count", *amy).stdout == "3\n"
    [found] = command("runs", "list", *amy, "--tag", "region=eu", "--json").json()
    assert found["tags"] == {"customer": f"{workspace}=amy", "region": "eu"}
    assert command("runs", "list", "--id", tidy.id, "--json").json() == [found]
    assert "like customer=amy" in command("runs", "cancel", "--tag", "customer", check=False).stderr
    assert "two values" in command("runs", "list", "--tag", "a=1", "--tag", "a=2", check=False).stderr
    assert "white space around it" in command("runs", "list", "-w", f"{workspace} ").stderr

    shared.ledger.open_gate(workspace)
    assert command("runs", "restart", *amy, "--json").json()["done"] == 2
    wait_for(lambda: client.runs.count(workspace=workspace, status="completed") == 2)
    assert command("runs", "restart", *amy, "--status", "failed", "--json").json()["skipped"] == 2
    assert command("runs", "retry", *amy, "--json").json()["done"] == 2
    assert command("runs", "cancel", *amy, "--workflow", "tidy", "--json").json()["done"] == 1
    wait_status(tidy, Status.CANCELLED)
    assert spared.describe().status is Status.WAITING


def test_one_run_is_restarted_with_another_input(client, command, workspace):
    client.start("echo", 1, workspace=workspace, run_id="a").result(30)
    assert command("runs", "restart", "a", "--input", "2", "--run-id", "b", "-w", workspace).stdout == "b\n"
    assert client.run("b", workspace=workspace).result(30) == 2
    assert "for one run" in command("runs", "restart", "--input", "2", "-w", workspace, check=False).stderr
