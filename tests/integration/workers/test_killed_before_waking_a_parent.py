"""A worker dies after children have ended and before it has let go of them."""

from tests.integration.workers.rig import PATIENCE, once_each
from tests.support import wait_for

CHILDREN = 500


def test_the_parent_resumes_unaided_with_each_result_once(rig):
    worker = rig.worker(restart=True)
    parents = []

    def caught_between():
        if rig.count(workflow="brood", status="COMPLETED") == len(parents):
            parents.append(rig.client.start("brood", CHILDREN))
        worker.freeze()
        owned = {head["_id"] for head in rig.database.runs.find({"workflow": "quick", "status": "RUNNING"}, {})}
        pages = rig.database.journal.find({"entries": {"$exists": True}}) if owned else ()
        ended = {page["_id"].rpartition("/")[0] for page in pages if b'["ended"' in page["entries"]}
        if not (caught := ended & owned):
            worker.thaw()
        return caught

    caught = wait_for(caught_between, PATIENCE, interval=0.01)
    worker.kill()
    for parent in parents:
        assert parent.result(PATIENCE) == list(range(CHILDREN))
    assert rig.executions("gathered") == once_each(parents)
    executions = rig.executions("quick")
    assert len(executions) == CHILDREN * len(parents)
    assert {executions[head["run_id"]] for head in rig.database.runs.find({"_id": {"$in": list(caught)}})} == {1}
