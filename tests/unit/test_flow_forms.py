"""Forms on the kit: their answers, their timeouts, and every way in which one closes."""

import asyncio
import re
from datetime import timedelta
from pathlib import Path

import pytest

import headrace
from headrace.client import forms
from headrace.store.forms import Forms
from headrace.store.schema import MAIL
from headrace.testing import Kit
from headrace.web.form_links import HideFormLinks
from tests.apps import offering
from tests.support.processes import ROOT
from tests.unit.test_flows import call, failure_of, publish, start

SERVER = "https://example.com"
FIELDS = {"approved": {"type": "boolean"}, "note": {"type": "text", "required": False}}
YES = {"approved": True}
HOUR = 3600


@pytest.fixture
def kit():
    with Kit(offering.app, public_url=SERVER) as kit:
        yield kit


def review(fields=FIELDS, **options):
    return {"id": "review", "form": {"title": "Approve?", "fields": fields, **options}}


def asked(kit, step=None, input=None, **top):
    run = start(kit, [step or review()], "${{ steps.review }}", input, **top)
    return run, kit.form(run.id)


def stored_forms(kit):
    return kit._world.call(kit._connection.store.database.find(MAIL, {"hook": {"$exists": True}}))


def assert_closed(kit, form):
    assert form.id not in [each.id for each in kit.client.forms.list()]
    with pytest.raises(headrace.HookNotFound):
        kit.client.forms.answer(form.url, YES)


def test_a_form_is_listed_notified_and_answered(kit):
    step = review(title="Approve ${{ input.deal }}?", assignee="${{ input.boss }}", timeout="3d")
    step["form"]["notify"] = [{"id": "mail", "flow": {"name": "greet", "input": "${{ form.url }}"}}]
    run, form = asked(kit, step, {"deal": "<b>", "boss": "amy"})
    assert (form.run_id, form.flow, form.title, form.assignee) == (run.id, "flow", "Approve <b>?", "amy")
    assert (form.fields, form.expires - form.opened) == (FIELDS, timedelta(days=3))
    assert form.url.startswith(f"{SERVER}/api/v1/forms/")
    kit.skip(HOUR)
    assert "the answer to the form review" in run.describe().waiting_for
    answered = kit.now
    kit.client.forms.answer(form.id, YES)
    assert run.result() == {"approved": True, "note": None}
    spans = {span.kind: span for span in run.timeline()}
    assert spans["child"].result == f"hello {form.url}"
    assert (spans["form"].name, spans["form"].status) == ("review", "completed")
    assert (spans["answer"].name, spans["answer"].by, spans["answer"].payload["approved"]) == ("review", "client", True)
    assert abs(spans["answer"].started - answered) < timedelta(seconds=1)
    assert not kit.dead_letters and not stored_forms(kit)


def test_answers_keep_their_types_and_each_wrong_one_is_named(kit):
    kinds = {"price": "decimal", "due": "date", "at": "datetime", "count": "integer", "why": "text"}
    answers = "[string(steps.review.price + 0.01), steps.review.due == steps.review.at, steps.review.count * 2]"
    run = start(kit, [review({name: {"type": kind} for name, kind in kinds.items()})], f"${{{{ {answers} }}}}")
    form = kit.form(run.id)
    with pytest.raises(headrace.BadInput) as refused:
        kit.client.forms.answer(form.id, {"price": "1,5", "due": "soon", "at": "2030", "why": " ", "cuont": 1})
    assert refused.value.faults.keys() == {*kinds, "cuont"}
    good = {"price": "1234567890123456.78", "due": "2030-01-31", "at": "2030-01-31T01:00+01:00", "count": 2, "why": "x"}
    kit.client.forms.answer(form.id, good)
    assert run.result() == ["1234567890123456.79", True, 4]


