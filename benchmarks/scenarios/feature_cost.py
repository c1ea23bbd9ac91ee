"""What optional features cost of the three-step rate, each beside plain runs."""

import asyncio
import base64
import os
import statistics
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_load import drain, in_turns, limits, sample_sizes
from benchmarks.services import Namespace, namespace, services, worker
from headrace.client.connection import Connection
from headrace.model.encrypted import is_encrypted
from headrace.model.records import Outgoing
from headrace.model.settings import Settings, load_settings

_WORKSPACES = 20
_PLAIN = "plain"
_KEY = base64.b64encode(os.urandom(32)).decode()


@dataclass(frozen=True)
class Variant:
    """One way to execute the same runs. Each has its own worker, topics and database."""

    target_percent: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    # The client's settings that match the environment.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Further fields of a start, from its number.
    extra: Callable[[int], dict[str, Any]] = lambda _: {}
    # Whether the stored runs, of which there are that many, show that the feature was used.
    check: Callable[[Namespace, headrace.Client, int], bool] = lambda *_: True


def _two_tags(number: int) -> dict[str, Any]:
    """One value recurs and one is unique. Both are scattered, so that inserts land all over the indexes."""
    scattered = number * 2_654_435_761 % 2**32
    return {"tags": {"customer": f"customer-{scattered % 5000}", "order": f"{scattered:08x}"}}


def _are_tagged(space: Namespace, client: headrace.Client, total: int) -> bool:
    found = [each.run_id for each in client.runs.list(tags=_two_tags(7)["tags"])]
    return found == [f"{7:08}"] and space.database.runs.count_documents({"tags.1": {"$exists": True}}) == total


def _are_in_no_tag_index(space: Namespace, client: headrace.Client, total: int) -> bool:
    return not any(space.database.runs.count_documents({}, hint=index) for index in ("tagged", "tagged_in"))


def _are_encrypted(space: Namespace, client: headrace.Client, total: int) -> bool:
    heads, pages = space.database.runs.find({}, {"input": 1}), space.database.journal.find({}, {"entries": 1})
    stored = [*(head["input"] for head in heads), *(page["entries"] for page in pages)]
    return len(stored) >= 4 * total and all(map(is_encrypted, stored))


def _send(settings: Settings, starts: list[Outgoing]) -> None:
    """As a client does, so that starts are encrypted where the settings say so."""

    async def send() -> None:
        connection = Connection.to(settings)
        try:
            await connection.send(starts)
        finally:
            await connection.close()

    asyncio.run(send())


VARIANTS = {
    _PLAIN: Variant(check=_are_in_no_tag_index),
    "tags": Variant(20, extra=_two_tags, check=_are_tagged),
    "encryption": Variant(
        15, {"HEADRACE_ENCRYPTION__KEYS": _KEY}, {"encryption": {"keys": [_KEY]}}, check=_are_encrypted
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    others = [name for name in VARIANTS if name != _PLAIN]
    parser.add_argument("--variants", nargs="+", choices=others, default=others)
    parser.add_argument("--runs", type=int, default=8000, help="the backlog that each sample drains")
    parser.add_argument("--repeats", type=int, default=5, help="samples of each kind, taken in turns")


def run(results: Results, variants: list[str], runs: int, repeats: int) -> None:
    chosen = {name: VARIANTS[name] for name in (_PLAIN, *variants)}
    sizes = sample_sizes(runs, repeats)
    with services() as on, ExitStack() as held:
        spaces = {name: held.enter_context(namespace(on)) for name in chosen}
        workers = {
            name: held.enter_context(worker(APP, spaces[name], environment={**limits("unlimited"), **each.environment}))
            for name, each in chosen.items()
        }

        def sample(name: str, size: int) -> dict[str, Any]:
            send = partial(_send, load_settings(**spaces[name].settings, **chosen[name].settings))
            extra = chosen[name].extra
            return drain(
                on,
                spaces[name],
                workers[name],
                "three_steps",
                0,
                runs=size,
                workspaces=_WORKSPACES,
                extra=extra,
                send=send,
            )

        rounds = in_turns(chosen, sizes, sample)
        for name, each in chosen.items():
            with headrace.Client(**spaces[name].settings, **each.settings) as client:
                if client.run(f"{0:08}", workspace="w0").result(10) != 3:
                    raise BenchmarkError(f"{name}: a run has a wrong result")
                if not each.check(spaces[name], client, sum(sizes)):
                    raise BenchmarkError(f"{name}: the stored runs are not as this variant should leave them")
    rates = {name: statistics.median(each[name]["runs_per_second"] for each in rounds) for name in chosen}
    costs = {name: 100 * (1 - rates[name] / rates[_PLAIN]) for name in variants}
    for name, each in chosen.items():
        cost = f"; costs {costs[name]:.0f}% (target: under {each.target_percent}%)" if name in costs else ""
        print(f"{name}: {rates[name]:,.0f} runs/s{cost}; CPU ms a run {rounds[-1][name]['cpu_ms_per_run']}")
    results.save(runs=runs, runs_per_second=rates, cost_percent=costs, samples=rounds)
