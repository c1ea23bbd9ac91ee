"""The stream benchmarks on Headrace: the app, and its caller."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache

import headrace
from benchmarks.scenarios._stream_work import Stage, chunks_of
from benchmarks.services import namespace, services, worker

PATIENCE_SECONDS = 120
# The widest case has twelve steps at once, and DBOS too gives each a thread.
_THREADS = 32
app = headrace.App()
_client = cache(headrace.Client)


def _read(client: headrace.Client, run_id: str, name: str) -> Iterator[str]:
    return (chunk.value for chunk in client.run(run_id).stream(name, timeout=PATIENCE_SECONDS))


@app.step(retry=headrace.Retry(max_attempts=1))
def perform(stage: Stage) -> int:
    step, count = headrace.current_step(), 0
    out = step.stream(stage.name)
    for chunk in chunks_of(stage, lambda name: _read(_client(), step.run_id, name)):
        out.write(chunk)
        count += 1
    out.close()
    return count


@app.workflow
async def streaming(ctx: headrace.Context, stages: list[Stage]) -> list[int]:
    return list(await ctx.all(*(ctx.step(perform, each) for each in stages)))


class HeadraceStreams:
    def __init__(self, cleanup: ExitStack) -> None:
        space = cleanup.enter_context(namespace(cleanup.enter_context(services())))
        cleanup.enter_context(worker(f"{__name__}:app", space, environment={"HEADRACE_THREADS": str(_THREADS)}))
        self._client = cleanup.enter_context(headrace.Client(**space.settings))
        self.versions = {"mongodb": space.database.client.server_info()["version"]}

    def start(self, run_id: str, stages: list[Stage]) -> Callable[[], object]:
        run = self._client.start(streaming, stages, run_id=run_id)
        return lambda: run.result(PATIENCE_SECONDS)

    def read(self, run_id: str, name: str) -> Iterator[str]:
        return _read(self._client, run_id, name)
