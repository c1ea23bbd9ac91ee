"""What a workflow's author can rely on. Every test runs on the test kit and on a real worker, Kafka and MongoDB."""

import itertools
import json
import uuid
from datetime import date, datetime, timedelta

import pytest

import headrace
from headrace import Rejected, RunFailed, Status
from tests.apps import authors
from tests.contracts.systems import PATIENCE, fresh_id

APP = authors
LINE = authors.Line(sku="bolt", count=3, due=date(2031, 5, 4))


class TestValues:
    def test_hints_convert_inputs_and_results(self, system):
        assert system.result(authors.quote, LINE) == authors.Quote(LINE, 12)
        as_json = {"sku": "bolt", "count": 3, "due": "2031-05-04"}
        assert system.result("quote", as_json) == {"line": as_json, "cents": 12}
        assert system.result(authors.quotes_by_child, as_json) == 2031

    def test_an_input_of_the_wrong_type_fails_its_run_and_names_the_field(self, system):
        failed = system.failure(system.start("quote", {"sku": "bolt", "count": "many", "due": "2031-05-04"}))
        assert failed.code == "INVALID_INPUT"
        assert "count" in failed.message

    def test_any_json_value_survives(self, system):
        values = [None, False, 0, -0.0, 1.0, 0.1, 1e300, 2**63, -(2**80), "", "a\0b", "🌊", "NaN", [], {}]
        values += [{"$set": {"a.b": 1}, "": [None], "_id": {"$oid": "1"}}, {"z": 1, "a": 2}, "x" * 800_000]
        runs = system.client.start_many("echo", values)
        assert [json.dumps(run.result(PATIENCE)) for run in runs] == [json.dumps(value) for value in values]

    @pytest.mark.parametrize(
        ("kind", "code", "cause"),
        [
            ("object", "INVALID_RESULT", "cannot be stored"),
            ("nan", "INVALID_RESULT", "NaN"),
            ("type", "INVALID_RESULT", "integer"),
            ("deep", "LIMIT_EXCEEDED", "nesting limit is 100"),
            ("forty megabytes", "LIMIT_EXCEEDED", "32 MB"),
        ],
    )
    def test_a_result_that_cannot_be_stored_fails_its_step_alone_and_once(self, system, kind, code, cause):
        run, neighbour = system.start("calls", ["unstorable", kind]), system.start("echo", 1)
        failed = system.failure(run)
        assert failed.code == code
        assert cause in failed.message
        assert "step unstorable" in failed.message
        assert system.ledger.count("unstorable", run_id=run.id) == 1
        assert neighbour.result(PATIENCE) == 1

    def test_a_workflows_own_faults_fail_its_run(self, system):
        assert system.failure(system.start("wrong_result")).code == "INVALID_RESULT"
        run = system.start("raises")
        assert str(system.failure(run)) == "WORKFLOW_ERROR: ZeroDivisionError: no share"
        assert (run.describe().status, run.describe().error.code) == (Status.FAILED, "WORKFLOW_ERROR")


class TestSteps:
    def test_an_idempotency_key_is_shared_by_a_calls_attempts_and_nothing_else(self, system):
        runs = [system.start("twice"), system.start("twice")]
        assert [run.result(PATIENCE) for run in runs] == [[2, 1], [2, 1]]
        first, second = ([entry["key"] for entry in system.ledger.entries("flaky", run_id=run.id)] for run in runs)
        assert first[0] == first[1] != first[2]
        assert len({*first, *second}) == 4

    @pytest.mark.parametrize(
        ("call", "attempts", "seen"),
        [
            (["flaky", 9], 4, ["STEP_FAILED", "ConnectionError", "the gateway is away"]),
            (["always_fails"], 3, ["STEP_FAILED", "KeyError", "'sku'"]),
            (["fatal", "card stolen"], 1, ["STEP_FAILED", "Fatal", "card stolen"]),
            (["hangs"], 2, ["STEP_TIMEOUT", "TimeoutError", "Step hangs did not end within 0.1 s"]),
        ],
    )
    def test_a_step_that_gives_up_looks_the_same_live_and_on_replay(self, system, call, attempts, seen):
        run = system.start("catches", call)
        assert run.result(PATIENCE) == seen
        assert system.marks(run) == [seen]
        made = [entry["attempt"] for entry in system.ledger.entries(call[0], run_id=run.id)]
        assert made == list(range(1, attempts + 1))

    def test_retry_after_names_the_delay(self, system):
        run = system.start("calls", ["asks_for_delay"])
        assert run.result(PATIENCE) == 2
        assert run.describe().ended - run.describe().created >= timedelta(seconds=0.29)

    def test_a_step_knows_its_run_and_resources(self, system):
        run = system.start("calls", ["about"], workspace="acme")
        known = {"run": run.id, "workspace": "acme", "resources": {"pool": "open"}, "cancelled": False}
        assert run.result(PATIENCE) == known

    def test_a_retry_goes_on_from_the_failed_step(self, system):
        run = system.start("gated")
        assert system.failure(run).message == "the gate is shut"
        system.ledger.open_gate(run.id)
        run.retry()
        assert run.result(PATIENCE) == "through"
        assert system.marks(run) == ["before"]


