"""Over random programs and orders of events, a replay from any prefix of the journal agrees with the live run."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from msgspec import Raw
from msgspec.structs import replace

import headrace
from headrace.engine.replay.forking import fork_journal, fork_points
from headrace.engine.replay.generation import Generation
from headrace.engine.replay.history import without_voided
from headrace.engine.replay.interface import Close
from headrace.model.journal import Done, Failed, Forked, JoinLock, LeaveLock, StartChild, encode_entries
from headrace.model.letters import Letter
from headrace.model.runs import Failure
from tests.engine.owner import START, Owner, head_of, signal

app = headrace.App()
# What the code that is running now has seen, in order.
seen = []


@app.step(retry=headrace.Retry(max_attempts=2))
def work(*arguments): ...


def random_program(chance, depth):
    if depth == 0 or chance.random() < 0.15:
        return [chance.choice(["step", "step", "step", "sleep", "child", "wait", "map", "facts", "compensate", "send"])]
    kind = chance.choice(["each", "each", "each", "all", "race", "catch", "finally", "lock", "if"])
    return [kind, *(random_program(chance, depth - 1) for _ in range(chance.randint(2, 3)))]


async def evaluate(ctx, program, place):
    def part(index):
        return evaluate(ctx, program[index], f"{place}.{index}")

    parts, value = range(1, len(program)), None
    match program[0]:
        case "step":
            value = await ctx.step(work, place, len(seen))
        case "sleep":
            await ctx.sleep(len(place))
        case "child":
            value = await ctx.child("other", place)
        case "wait":
            with suppress(TimeoutError):
                value = await ctx.wait_for_signal("ab"[len(seen) % 2], timeout=5)
        case "map":
            value = await ctx.map(work, range(3), concurrency=2)
        case "facts":
            value = [str(ctx.now()), ctx.random()]
        case "compensate":
            ctx.compensate(work, "undo", place)
        case "send":
            await ctx.signal("another", "a", place)
        case "each":
            value = [await part(index) for index in parts]
        case "all":
            value = await ctx.all(*map(part, parts))
        case "race":
            value = await ctx.race(*map(part, parts))
        case "catch":
            try:
                value = await part(1)
            except headrace.HeadraceError as error:
                value = [error.code, await part(2)]
        case "finally":
            try:
                value = await part(1)
            finally:
                await part(2)
        case "lock":
            async with ctx.lock(place):
                value = await part(1)
        case "if":
            value = await part(1 + await ctx.step(work) % 2)
    seen.append((place, repr(value)))
    return value


@app.workflow
async def flow(ctx, programs):
    seen.clear()
    await evaluate(ctx, programs[0], str(len(programs)))
    if len(programs) > 1:
        ctx.continue_as_new(programs[1:])
    return ctx.random()


def own(journal):
    """Without what a fork has copied."""
    return journal[max((index + 1 for index, each in enumerate(journal) if isinstance(each, Forked)), default=0) :]


def possible_events(owner, chance, delivered):
    """Each is a method of an Owner with its arguments, so that it can be told to another."""
    events = [("succeed", key, chance.randrange(100)) for key in sorted(owner.steps)] * 4
    events += [("fail", key) for key in sorted(owner.steps)] * 2
    if owner.decision.wake_at is not None:
        events += [("skip_to", owner.decision.wake_at)] * 2
    letters = [signal(chance.choice("ab"), len(delivered), f"s{len(delivered)}")]
    left = {each.ticket for each in owner.journal if isinstance(each, LeaveLock)}
    for entry in own(owner.journal):
        if isinstance(entry, StartChild):
            why = Failure("WORKFLOW_ERROR", "no") if chance.random() < 0.2 else None
            letters += [Letter("child", f"{entry.order(owner.execution.head)}:0", entry.run_id, Raw(b"1"), why)] * 3
        elif isinstance(entry, JoinLock) and entry.ticket not in left:
            letters += [Letter("lock", f"grant:{entry.ticket}", entry.ticket, Raw(b'"key"'))] * 3
    if chance.random() < 0.05:
        letters.append(Letter("cancel", "once"))
    return events + [("deliver", letter) for letter in letters if letter.dedupe_id not in delivered]


def happen(owner, event):
    owner.now += 1
    owner.settle(getattr(owner, event[0])(*event[1:]))


def take_over(head, journal=(), inbox=(), **when):
    owner = Owner(app, head, journal, inbox, **when)
    owner.settle(owner.first)
    return owner


def state_of(owner):
    steps = {key: (call.arguments, call.attempt, call.idempotency_key) for key, call in owner.steps.items()}
    return encode_entries(owner.journal), steps, owner.unclaim(), None if owner.decision.ended else list(seen)


def _holds_clean_up_longer(replayed, live):
    """A step's start is not journaled, so a replay also waits for work that a stray branch has begun since then."""
    (journal, steps, unclaim, values), (live_journal, live_steps, _, live_values) = replayed, live
    same_otherwise = (journal, values) == (live_journal, live_values)
    return same_otherwise and steps.keys() < live_steps.keys() and unclaim.waiting_for.endswith("before its clean-up")


