from headrace.model.lag import PartitionLag
from headrace.web.history import LagHistory


def row(partition, committed, end):
    return PartitionLag("WorkFlow", "WorkFlow", "group", partition, committed, end, end - committed, 0, None, None)


def test_throughput_follows_commits_across_rewinds_new_partitions_and_outages():
    history = LagHistory(None)
    history.add(0, [row(0, 0, 30)])
    history.add(2, [row(0, 20, 30), row(1, 500, 504)])
    history.add(4, [row(0, 5, 30), row(1, 504, 504)])
    history.add(6, [])
    [lane] = history.of(None).series
    assert (lane.lag, lane.read_per_second) == ([30, 14, 25, None], [None, 10, 2, None])
    assert {each.name: each.lag for each in history.of("WorkFlow").series} == {
        "0": [30, 10, 25, None],
        "1": [None, 4, 0, None],
    }