def test_of_several_answers_at_one_moment_one_counts(kit):
    run, form = asked(kit)
    client = forms.AsyncForms(kit._connection)

    async def together():
        answers = (client.answer(form.url, YES | {"note": str(number)}) for number in range(5))
        return await asyncio.gather(*answers, return_exceptions=True)

    outcomes = kit._world.call(together())
    assert sorted(type(each).__name__ for each in outcomes) == ["FormAnswered"] * 4 + ["NoneType"]
    assert run.result()["note"] == str(outcomes.index(None))
    assert not kit.dead_letters


def test_an_answer_whose_sender_dies_once_it_is_stored_still_counts(kit, monkeypatch):
    run, form = asked(kit)
    kit.skip(HOUR)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Forms, "unlist", lambda *_: 1 / 0)
        kit.client.forms.answer(form.id, YES)
    assert_closed(kit, form)
    assert run.result()["approved"]


def test_an_answer_during_a_long_notify_is_the_only_one(kit):
    run, form = asked(kit, review(notify=[{"sleep": "9d"}]))
    kit.client.forms.answer(form.id, {"approved": False})
    kit.skip(timedelta(days=8, hours=12))
    assert_closed(kit, form)
    assert run.result()["approved"] is False


@pytest.mark.parametrize("step", [review(timeout="1h"), review() | {"timeout": "1h"}])
def test_a_timeout_fails_the_step(kit, step):
    run, form = asked(kit, step)
    assert form.expires - form.opened == timedelta(hours=1)
    assert "STEP_TIMEOUT" in failure_of(run)
    assert_closed(kit, form)


def test_an_answer_and_the_timeout_never_both_count(kit, monkeypatch):
    """Each answer has been checked in time, and is stored at the last moment: before the timeout is, or after."""
    expire, results = Forms.expire, []
    for is_first in (True, False):
        late = []

        async def answer(late=late):
            try:
                await forms.accept(kit._connection, late[0], YES, "link")
            except headrace.HookNotFound:
                results.append("refused")

        async def racing(self, *arguments, is_first=is_first, answer=answer):
            if is_first:
                await answer()
            expired = await expire(self, *arguments)
            if not is_first:
                await answer()
            return expired

        monkeypatch.setattr(Forms, "expire", racing)
        kit.deploy(offering.app)
        run, form = asked(kit, review(timeout="1h") | {"continue_on_error": True})
        late.append(kit._world.call(forms.by_id(kit._connection, "default", form.id)))
        results.append(run.result())
    assert results == [{"approved": True, "note": None}, "refused", None]
    assert not kit.dead_letters


def test_a_retry_of_the_step_asks_again_with_a_new_link(kit):
    run, first = asked(kit, review(timeout="1h") | {"retry": {"max_attempts": 2}})
    kit.skip(1.5 * HOUR)
    (second,) = kit.client.forms.list()
    assert_closed(kit, first)
    kit.client.forms.answer(second.url, YES)
    assert run.result()["approved"]


FAILS_LATER = [{"sleep": "1h"}, call("succeed_at", 2)]


@pytest.mark.parametrize(
    "step", [review(notify=FAILS_LATER), review(timeout="1h"), {"parallel": {"a": [review()], "b": FAILS_LATER}}]
)
def test_a_form_closes_when_its_step_ends_and_the_run_goes_on(kit, step):
    run = start(kit, [step | {"continue_on_error": True}, {"sleep": "1d"}])
    form = kit.form(run.id)
    kit.skip(2 * HOUR)
    assert_closed(kit, form)
    assert run.describe().status == "WAITING" and not stored_forms(kit)


@pytest.mark.parametrize("how", ["cancel", "force", "deadline", "stop", "delete", "erase"])
def test_a_form_closes_with_its_run(kit, how):
    stops = [{"sleep": "1h" if how == "stop" else "9d"}, {"stop": None}]
    top = {"deadline": "1h"} if how == "deadline" else {}
    run = start(kit, [{"parallel": {"a": [review()], "b": stops}}], **top)
    form = kit.form(run.id)
    if how in ("cancel", "force", "delete"):
        run.cancel(force=how == "force")
    if how == "erase":
        kit.client.workspaces.erase("default")
    kit.skip(2 * HOUR)
    if how == "delete":
        run.delete()
    assert_closed(kit, form)
    assert not stored_forms(kit)


