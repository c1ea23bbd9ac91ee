"""Hooks on the kit: how they are waited for, when they end, and what is stored of them."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest

import headrace
from headrace.client import hooks as hooks_client
from headrace.client.connection import Connection
from headrace.model.call_keys import CallKey
from headrace.model.features import Feature
from headrace.model.hooks import digest_of, signal_name
from headrace.store import hooks as hooks_store
from headrace.store.schema import JOURNAL, MAIL, WORKERS
from headrace.testing import Kit
from tests.apps.callbacks import Approval, approve, sign, signed
from tests.support.personal import new_key

URL = "https://flows.example/base"
app = headrace.App()
for workflow in (approve, signed):
    app.workflow(workflow)
done = []
broken = set()


@app.step(retry=headrace.Retry(max_attempts=1))
def work(name: str, given: object = None) -> str:
    if name in broken:
        raise ValueError(name)
    done.append((name, given))
    return name


@pytest.fixture
def kit():
    done.clear()
    broken.clear()
    with Kit(app, public_url=URL) as kit:
        yield kit


def start(kit, workflow, *input):
    run = kit.client.start(workflow, *input)
    return run, kit.hook(run.id).token


def is_open(kit, token):
    try:
        kit._world.call(hooks_client.find_hook(kit._connection, token))
    except headrace.HookNotFound:
        return False
    return True


def callbacks(run):
    return [(span.payload, span.status) for span in run.timeline() if span.kind == "callback"]


def stored(kit):
    return [each for collection in kit._world.server.collections.values() for each in collection.documents.values()]


@app.workflow
async def gated(ctx, count: int):
    hook = ctx.hook(name="gated")
    await ctx.wait_for_signal("go")
    return [await hook.wait() for _ in range(count)]


def test_callbacks_may_come_before_the_wait_and_come_in_order_once_per_id(kit):
    run, token = start(kit, gated, 4)
    for payload, id in ((1, "a"), (2, "b"), (9, "a"), (3, None), (3, None)):
        kit.client.hooks.send(token, payload, id=id)
    assert callbacks(run) == [(each, "unread") for each in (1, 2, 3, 3)]
    kit.deploy(app)
    assert kit.hook(run.id).token == token
    run.signal("go")
    assert run.result() == [1, 2, 3, 3]
    assert not is_open(kit, token) and kit.client.hooks.list(run.id) == [] and not kit.dead_letters


def test_a_run_says_which_hook_it_waits_for(kit):
    run, token = start(kit, approve, 1)
    hook, described = kit.hook(run.id), run.describe()
    assert (hook.name, hook.url, hook.awaited) == ("Approval", f"{URL}/api/v1/hooks/{token}", True)
    assert (described.waiting_for, described.awaits_signals) == ("a callback to hook Approval", ())
    assert [(span.kind, span.name, span.status) for span in run.timeline()] == [("hook", "Approval", "waiting")]
    assert token not in repr([hook, described, run.timeline()])
    assert len(token) == 32 and token != start(kit, approve, 1)[1]
    kit.client.hooks.send(token, Approval(True), id="mine")
    assert [(span.kind, span.status, span.id) for span in run.timeline()] == [
        ("hook", "completed", None),
        ("callback", "completed", "mine"),
    ]


def test_nothing_of_another_type_ends_the_wait(kit):
    run, token = start(kit, approve, 1)
    with pytest.raises(headrace.BadInput, match='approved: the value is not of type "boolean"'):
        kit.client.hooks.send(token, {"approved": "perhaps"}, id="mended")
    with pytest.raises(headrace.BadInput, match="900 KB"):
        kit.client.hooks.send(token, Approval(True, note="x" * 900_000))
    kit.client.hooks.send(token, {"approved": True, "amount": 13})
    run.signal(signal_name(CallKey("@hook Approval#1"), token), {"approved": True, "amount": 666})
    kit.deploy(app)
    kit.client.hooks.send(token, {"approved": False}, id="mended")
    assert run.result() == [Approval(False)]
    assert [each.code for each in kit.dead_letters] == ["INVALID_INPUT", "INVALID_MESSAGE"]
    assert [status for _, status in callbacks(run)] == ["refused", "refused", "completed"]


def test_a_test_can_sign_a_request(kit):
    run, token = start(kit, signed)
    kit.client.hooks.send(token, "unsigned")
    kit.client.hooks.forward(token, b" [1] ", {"X-SIGNATURE": sign(b" [1] "), "Cookie": "a", "Idempotency-Key": "k"})
    assert run.result() == {"payload": [1], "id": "k", "headers": ["idempotency-key", "x-signature"]}


@app.workflow
async def composed(ctx):
    first, second = ctx.hook(type=Decimal, name="first"), ctx.hook(name="second")
    with suppress(TimeoutError):
        return await first.wait(timeout=timedelta(days=1))
    await ctx.wait_for_signal("go")
    winner = await ctx.race(first.wait(), second.wait(), ctx.sleep(60))
    return [winner[0], winner[1], *await ctx.all(first.wait(timeout=60), second.wait(), ctx.step(work, "beside"))]


def test_waits_time_out_and_race_and_a_loser_keeps_its_callback(kit):
    run = kit.client.start(composed)
    first, second = (kit.hook(run.id, name).token for name in ("first", "second"))
    kit.skip(timedelta(days=2))
    for token, payload in ((second, "won"), (first, Decimal("1.10")), (second, "later")):
        kit.client.hooks.send(token, payload)
    run.signal("go")
    assert run.result() == [1, "won", "1.10", "later", "beside"]


@app.workflow
async def closing(ctx):
    hook = ctx.hook()
    await ctx.wait_for_signal("go")
    first = await hook.wait()
    hook.close()
    hook.close()
    await ctx.wait_for_signal("go")
    try:
        await hook.wait()
    except headrace.HeadraceError as error:
        return first, str(error)


def test_a_closed_hook_is_unknown_and_what_it_held_is_a_dead_letter(kit):
    run, token = start(kit, closing)
    for payload in (1, 2):
        kit.client.hooks.send(token, payload)
    run.signal("go")
    assert not is_open(kit, token) and kit.client.hooks.list(run.id) == []
    run.signal("go")
    assert tuple(run.result()) == (1, "no more callbacks can come to hook callback: it is closed")
    assert callbacks(run) == [(1, "completed"), (2, "refused")] and len(kit.dead_letters) == 1


@app.workflow
async def generations(ctx, seen: list):
    hook = ctx.hook()
    await ctx.wait_for_signal("go")
    seen = [*seen, (await hook.wait()).strip()]
    return seen if len(seen) == 2 else ctx.continue_as_new(seen)


@pytest.mark.parametrize("size", [1, 800_000], ids=["in the journal", "set aside"])
def test_a_hook_ends_when_its_run_continues_as_new(kit, size):
    run, old = start(kit, generations, [])
    for number in range(9):
        kit.client.hooks.send(old, str(number).ljust(size))
    run.signal("go")
    kit.skip(5)
    assert not is_open(kit, old) and len(kit.dead_letters) == 8
    kit.client.hooks.send(kit.hook(run.id).token, "new")
    run.signal("go")
    assert run.result() == ["0", "new"]


@app.entity
class Desk(headrace.Entity):
    answers: list[str] = []  # noqa: RUF012
    notes: int = 0

    @headrace.signal
    async def ask(self, ctx):
        self.answers.append(await ctx.hook(type=str).wait())

    @headrace.signal
    async def note(self, ctx):
        self.notes += 1


def test_an_entitys_handler_takes_callbacks_past_its_queue_until_it_returns(kit):
    run = kit.client.start(Desk, signal=("ask", None))
    token = kit.hook(run.id).token

    async def flood():
        sender = headrace.AsyncClient(kit._connection).run(run.id)
        for name in ["note"] * 510 + ["ask"]:
            await sender.signal(name)

    kit._world.call(flood())
    kit.deploy(app)
    assert run.describe().waiting_for == "a callback to hook str"
    kit.client.hooks.send(token, "first")
    assert not is_open(kit, token)
    kit.client.hooks.send(kit.hook(run.id).token, "second")
    assert run.state() == {"answers": ["first", "second"], "notes": 510} and not kit.dead_letters


@app.workflow
async def asking(ctx, count: int = 1):
    await ctx.step(work, "prepare")
    hook = ctx.hook()
    await ctx.options(label="ask").step(work, "ask", hook.token)
    await ctx.step(work, "remind")
    answers = []
    for _ in range(count):
        try:
            answers.append(await hook.wait(timeout=60))
        except TimeoutError:
            answers.append("nobody")
        await ctx.step(work, "act")
    return answers


def test_a_failed_runs_hook_is_unknown_until_a_retry_and_keeps_what_it_accepted(kit):
    broken.add("act")
    run, token = start(kit, asking, 4)
    kit.client.hooks.send(token, "a")
    assert run.describe().status == "FAILED" and not is_open(kit, token)
    broken.clear()
    run.retry()
    for payload in "bcd":
        kit.client.hooks.send(token, payload)
    assert run.result() == list("abcd")


@app.workflow
async def failing_unread(ctx):
    hook = ctx.hook()
    await ctx.wait_for_signal("go")
    await ctx.step(work, "act")
    return [(await hook.wait()).strip() for _ in range(9)]


def test_callbacks_left_in_a_failed_runs_inbox_wait_for_its_retry(kit):
    broken.add("act")
    run, token = start(kit, failing_unread)
    for number in range(9):
        kit.client.hooks.send(token, str(number).ljust(800_000))
    run.signal("go")
    assert run.describe().status == "FAILED"
    broken.clear()
    run.retry()
    assert run.result() == list("012345678") and not kit.dead_letters


@pytest.mark.parametrize("way", ["delete", "erase", "retention"])
def test_a_hook_is_encrypted_and_goes_with_its_run(way):
    with Kit(app, encryption={"keys": [new_key()]}, public_url=URL) as kit:
        run, token = start(kit, gated, 1)
        kit.client.hooks.forward(token, b"a=Zq7marker", {"x-secret": "Zq7marker"})
        assert digest_of(token) in repr(stored(kit))
        assert not [text for text in (token, "Zq7marker") if text in repr(stored(kit))]
        if way == "erase":
            kit.client.workspaces.erase("default", wait=False)
        else:
            run.cancel()
        assert not is_open(kit, token)
        if way == "delete":
            run.delete()
        kit.skip(timedelta(days=31) if way == "retention" else 30)
        assert not kit._world.server.find(MAIL, {})


def test_a_callback_that_comes_while_its_run_is_deleted_leaves_nothing(kit):
    run, token = start(kit, gated, 1)
    hook = kit._world.call(hooks_client.find_hook(kit._connection, token))
    run.cancel()
    run.delete()
    with pytest.raises(headrace.HookNotFound):
        kit._world.call(hooks_client.accept(kit._connection, token, hook, b"1", {}, None))
    assert not kit._world.server.find(MAIL, {})


def test_a_stored_callback_arrives_though_kafka_never_hears_of_it(kit, monkeypatch):
    run, token = start(kit, approve, 1)

    async def away(*_):
        raise headrace.Unavailable

    monkeypatch.setattr(Connection, "send", away)
    kit.client.hooks.send(token, Approval(True))
    assert run.result() == [Approval(True)]


@pytest.mark.parametrize(("bound", "value"), [("MAX_UNREAD", 3), ("MAX_UNREAD_BYTES", 1_700_000)])
def test_a_hook_holds_only_so_much_unread(kit, monkeypatch, bound, value):
    monkeypatch.setattr(hooks_store, bound, value)
    run, token = start(kit, gated, 5)
    # The run itself has room for one of these.
    for number in range(4):
        kit.client.hooks.send(token, "x" * 600_000, id=str(number))
    with pytest.raises(headrace.Refused, match="has not read"):
        kit.client.hooks.send(token, "last")
    kit.client.hooks.send(token, "a repeat", id="3")
    run.signal("go")
    kit.client.hooks.send(token, "last")
    assert run.result()[-1] == "last"


@app.step
def link_of(hook) -> str:
    return hook.url


@app.workflow
async def linking(ctx, forgiving: bool):
    hook = ctx.hook()
    try:
        link = hook.url
    except headrace.ConfigError:
        if not forgiving:
            raise
        link = await ctx.step(work, "no link")
    await ctx.wait_for_signal("go")
    return link.rpartition("/api")[0] or link


@app.workflow
async def handing(ctx):
    hook = ctx.hook()
    return await ctx.step(link_of, hook) == hook.url


def test_a_change_of_public_url_changes_no_replay_and_its_lack_can_be_mended(kit):
    def set_url(url):
        kit._world.settings = kit._world.settings.model_copy(update={"public_url": url})
        kit.deploy(app)

    assert kit.client.start(handing).result()
    early = kit.client.start(linking, False)
    set_url(None)
    failed, forgiving = kit.client.start(linking, False), kit.client.start(linking, True)
    assert "HEADRACE_PUBLIC_URL" in failed.describe().error.message
    set_url("https://new.example")
    failed.retry()
    for run in (early, failed, forgiving):
        run.signal("go")
    assert [run.result() for run in (early, failed, forgiving)] == [URL, "https://new.example", "no link"]


def test_a_fork_past_a_hook_is_refused_until_it_is_answered(kit):
    run, token = start(kit, asking, 1)
    for step in ("work#2", "work#3"):
        with pytest.raises(headrace.Refused, match="hook callback is still awaited"):
            run.fork(step)
    before = run.fork("work#1")
    kit.client.hooks.send(token, "origin's")
    assert run.result() == run.fork("work#4").result() == ["origin's"]
    with pytest.raises(headrace.Refused, match="still awaited"):
        run.fork("work#3")
    asks_again = run.fork("work#2")
    for fork in (before, asks_again):
        own = kit.hook(fork.id).token
        assert own != token and ("ask", own) in done
        kit.client.hooks.send(own, "its own")
        assert fork.result() == ["its own"]
    assert not is_open(kit, token)


def test_a_fork_needs_every_later_wait_to_have_its_answer(kit):
    run, token = start(kit, asking, 2)
    kit.client.hooks.send(token, "first")
    with pytest.raises(headrace.Refused, match="still awaited"):
        run.fork("work#4")
    fork = run.result() and run.fork("work#5")
    assert fork.result() == fork.fork("work#5").result() == ["first", "nobody"]


def test_a_fork_whose_new_code_waits_for_its_origins_hook_is_told_so(kit):
    broken.add("act")
    run, token = start(kit, asking, 2)
    kit.client.hooks.send(token, "first")
    broken.clear()
    with pytest.raises(headrace.RunFailed, match="the hook is its origin's"):
        run.fork("work#4").result()


def test_a_run_waits_for_an_older_worker_to_go_and_repeats_no_step(kit):
    server = kit._world.server
    server.insert(WORKERS, [{"_id": "old", "v": 1, "expires": 10**15, "features": [Feature.TAGS]}])
    kit.deploy(app)
    run = kit.client.start(asking, 1)
    kit.skip(45)
    assert "does not understand `hooks`" in run.describe().waiting_for
    assert done == [("prepare", None)] and b"hook" not in repr(server.find(JOURNAL, {})).encode()
    server.delete(WORKERS, [{"_id": "old"}])
    kit.deploy(app)
    kit.client.hooks.send(kit.hook(run.id).token, "at last")
    assert run.result() == ["at last"]


def test_the_kit_says_why_a_run_has_no_hook(kit):
    broken.add("prepare")
    with pytest.raises(headrace.HookNotFound, match=r"FAILED.*prepare"):
        start(kit, asking, 1)
    with pytest.raises(Exception, match=r"would wait for ever.*signal go"):
        kit.hook(kit.client.start(gated, 1).id, "misspelt")
    for token in (None, "", f"{URL}/api/v1/hooks/{'0' * 32}"):
        with pytest.raises(headrace.HookNotFound, match="not a hook's token"):
            kit.client.hooks.send(token, 1)


@app.workflow
async def mistaken(ctx, mistake: str):
    match mistake:
        case "awaited":
            await ctx.hook()
        case "raced":
            await ctx.race(ctx.hook(), ctx.sleep(1))
        case "named":
            ctx.hook(type="Approval")
        case "valued":
            ctx.hook(type={"approved": bool})


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("awaited", r"await hook\.wait"),
        ("raced", "takes ctx calls"),
        ("named", "type itself"),
        ("valued", "write type=dict"),
    ],
)
def test_a_common_mistake_is_named(kit, mistake, advice):
    with pytest.raises(headrace.RunFailed, match=advice):
        kit.client.start(mistaken, mistake).result()


@pytest.mark.parametrize("ending", ["completes", "is cancelled"])
def test_an_unread_callback_is_a_dead_letter_when_its_run_ends(kit, ending):
    run, token = start(kit, gated, 0)
    kit.client.hooks.send(token, "unread")
    run.signal("go") if ending == "completes" else run.cancel()
    kit.skip(30)
    assert [b"unread" in each.value for each in kit.dead_letters] == [True]
