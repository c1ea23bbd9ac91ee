"""The benchmark of streams gives no figure for an engine whose readers get the wrong chunks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.processes import BenchmarkError
from benchmarks.scenarios._stream_work import cases, chunks_of
from benchmarks.scenarios.streams import sample

FAULTS = {
    "lost": lambda chunks: chunks[:-1],
    "repeated": lambda chunks: [*chunks, chunks[-1]],
    "swapped": lambda chunks: [chunks[1], chunks[0], *chunks[2:]],
    "cut": lambda chunks: [chunks[0][:-1], *chunks[1:]],
}


class InMemory:
    def __init__(self, faulty_stream=None, fault=None):
        self._streams, self._faulty_stream, self._fault = {}, faulty_stream, fault

    def start(self, run_id, stages):
        for stage in stages:
            self._streams[stage.name] = list(chunks_of(stage, lambda name: self.read(run_id, name)))
        return lambda: list(map(len, self._streams.values()))

    def read(self, run_id, name):
        return iter(self._fault(self._streams[name]) if name == self._faulty_stream else self._streams[name])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["small-chunks", "pipeline", "parallel", "fan"])
def test_a_fault_in_the_first_or_last_stream_is_noticed(name, fault):
    case = cases(0.03)[name]
    with ThreadPoolExecutor(2) as readers:
        taken = sample(InMemory(), case, readers)
        assert 0 < taken.first_seconds <= taken.seconds
        for stage in (case.stages[0], case.stages[-1]):
            with pytest.raises(BenchmarkError):
                sample(InMemory(stage.name, FAULTS[fault]), case, readers)
