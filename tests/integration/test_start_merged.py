"""`headrace start --wait` for a workflow whose starts are merged."""

from tests.support.processes import run_cli


def test_waiting_gives_the_outcome_of_the_run_that_took_each_start(fleet, tmp_path):
    fleet.start("tests.apps.imports:app")

    def start(*arguments):
        return run_cli("start", "restock", "--wait", "--json", *arguments, settings=fleet.settings, check=False)

    failed = start("--input", '{"sku": "bad", "count": 1}').json()
    assert failed["status"] == "FAILED"
    assert "no such product" in failed["error"]["message"]
    assert failed["merged_into"] != failed["run_id"]

    file = tmp_path / "stock.csv"
    file.write_text("sku,count\na,1\na,2\nb,\nbad,4\nc,many\n")
    done = start("--from", str(file))
    assert (done.returncode, done.json()) == (1, {"sent": 5, "statuses": {"COMPLETED": 3, "FAILED": 2}})
    assert "has a debounce or batch" in done.stderr
