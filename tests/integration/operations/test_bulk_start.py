import io
import subprocess

import pytest

from headrace.model.errors import BadInput
from headrace.operations.bulk_start import BulkStart
from tests.support.processes import HEADRACE, environment, run_cli
from tests.support.waiting import wait_for


def ids(text, **options):
    return [each.key for each in BulkStart("echo", "w", "WorkFlow-Batch", **options).records(io.StringIO(text))]


def test_ids_follow_the_content():
    first = ids('{"a":1}\n{"a":1}\n')
    assert len(set(first)) == 2
    assert ids('\n{ "a": 1 }\n \n{"a":1}\n3')[:2] == first
    assert not set(first) & {*ids('{"a":2}\n{"a":1}\n'), *ids('{"a":1}\n{"a":1}\n', name="again")}
    assert ids('{"id":"x"}\n{"id":17}', id_field="id") == [b"x", b"17"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not one JSON value"),
        ('{"id":"a"} {"id":"b"}', "not one JSON value"),
        ('{"ID":"a"}', "no field `id`, only: ID"),
        ('{"id":null}', "text or a whole number"),
        ('{"id":""}', "not empty"),
        ("[1]", "not an object"),
        pytest.param("[" * 200, "nesting limit", id="deep"),
        pytest.param('"' + "x" * 1_000_000, "900 KB", id="large"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(BadInput, match=f"line 3: .*{cause}"):
        ids(f'{{"id":"fine"}}\n\n{line}\n', id_field="id")


def test_a_file_starts_each_line_once_however_it_was_saved(command, workspace, tmp_path):
    file = tmp_path / "inputs.jsonl"
    start = ("start", "echo", "--from", file, "-w", workspace, "--wait", "--json")
    file.write_bytes(b'"first"\n"\xff"\n')
    assert "line 2: the input is not UTF-8" in command(*start, check=False).stderr
    for content in ('"é"\n1\n1\n', '\ufeff"é"\r\n\r\n1\r\n1'):
        file.write_bytes(content.encode())
        assert command(*start).json() == {"sent": 3, "statuses": {"COMPLETED": 3}}
    runs = command("runs", "list", "-w", workspace, "--json").json()
    assert [run["lane"] for run in runs] == ["WorkFlow-Batch"] * 3


def test_waiting_ends_with_counts_by_status(shared, workspace):
    shared.ledger.open_gate(workspace)
    lines = f'"{workspace}"\n"shut"\n"{workspace}"\n'
    arguments = ("start", "breaks", "--from", "-", "-w", workspace, "--wait", "--json")
    done = run_cli(*arguments, settings=shared.settings, input=lines, check=False)
    assert (done.returncode, done.json()["statuses"]) == (1, {"COMPLETED": 2, "FAILED": 1})


def test_a_pipe_is_sent_as_it_comes_up_to_a_bad_line(shared, client, workspace):
    arguments = [*HEADRACE, "start", "echo", "--from", "-", "--id-field", "id", "-w", workspace]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=environment(shared.settings), **pipes) as process:
        process.stdin.write('{"id":"early"}\n')
        process.stdin.flush()
        wait_for(lambda: client.run("early", workspace=workspace).describe().status.finished)
        _, errors = process.communicate('{"id":"late"}\nnot json\n', timeout=60)
    assert process.returncode == 1
    assert "Stopped after 2 starts" in errors
    assert "line 3" in errors
    assert client.run("late", workspace=workspace).result(30) == {"id": "late"}


def test_a_csv_file_is_checked_whole_and_starts_each_row_once(shared, command, client, workspace, tmp_path):
    file = tmp_path / "Orders.CSV"
    start = ("start", "echo", "--from", file, "-w", workspace, "--wait", "--json")
    table = "sku;name\r\n007;é\r\n010;\r\n"
    for content, flags, message in (
        (table.encode("cp1252"), (), "line 2: the input is not UTF-8; save it as UTF-8, or give its --encoding"),
        (table.encode("utf-16"), (), "--encoding"),
        (table.encode("utf-16-le"), (), "--encoding"),
        (table.encode(), ("--encoding", "utf-16"), "is not UTF-16"),
        (table.encode(), ("--encoding", "ansi-ish"), "--encoding: ansi-ish is not known"),
        (table.encode(), ("--format", "jsonl"), "--format csv"),
        (b"PK\x03\x04\x14\x00", (), "save the sheet as CSV"),
        (b"a,b\n" + b"1,2\n" * 6000 + b"3\n", (), "Nothing was sent"),
    ):
        file.write_bytes(content)
        assert message in command(*start, *flags, check=False).stderr
    for saved, flags in (("utf-8-sig", ()), ("cp1252", ("--encoding", "cp1252")), ("utf-16", ("--encoding", "utf-16"))):
        file.write_bytes(table.encode(saved))
        assert command(*start, *flags).json() == {"sent": 2, "statuses": {"COMPLETED": 2}}
    piped = run_cli(
        "start", "echo", "--from", "-", "--format", "csv", *start[4:], settings=shared.settings, input=table
    )
    assert "2 rows under the header on line 1: sku, name" in piped.stderr
    runs = command("runs", "list", "-w", workspace, "--json").json()
    results = [client.run(run_id, workspace=workspace).result(30) for run_id in sorted(run["run_id"] for run in runs)]
    assert results == [{"sku": "007", "name": "é"}, {"sku": "010", "name": ""}]


def test_it_says_how_long_the_limits_will_take(command, client, workspace, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text("n\n" + "1\n" * 12)

    def said(name, *flags):
        client.limits.set(workspace + name, soft="2/h", hard="5/d")
        return command("start", "echo", "--from", file, "-w", workspace + name, *flags).stderr

    batch, button = said("a"), said("b", "--lane", "button")
    assert "soft limit of 2/h lets 12 new runs begin within about 5 hours" in batch
    assert "hard limit" not in batch
    assert "soft limit" not in button
    assert "hard limit of 5/d has room for 5 more runs" in button
    for name in "ab":
        client.workflows.purge("echo", workspace=workspace + name)
