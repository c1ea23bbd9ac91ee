"""What users do, and what each must see in the end whatever has gone wrong. A seed picks a few at once."""

from headrace.model.messages import Cancel, Signal, Update
from headrace.model.topics import BATCH, BUTTON, MAIN
from tests.simulation.awkward.situation import awkward_code
from tests.simulation.erasing import deletions, erasures
from tests.simulation.failure_reports import failure_reports
from tests.simulation.flows import flows
from tests.simulation.groups import batches, bursts
from tests.simulation.handovers import (
    busy_entity,
    free_locks,
    killed_in_a_nap,
    last_signal,
    leased_tokens,
    long_queue,
    naps,
)
from tests.simulation.hooks import callbacks
from tests.simulation.mail import contested_signals, large_payloads, signals_set_aside
from tests.simulation.ordering import blocked_threads, compensation, deadlines
from tests.simulation.origins import row_triggers, schedules, topic_triggers
from tests.simulation.reruns import forks
from tests.simulation.retention import retention
from tests.simulation.row_dates import dates
from tests.simulation.step_limits import places, rates
from tests.simulation.streams import streams
from tests.simulation.violations import expect


async def steps(user):
    lane = user.chance.choice([MAIN, BUTTON, BATCH])
    for run in [user.start("chain", 3, lane=lane), user.start("retrying")]:
        await run.completes()


async def races(user):
    run = user.start("racing")
    await user.pause(0.4)
    run.mail(Signal, name="go")
    winner = await run.completes()
    expect("recorded once", {label for label in run.labels() if "branch" in label} == {f"branch {winner}"}, run)


async def children(user):
    run = user.start("family")
    values = await run.completes()
    expect("recorded once", len(set(values)) == len(run.children()) == 3, run)


async def signals(user):
    run = user.run()
    before = user.chance.randint(0, 3)
    for item in range(4):
        if item == before:
            user.start("collect", [], run=run)
        if item < 3:
            run.mail(Signal, name="item", payload=item)
        await user.pause(0.3)
    expect("nothing lost", await run.completes() == [0, 1, 2], run)


async def entities(user):
    run, asked = user.start("Tally"), {}
    for item in (1, 2, -3, 4, 5):
        kind, name = (Update, "add") if item % 2 else (Signal, "note")
        asked[item] = run.mail(kind, name=name, payload=item)
        await user.pause(0.2)
    run.mail(Signal, name="close")
    late = run.mail(Update, name="add", payload=7)
    expect("recorded once", await run.completes() == [1, 2, 4, 5], run)
    answers = [await run.answer(each) for each in (asked[1], asked[-3], asked[5], late)]
    expect("nothing lost", answers == [1, "REJECTED", 4, "RUN_FINISHED"], run, answers)


def _locks(workflow, limit, *endings):
    async def situation(user):
        runs = []
        for _ in range(2 + limit):
            runs.append(user.start(workflow, user.name))
            await user.pause(0.15)
        ended = [await run.ends() for run in runs]
        expect("never stuck", "COMPLETED" in ended and set(ended) <= {"COMPLETED", *endings}, *runs, ended)
        user.world.ledger.no_more_inside_than(limit, user.name)

    situation.__name__ = f"lock_{workflow}"
    return situation


async def overdue_lock(user):
    for run in [user.start("overstay", user.name), user.start("overstay", user.name)]:
        expect("never stuck", await run.ends() == "LOCK_OVERDUE", run)


async def throttles(user):
    began = user.world.loop.time()
    await user.limit(soft="2/s", hard="5/h")
    runs = [user.start("chain", 1) for _ in range(7)]
    ended = [await run.ends() for run in runs]
    expect("fair", ended.count("COMPLETED") <= 5 and set(ended) <= {"COMPLETED", "THROTTLE_LIMIT_REACHED"}, ended)
    starts = sorted(run.first_step_at() for run, how in zip(runs, ended, strict=True) if how == "COMPLETED")
    expect("fair", all(rank < 2 + 2 * (at - began) for rank, at in enumerate(starts)), starts)
    for run in [run for run, how in zip(runs, ended, strict=True) if how != "COMPLETED"]:
        await run.retry()
        await run.completes()


async def cancels(user):
    run = user.start("tidy", 1)
    await user.pause(0.5)
    run.mail(Cancel)
    await run.ends()
    for each in (run, *run.children()):
        expect("never stuck", await each.ends() == "CANCELLED", each)
        expect("nothing lost", "begin" not in each.labels() or "clean-up" in each.labels(), each)


async def retries(user):
    run = user.start("mended", user.name)
    expect("nothing lost", await run.ends() == "STEP_FAILED", run)
    other = user.start("queue", user.name)
    await user.pause(0.2)
    await run.retry()
    await run.completes()
    await other.completes()


async def poison(user):
    run = user.start("killer", user.name)
    other = user.start("queue", user.name)
    expect("bounded", await run.ends() == "MAX_DELIVERIES_EXCEEDED", run)
    expect("bounded", run.labels().count("kill") <= user.world.settings.delivery.max_attempts, run)
    expect("nothing lost", run.dead_letters(), run)
    await other.completes()


async def floods(user):
    flood = [user.start("hogging") for _ in range(2 * user.world.settings.max_in_flight + 1)]
    await user.pause(0.5)
    await user.neighbour().start("chain", 1).completes("fair")
    user.world.quiet_has_ended.set()
    for run in flood:
        await run.completes()


async def garbage(user):
    user.send_garbage()
    await user.start("chain", 1).completes()


async def idlers(user):
    run = user.start("sleeper")
    user.world.checkers.may_stay_open.add(run.key)
    await user.until(lambda: run.head().get("waiting_for") == "timer", "idle is free", run)


SITUATIONS = (
    steps,
    races,
    children,
    signals,
    entities,
    _locks("reject", 1, "ALREADY_EXECUTING"),
    _locks("queue", 1),
    _locks("latest", 1, "SUPERSEDED"),
    _locks("replace", 1, "SUPERSEDED"),
    _locks("pair", 2),
    overdue_lock,
    throttles,
    cancels,
    retries,
    poison,
    floods,
    garbage,
    idlers,
    compensation,
    blocked_threads,
    deadlines,
    contested_signals,
    signals_set_aside,
    large_payloads,
    row_triggers,
    topic_triggers,
    schedules,
    retention,
    awkward_code,
    naps,
    long_queue,
    free_locks,
    busy_entity,
    last_signal,
    leased_tokens,
    failure_reports,
    forks,
    deletions,
    erasures,
    streams,
    callbacks,
    batches,
    bursts,
    places,
    rates,
    flows,
    dates,
)
BY_NAME = {each.__name__: each for each in (*SITUATIONS, killed_in_a_nap)}