def random_head(chance):
    return head_of("flow", [random_program(chance, 3) for _ in range(chance.choice([1, 1, 2]))])


def check(seed):
    """Returns how the run ended, and how many replays agreed with it."""
    chance = random.Random(seed)
    live, replays = live_and_replay(seed, chance, random_head(chance))
    return live.decision.ended and live.decision.ended.status, replays


def live_and_replay(seed, chance, head, copied=(), now=START):
    live, events, moments, delivered = take_over(head, copied, now=now), [], [], set()
    while True:
        moments.append((list(live.journal), list(live.inbox), live.now, state_of(live)))
        if live.decision.ended or len(events) == 60:
            break
        possible = possible_events(live, chance, delivered)
        can_go_on = any(event[0] != "deliver" or event[1].kind in ("child", "lock") for event in possible)
        assert can_go_on, f"seed {seed}: it waits for what will never come: {live.unclaim().waiting_for}"
        events.append(chance.choice(possible))
        if events[-1][0] == "deliver":
            delivered.add(events[-1][1].dedupe_id)
        happen(live, events[-1])
    live.tell(Close())

    for position, (journal, inbox, now, state) in enumerate(moments):
        heir = take_over(head, journal, inbox, now=now)
        # A child that a fork holds back until it has its locks is dated by the replay, so later letters would miss it.
        if _holds_clean_up_longer(state_of(heir), state) or (copied and heir.execution._summary.pending):
            heir.tell(Close())
            continue
        assert state_of(heir) == state, f"seed {seed}: the replay after {position} events differs"
        for event in events[position:]:
            happen(heir, event)
        assert state_of(heir) == moments[-1][3], f"seed {seed}: the run differs after a replay at {position}"
        heir.tell(Close())

    # A page may end between any two entries.
    for length in range(len(copied), len(live.journal)):
        heir = take_over(head, live.journal[:length], now=live.now)
        assert heir.unclaim().parked is None, f"seed {seed}: the first {length} entries do not replay"
        heir.tell(Close())
    return live, len(moments)


def check_forks(seed):
    """Fork a run at a random call, and then that fork. Returns how many results they reused."""
    chance, reused = random.Random(seed), 0
    head = random_head(chance)
    run, _ = live_and_replay(seed, chance, head)
    for order in ("1" * 20, "2" * 20):
        if not (points := fork_points(head, run.journal)):
            break
        call = chance.choice(list(points))
        copied = fork_journal(head, run.journal, points[call], run.now)
        head = replace(head, order=order, origin="r", origin_step=str(call))
        fork = take_over(head, copied, now=run.now)
        assert fork.unclaim().parked is None, f"seed {seed}: {fork.unclaim().waiting_for}"
        lost_a_race = not isinstance(without_voided(run.journal)[points[call]], Done | Failed)
        assert lost_a_race or call in fork.execution._code.generation.open, f"seed {seed}: the fork is not at {call}"
        assert not fork.steps.keys() & {each.call for each in copied if isinstance(each, Done | Failed)}
        fork.tell(Close())
        run, _ = live_and_replay(seed, chance, head, copied, run.now + 100_000)
        reused += sum(isinstance(each, Done) for each in copied)
    return reused


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.slow)], ids=str)
def test_a_replay_from_any_prefix_agrees_with_the_live_run(seeds):
    endings, replays = zip(*map(check, seeds), strict=True)
    assert min(Counter(endings)[status] for status in ("COMPLETED", "FAILED", "CANCELLED")) > 0
    assert sum(replays) > 5 * len(seeds)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)], ids=str)
def test_a_fork_from_any_call_gets_to_that_call_and_replays_like_any_run(seeds):
    assert sum(map(check_forks, seeds)) > 2 * len(seeds)


def test_the_property_fails_if_a_replay_reads_the_clock_again(monkeypatch):
    monkeypatch.setattr(Generation, "fact", lambda self, key, value: value)
    with pytest.raises(AssertionError, match="differs"):
        for seed in range(150):
            check(seed)