@pytest.mark.parametrize("step", [review(notify=FAILS_LATER), {"parallel": {"a": [review()], "b": FAILS_LATER}}])
def test_a_failed_run_has_its_form_again_after_a_retry(kit, step):
    run, form = asked(kit, step)
    assert "not yet" in failure_of(run)
    assert_closed(kit, form)
    kit.replace("succeed_at", lambda attempt: attempt)
    run.retry()
    kit.skip(HOUR)
    assert kit.client.forms.list() == [form]
    kit.client.forms.answer(form.url, YES)
    assert run.result()["approved"]


def test_a_fork_reuses_the_answer_and_a_restart_asks_anew(kit):
    run = start(kit, [review(), call("double", 1)], "${{ steps.review.approved }}")
    kit.client.forms.answer((form := kit.form(run.id)).id, YES)
    assert run.result() is True
    assert run.fork("double#1").result() is True
    assert kit.form(run.restart().id).url != form.url


def test_lists_are_by_workspace_and_assignee_and_in_pages(kit):
    step = {"for_each": {"items": "${{ input }}", "concurrency": 50, "steps": [review(assignee="${{ item }}")]}}
    for workspace in ("a", "a/b"):
        publish(kit, [step], workspace=workspace)
        kit.client.start("flow", ["amy", "bob", "amy", None, "amy"], workspace=workspace)
    kit.skip(60)
    listed = kit.client.forms.list(workspace="a", assignee="amy")
    assert [each.assignee for each in listed] == ["amy"] * 3 and len(kit.client.forms.list(workspace="a")) == 5
    first = kit._world.call(forms.read_page(kit._connection, "a", "amy", None, 2, None))
    last = kit._world.call(forms.read_page(kit._connection, "a", "amy", None, 2, first.cursor))
    assert (first.items + last.items, last.cursor) == (listed, None)
    with pytest.raises(headrace.HookNotFound):
        kit.client.forms.answer(listed[0].id, YES, workspace="a/b")


def test_a_form_is_no_hook_and_takes_no_signal(kit):
    run, form = asked(kit)
    assert kit.client.hooks.list(run.id) == []
    for token in (form.id, form.url.rpartition("/")[2], form.url[-32:]):
        with pytest.raises(headrace.HookNotFound):
            kit.client.hooks.send(token, YES)
    kit.signal(run.id, f"@hook @form review {form.id[:16]}", YES)
    kit.skip(HOUR)
    assert kit.client.forms.list() == [form] and len(kit.dead_letters) == 1


def test_only_notify_needs_the_public_url():
    with Kit(offering.app) as kit:
        assert asked(kit)[1].url.startswith("/api/v1/forms/")
        assert "public_url" in failure_of(start(kit, [review(notify=[{"set": "${{ form.url }}"}])]))


@pytest.mark.parametrize("cut", range(1, 60, 4))
def test_a_link_is_hidden_wherever_an_answer_is_cut(cut):
    body, sent = b'{"url": "/forms/hrform_0123456789abcdef0123456789abcdef", "n": 12}', []

    async def app(scope, receive, send):
        for part in (body[:cut], body[cut : cut + 3], body[cut + 3 :]):
            await send({"body": part})

    async def send(message):
        sent.append(message["body"])

    caller = type("Caller", (), {"workspace": "a", "manage": False})
    asyncio.run(HideFormLinks(app)({"headrace.request": type("Request", (), {"caller": caller})}, None, send))
    assert b"".join(sent) == b'{"url": "/forms/hrform_' + b"x" * 32 + b'", "n": 12}'


def test_the_manuals_test_passes(tmp_path, monkeypatch):
    flow, test = re.findall(r"```(?:yaml|python)\n(.*?)```", (ROOT / "docs" / "flow-forms.md").read_text(), re.DOTALL)
    (tmp_path / "refund.yaml").write_text(flow)
    monkeypatch.chdir(tmp_path)
    exec(test, {"Kit": Kit, "Path": Path, "app": offering.app})