class TestCalls:
    def test_all_gives_results_in_order_or_the_first_failure(self, system):
        assert system.result("together") == [4, "child", None, "branch", []]
        assert system.failure(system.start("together_fails")).message == "no stock"

    def test_a_race_keeps_its_winner_and_cancels_the_losers(self, system):
        run = system.start("races")
        loser = system.waiting(system.client.run(f"{run.id}-loser"), "signal never")
        run.signal("go", "now")
        assert run.result(PATIENCE) == [2, "now"]
        assert system.failure(loser).code == "CANCELLED"
        assert system.marks(loser) == ["cleaned"]

    def test_map_keeps_order_within_its_window(self, system):
        run = system.start("maps", {"children": False, "items": list(range(1, 13))})
        assert run.result(PATIENCE) == [number**2 for number in range(1, 13)]
        changes = [1 if entry["event"] == "square_began" else -1 for entry in system.ledger.entries(run_id=run.id)]
        assert 2 <= max(itertools.accumulate(changes)) <= 3

    @pytest.mark.parametrize(("children", "error"), [(False, "StepFailed"), (True, "RunFailed")])
    def test_map_collects_failures_or_fails_fast(self, system, children, error):
        job = {"children": children, "items": [1, -3, 2, 4], "on_error": "collect"}
        assert system.result("maps", job) == [1, [error, "-3 is negative"], 4, 16]
        assert system.result("maps", {**job, "items": []}) == []
        run = system.start("maps", {"children": children, "items": [-3] * 3 + [1] * 50})
        assert system.failure(run).message == "-3 is negative"
        assert system.ledger.count("square_began", run_id=run.id) <= 3

    def test_time_and_chance_are_the_same_on_replay_and_differ_between_runs(self, system):
        run, other = system.start("facts"), system.start("facts")
        result = run.result(PATIENCE)
        began, first, second, identity = result["drawn"]
        assert system.marks(run) == [result["drawn"]]
        assert datetime.fromisoformat(result["later"]) - datetime.fromisoformat(began) >= timedelta(seconds=0.3)
        assert 0 <= first < 1
        assert first != second
        assert uuid.UUID(identity).version == 4
        assert not {first, second, identity} & set(other.result(PATIENCE)["drawn"])

    @pytest.mark.parametrize(("how", "replacement"), [("sleep", "ctx.sleep"), ("gather", "ctx.all")])
    def test_awaiting_asyncio_names_the_replacement(self, system, how, replacement):
        assert replacement in system.failure(system.start("awaits_asyncio", how)).message


class TestChildren:
    def test_a_child_shares_its_parents_workspace(self, system):
        run = system.start("parent", "family", workspace="acme")
        assert run.result(PATIENCE) == [f"{run.id}-child", "acme", run.id]
        assert system.result("family")[2] is None

    def test_a_childs_failure_is_raised_in_its_parent(self, system):
        assert system.result("parent", "raises") == ["WORKFLOW_ERROR", "ZeroDivisionError: no share"]

    def test_a_detached_child_outlives_its_parent(self, system):
        child = system.client.run(system.result("detaches"))
        system.waiting(child, "signal go").signal("go", 7)
        assert child.result(PATIENCE) == [7]

    def test_children_nest_fifty_deep_and_no_more(self, system):
        deepest, too_deep = system.start("nests", 50), system.start("nests", 51)
        assert deepest.result(2 * PATIENCE) == 50
        assert str(system.failure(too_deep)) == "LIMIT_EXCEEDED: children may be nested 50 levels deep"


