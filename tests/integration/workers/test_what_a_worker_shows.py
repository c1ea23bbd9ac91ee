"""Logs, metrics and resources of one worker."""

from tests.integration.workers.rig import PATIENCE, failure_of
from tests.support import wait_for

SECRET = "card-4111-1111"


def test_the_lifespan_is_entered_once_and_steps_get_what_it_yields(shared):
    for run in shared.client.start_many("resourceful", [None] * 3):
        assert run.result(PATIENCE) == [f"pool-{shared.replica.pid}"] * 2
    assert (shared.ledger.count("opened"), shared.ledger.count("closed")) == (1, 0)


def test_logs_name_workspace_run_step_and_attempt_and_never_a_payload(shared):
    worker = shared.replica
    assert SECRET in failure_of(shared.client.start("leaky", SECRET, workspace="acme", run_id="r\n1")).message
    assert failure_of(shared.client.start("leaky", {SECRET: SECRET})).code == "INVALID_INPUT"
    shared.produce(f'{{"workflow": ["{SECRET}"]}}', SECRET)
    wait_for(lambda: len(worker.events("dead_letter.written")) == 2 and len(worker.events("run.ended")) >= 2)
    for event in ("inside.step", "step.failed"):
        named = [(e["workspace"], e["run"], e["step"], e["attempt"]) for e in worker.events(event)]
        assert named == [("acme", "r\n1", "leak", 1), ("acme", "r\n1", "leak", 2)]
    assert SECRET not in worker.log
    assert len(worker.events()) == len(worker.log.splitlines())


def test_no_message_can_add_a_label_value(shared):
    def series_after(batch):
        names = [f"stranger-{batch}-{number}" for number in range(15)]
        for name in names:
            shared.client.start("quick", workspace=name, run_id=name)
            shared.client.start(name, workspace=name).cancel()
        wait_for(lambda: shared.count(workspace={"$in": names}, ended={"$exists": True}) == 2 * len(names))
        return shared.replica.metrics()

    series_after("a")
    samples = series_after("b")
    assert all(sample.name.startswith("headrace_") for sample in samples)
    assert not [sample for sample in samples if "stranger" in str(sample.labels)]
    wait_for(lambda: shared.replica.metric("headrace_runs_finished_total", workflow="quick", status="COMPLETED") == 30)
    assert shared.replica.metric("headrace_steps_total", step="mark", outcome="ok") == 30