class TestSignals:
    def test_they_may_precede_the_run_and_count_once_per_id(self, system):
        run = system.client.run(fresh_id())
        assert run.describe().status is Status.UNKNOWN
        for payload, identity in [(1, "a"), (9, "a"), (2, "b"), (3, "c")]:
            run.signal("go", payload, id=identity)
        assert system.result("waits", {"count": 3, "first": 0.1}, run_id=run.id) == [1, 2, 3]

    def test_they_are_kept_by_name_until_awaited(self, system):
        run = system.start("waits_for_two_names")
        run.signal("b", "second")
        run.signal("a", "first")
        assert run.result(PATIENCE) == ["first", "second"]

    def test_one_that_overtakes_a_redirected_start_is_delivered_once(self, system):
        run = system.start("slow_waiter")
        run.signal("go", "early")
        described = system.waiting(run, "signal go").describe()
        assert (described.status, described.lane) == (Status.WAITING, "WorkFlow-Router")
        run.signal("go", "late")
        assert run.result(PATIENCE) == ["early", "late"]

    def test_a_wait_lapses_unless_a_signal_comes(self, system):
        assert system.result("waits", {"count": 1, "timeout": 0.1}) == "lapsed"
        assert system.result("waits", {"count": 1, "timeout": authors.LONG}, signal=("go", None)) == [None]

    def test_start_or_signal_starts_once_and_signals_each_time(self, system):
        run = system.waiting(system.start("waits", {"count": 2}, signal=("go", 1)), "signal go")
        assert system.result("waits", {"count": 9}, run_id=run.id, signal=("go", 2)) == [1, 2]

    def test_a_run_mails_others_and_itself_now_or_later(self, system):
        target = system.start("waits", {"count": 2})
        assert system.result("mails", target.id) >= 0.5
        assert target.result(PATIENCE) == ["prompt", "late"]

    def test_a_payload_of_the_wrong_type_is_a_dead_letter_and_the_wait_goes_on(self, system):
        run = system.start("waits_for_line", signal=("line", {"sku": "bolt"}))
        (letter,) = system.buried(run)
        assert (letter.code, json.loads(letter.value)["payload"]) == ("INVALID_INPUT", {"sku": "bolt"})
        assert "count" in letter.message
        run.signal("line", LINE)
        assert run.result(PATIENCE) == 2031

    def test_one_for_a_finished_run_is_a_dead_letter(self, system):
        run = system.start("echo")
        run.result(PATIENCE)
        run.signal("go")
        assert [letter.code for letter in system.buried(run)] == ["RUN_FINISHED"]

    def test_continuing_as_new_carries_unread_signals_and_takes_new_keys(self, system):
        run = system.client.run(fresh_id())
        for payload in "abc":
            run.signal("go", payload)
        assert system.result("collects", [], run_id=run.id) == ["a", "b", "c"]
        assert len({entry["key"] for entry in system.ledger.entries("mark", run_id=run.id)}) == 3


class TestEntities:
    def test_updates_answer_and_state_is_saved_after_each(self, system):
        cart = system.start(authors.Cart, {"owner": "ada"})
        assert [cart.update("add", item) for item in ("tea", "jam")] == [1, 2]
        assert cart.state() == {"owner": "ada", "items": ["tea", "jam"]}
        assert system.start("Cart").update("add", "tea") == 1
        assert system.client.run(fresh_id()).state() is None

    def test_a_rejected_or_failed_update_is_rolled_back(self, system):
        cart = system.start("Cart", {"items": ["tea"]})
        with pytest.raises(Rejected, match=r"^already in the cart$"):
            cart.update("add", "tea")
        with pytest.raises(RunFailed, match="STEP_FAILED: spoilt"):
            cart.update("spoil")
        assert cart.update("add", "jam") == 2
        assert system.marks(cart) == ["undo", "jam"]

    def test_an_update_repeats_its_answer_even_after_the_end(self, system):
        cart = system.start("Cart")
        assert [cart.update("add", "tea", id="u1"), cart.update("add", "jam")] == [1, 2]
        assert cart.update("add", "ham", id="u1") == 1
        assert cart.update("check_out") == "paid"
        assert cart.result(PATIENCE) == ["tea", "jam"]
        assert cart.update("add", "tea", id="u1") == 1
        with pytest.raises(RunFailed, match="RUN_FINISHED"):
            cart.update("add", "ham")
        assert system.marks(cart) == ["tea", "jam"]
        assert cart.query("count") == 2
        assert cart.state()["items"] == ["tea", "jam"]

    def test_messages_are_handled_one_at_a_time_in_order(self, system):
        cart = system.start("Cart")
        for number in range(10):
            cart.signal("put", str(number))
        assert cart.update("add", "last") == 11
        assert cart.state()["items"] == [*map(str, range(10)), "last"]

    def test_bad_signals_are_dead_letters_and_change_nothing(self, system):
        cart = system.start("Cart")
        cart.signal("put", "poison")
        cart.signal("putt", "tea")
        cart.signal("put", {"item": "tea"})
        causes = {letter.code: letter.message for letter in system.buried(cart, 3)}
        assert causes["WORKFLOW_ERROR"] == "ValueError: not for sale"
        assert causes["UNKNOWN_HANDLER"] == "Cart has no signal named putt; it has: linger, put, remind"
        assert "valid string" in causes["INVALID_INPUT"]
        assert cart.update("add", "tea") == 1

    @pytest.mark.parametrize(
        ("kind", "name", "argument", "cause"),
        [
            ("update", "addd", "tea", "UNKNOWN_HANDLER: Cart has no update named addd"),
            ("update", "add", [1], "INVALID_INPUT: the input of update add is not valid"),
            ("query", "total", None, "UNKNOWN_HANDLER: Cart has no query named total"),
            ("query", "count", [1], "INVALID_INPUT: the input of query count is not valid"),
            ("query", "broken", None, "QUERY_FAILED: LookupError: no total"),
        ],
    )
    def test_a_bad_question_is_answered_with_its_cause(self, system, kind, name, argument, cause):
        cart = system.start("Cart")
        with pytest.raises(RunFailed, match=cause):
            getattr(cart, kind)(name, argument)
        assert cart.update("add", "tea") == 1

    @pytest.mark.parametrize("kind", ["update", "query"])
    def test_a_plain_workflow_takes_no_questions(self, system, kind):
        run = system.start("waits", {"count": 1})
        with pytest.raises(RunFailed, match="UNKNOWN_HANDLER"):
            getattr(run, kind)("add")
        run.signal("go", 1)
        assert run.result(PATIENCE) == [1]

    def test_a_query_reads_saved_state_changes_nothing_and_waits_for_no_handler(self, system):
        cart = system.start("Cart", {"items": ["tea", "jam"]})
        cart.signal("linger")
        system.waiting(cart, "timer")
        assert [cart.query("meddle"), cart.query("count"), cart.query("count", "t")] == [0, 2, 1]

    def test_a_caller_does_not_hang_when_the_run_is_cancelled(self, system):
        cart = system.start("Cart", signal=("linger", None))
        system.waiting(cart, "timer")
        with pytest.raises(TimeoutError):
            cart.update("add", "tea", id="queued", timeout=0.1)
        cart.cancel()
        assert system.failure(cart).code == "CANCELLED"
        with pytest.raises(RunFailed, match="RUN_FINISHED"):
            cart.update("add", "tea", id="queued")

    def test_the_run_method_precedes_all_mail(self, system):
        assert system.start("Account", "opened").update("write", "paid") == ["opened", "paid"]

    def test_it_can_mail_itself_later(self, system):
        cart = system.start("Cart", signal=("remind", None))
        system.until(lambda: cart.state() and cart.state()["items"])
        assert cart.state()["items"] == ["reminder"]


class TestEndings:
    def test_compensation_runs_in_reverse_on_failure_and_not_on_success(self, system):
        failing, succeeding = system.start("saga", "fail"), system.start("saga", "succeed")
        assert system.failure(failing).message == "no car"
        assert system.marks(failing) == ["flight", "hotel", "undo hotel", "undo flight"]
        assert succeeding.result(PATIENCE) is None
        assert system.marks(succeeding) == ["flight", "hotel"]
        with pytest.raises(headrace.Refused, match="clean-up"):
            failing.retry()

    @pytest.mark.parametrize(("force", "undone"), [(False, ["undo hotel", "undo flight"]), (True, [])])
    def test_a_cancel_compensates_unless_it_is_forced(self, system, force, undone):
        run = system.waiting(system.start("saga", "wait"), "signal never")
        run.cancel(force=force)
        assert system.failure(run).code == "CANCELLED"
        assert run.describe().status is Status.CANCELLED
        assert system.marks(run) == ["flight", "hotel", *undone]

    def test_a_cancel_reaches_children_and_passes_except_exception(self, system):
        run = system.start("parent", "cleans_up")
        child = system.waiting(system.client.run(f"{run.id}-child"), "signal never")
        run.cancel()
        assert [system.failure(each).code for each in (run, child)] == ["CANCELLED", "CANCELLED"]
        assert system.marks(child) == ["cleaned"]

    def test_a_deadline_fails_the_run_for_good(self, system):
        declared, given = system.start("hurried"), system.start("waits", {"count": 1}, deadline=0.3)
        assert [system.failure(run).code for run in (declared, given)] == ["DEADLINE_EXCEEDED"] * 2
        with pytest.raises(headrace.Refused, match="deadline"):
            given.retry()

    def test_a_run_starts_no_earlier_than_asked(self, system):
        at = system.now().replace(microsecond=0) + timedelta(seconds=1)
        assert datetime.fromisoformat(system.result("clock", at=at)) >= at
        later = system.waiting(system.start("saga", "succeed", at=at + timedelta(days=1)), "its start time")
        with pytest.raises(TimeoutError):
            later.result(0.1)
        later.cancel()
        assert system.failure(later).code == "CANCELLED"
        assert system.marks(later) == []

    def test_a_run_id_starts_one_run_per_workspace(self, system):
        run = system.start("echo", "first")
        assert run.result(PATIENCE) == "first"
        assert system.result("echo", "second", run_id=run.id) == "first"
        assert system.result("echo", "third", run_id=run.id, workspace="acme") == "third"
