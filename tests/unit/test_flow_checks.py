"""Reading and checking flows."""

import json

import pytest

import headrace
from headrace.client.flows import read_and_check
from headrace.flows.checking import Surroundings
from headrace.flows.reading import read
from headrace.model.flows import Offers
from headrace.testing import Kit
from tests.apps import offering

AROUND = Surroundings(
    Offers(("double",), ("greet",), ("deals",), ("greet", "hold")),
    ["billing"],
    {"outer": ["inner"], "inner": ["mine"], "mine": []},
)
WRONG = """\
name: mine
trigger:
  row: {worksheet: deal, when: input.stage == "won"}
lok: {}
steps:
  - id: review
    if: steps.invoice.ok and true
    set: ${{ steps.invoice }} ${{ steps.reveiw }}
  - id: invoice
    http:
      url: https://example.com/${{ secrets.biling }}
      json: {key: "${{ secrets.billing + 'x' }}"}
    retry: {max_attempts: many}
  - call: {step: duble, input: "${{ len(review) }}"}
  - sleep: soon
    set: ${{ secrets.billing }}
  - flow: {name: outer}
  - id: review
    for_each: {items: input.rows, steps: [{id: inside, set: "${{ item }}"}]}
result: ${{ steps.inside + item
"""


def mistakes(source):
    return list(map(str, read_and_check(source, AROUND)[1]))


def test_every_mistake_is_reported_at_once_with_its_line_and_a_suggestion():
    expected = [
        (3, "no worksheet named `deal`; did you mean deals?"),
        (3, "`input` is not known here"),
        (4, "did you mean lock?"),
        (7, "CEL writes ==, &&"),
        (8, "the step `invoice` comes later"),
        (8, "no step has the id `reveiw`; did you mean review?"),
        (11, "no secret named `biling`; did you mean billing?"),
        (12, "a secret stands alone"),
        (13, "a whole number from 1 to 100, not text"),
        (14, "no function `len`; CEL writes size"),
        (14, "did you mean steps.review?"),
        (14, "no step named `duble`; did you mean double?"),
        (15, "this has sleep and set"),
        (15, "not a duration"),
        (16, "only inside `http`"),
        (17, "cycle: mine > outer > inner > mine"),
        (18, "is the id of steps[0] too"),
        (19, "an expression in ${{ }}"),
        (20, "has no }}"),
    ]
    found = read_and_check(WRONG, AROUND)[1]
    assert [each.line for each in found] == [line for line, _ in expected]
    assert [words for (_, words), each in zip(expected, found, strict=True) if words not in each.message] == []


VALUES = {
    "no": "no",
    "1e3": 1000.0,
    "2030-01-31": "2030-01-31",
    "007": "007",
    "09:00": "09:00",
    "True": True,
    "~": None,
    "!!str 5": "5",
    "a # 1 is a comment": "a",
}


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), str])
def test_yaml_and_json_read_as_written(save):
    yaml = "name: é\nsteps:\n" + "".join(f"  - set: {text}\n" for text in VALUES)
    expected = {"name": "é", "steps": [{"set": value} for value in VALUES.values()]}
    assert read(save(yaml)).content == expected
    expected["description"] = "a\t\N{GRINNING FACE}/"
    assert read(save(json.dumps(expected, indent="\t"))).content == read(expected).content == expected


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("name: a\nsteps:\n\t- set: 1\n", "line 3: YAML allows no tabs"),
        ("name: a\nsteps: []\nname: b\n", "line 3: `name` is given twice"),
        ('{"name": "a",\n"steps": [], "steps": []}', "line 2: `steps` is given twice"),
        (
            "name: a\nsteps:\n  - set: ${{ true ? 1 : 2 }}\n",
            "line 3: not valid YAML (mapping values are not allowed here); put quotes",
        ),
        ("name: a\nsteps:\n  - if: !true\n    set: 1\n", "line 3: steps[0].if: YAML takes a leading ! for a tag"),
        ("name: é\nsteps: []".encode("utf-16"), "save the file as UTF-8"),
        ("name: a\n---\nname: b\n", "line 2: a file holds one flow"),
        ("# nothing\n", "the flow is empty"),
        ("flow.yaml", "this must be a flow, with a `name` and `steps`, not text"),
        ("name: greet\nsteps: []", "the app has a workflow named `greet`"),
        (BOMB, "too large; it may hold 10,000 values, with its aliases expanded"),
        ("```yaml\nname: a\n```", "line 1: this is Markdown"),
        ("name:\xa0a\nsteps: []", "line 1: this has a no-break space"),
        ("name: a\nlock:\n\xa0\xa0key: a\nsteps: []", "line 3: this has a no-break space"),
        ('{"name": "a"\n"steps": []}', "line 2: not valid JSON"),
        ("a: &a [*a]", "levels deep"),
        ("[" * 30_000, "levels deep"),
        ("#" * 64_001, "over 64,000 bytes"),
        ({"name": "a", "steps": [{"set": 1}] * 201}, "may have 200 steps"),
        ({"name": "a", "steps": [{"set": "${{" + "(" * 900 + "1" + ")" * 900 + "}}"}]}, "not valid CEL"),
        ({"name": "a", "steps": [], "trigger": {"cron": "daily"}}, "not a cron expression"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(source, words):
    assert words in "\n".join(mistakes(source))


ROW = "\ntrigger: {row: {worksheet: deals}}"


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("if: ! input.done\n    set: 1", "a leading ! for a tag"),
        ("if: &a ! input.done\n    set: 1", "a leading ! for a tag"),
        ("set: Order #${{ input.number }}", "all after ` #` for a comment"),
        ("set: Order #17", "all after ` #` for a comment"),
        ("set: Dear {{ input.name }}", "only text; write ${{ input.name }}"),
        ("set: [Dear, '${input.name}']", "only text; write ${{ input.name }}"),
        ("get_row: {worksheet: deals, id: input.deal}", "only text; write ${{ input.deal }}"),
        ("set: 1\nlock: {key: input.deal}", "only text; write ${{ input.deal }}"),
        ("{id: a, set: 1}\nresult: steps.a", "only text; write ${{ steps.a }}"),
        ("set: input.row.name" + ROW, "only text; write ${{ input.row.name }}"),
        ("set: {'${{ input.key }}': 1}", "a key is never computed"),
        ("form: {title: t, fields: {a: {type: text, label: '${{ input.a }}'}}}", "a field is fixed"),
        ("{id: a, http: {url: 'https://example.com'}}\nresult: ${{ steps.a.body }}", "are headers, json, status, text"),
        ("{id: a, form: {title: t, fields: {good: {type: text}}}}\nresult: ${{ steps.a.god }}", "did you mean good?"),
        ("{id: a, set: 1}\nresult: ${{ errors.a.mesage }}", "did you mean message?"),
        ("set: ${{ input.amount }}" + ROW, "`input` has no field named `amount`"),
        ("set: ${{ row.amount }}" + ROW, "did you mean input.row?"),
        ("set: 1\ninput: {a: {type: text}}\ntrigger: {cron: '@daily'}", "`a` is missing"),
        ("set: 1\ntrigger:\n  cron: */5 * * * *", "line 5: YAML takes a leading * for an alias"),
        ("{when: input.a, set: 1}", "a step's condition is `if`"),
        ("{if: input.a, steps: []}", "use `switch`"),
        ("{if: input.a == None, set: 1}", "CEL writes null"),
        ("{if: input.a === 1, set: 1}", "CEL writes =="),
        ("{if: input.a == \u201cwon\u201d, set: 1}", "straight quotes"),
        ("set: ${{ run.started + duration('3d') }}", "has no days"),
        ("set: ${{ timestamp('tomorrow') }}", "2030-12-31T09:00:00Z"),
        ("set: ${{ decimal('1,5') }}", "decimal"),
        ("set: ${{ now() }}", "CEL writes run.started"),
        ("set: 1\n   id: a", "check its indentation"),
    ],
)
def test_a_slip_that_would_change_what_a_flow_does_is_named(step, words):
    assert words in "\n".join(mistakes(f"name: a\nsteps:\n  - {step}"))


@pytest.mark.parametrize(
    "step",
    [
        "set: [input.csv, 'Dear {{ name }}', '${HOME}', 'Order #17']",
        "set: ${{ '{{ input.name }}' }} and ${{ 'run.id' }}",
        "set: ${{ [duration('72h'), timestamp('2030-12-31T09:00:00Z'), decimal('1.5'), duration(input.a)] }}",
        "set: ${{ input[0].row }}\nbatch: {}" + ROW,
        "set: ${{ input.amount }}\ntrigger: [{row: {worksheet: deals}}, {webhook: {}}]",
        "{id: a, http: {url: 'https://example.com'}}\nresult: ${{ steps.a.json.body }}",
    ],
)
def test_what_only_looks_like_a_slip_is_accepted(step):
    assert mistakes(f"name: a\nsteps:\n  - {step}") == []


def test_a_count_may_be_written_with_a_point_or_an_exponent():
    flow = """
    name: a
    lock: {limit: 2.0}
    steps:
      - for_each: {items: [1, 2, 3], concurrency: 2.0, steps: [{id: a, set: "${{ item }}", retry: {max_attempts: 3.0}}]}
      - {id: rows, find_rows: {worksheet: deals, limit: 1e0}}
    result: ${{ size(steps.rows) }}
    """
    with Kit(headrace.App(), flows={"worksheets": {"deals": {"workspace_field": "tenant"}}}) as kit:
        for _ in range(2):
            kit.rows("deals").insert({"tenant": "default"})
        kit.client.flows.publish(flow)
        assert kit.client.start("a", None).result() == 1


def test_no_part_of_a_wrong_type_stops_the_check():
    steps = [
        {
            "id": "a",
            "if": True,
            "retry": {"delay": 1},
            "timeout": 1,
            "switch": [{"when": True, "steps": [{"sleep": {"until": "2030-01-01"}}]}],
        },
        {"parallel": {"b": [{"call": {"step": "double"}}]}},
        {"for_each": {"items": [], "steps": [{"flow": {"name": "greet"}}, {"stop": {"error": "x"}}]}},
        {"while": {"when": False, "steps": [{"http": {"url": "https://example.com", "headers": {"a": "b"}}}]}},
        {"form": {"title": "t", "fields": {"f": {"type": "choice", "options": ["o"]}}, "notify": [], "timeout": 1}},
        {"find_rows": {"worksheet": "deals", "where": {"a": 1}, "order": "a"}},
        {"update_row": {"worksheet": "deals", "id": 1, "set": {"a": 1}}},
    ]
    triggers = [{"row": {"worksheet": "deals", "when": True}}, {"cron": "@daily"}, {"webhook": None}]
    whole = {"name": "a", "steps": steps, "trigger": triggers, "lock": {"key": 1}, "batch": {}, "tags": {"a": 1}}
    assert mistakes(whole) == []

    def changed(value):
        yield from (None, "${{", [[]], {"x": {}})
        for key, item in (
            value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
        ):
            for other in changed(item):
                copy = value.copy()
                copy[key] = other
                yield copy

    outcomes = [read_and_check(json.dumps(each), AROUND) for each in changed(whole)]
    assert sum(bool(found) for _, found in outcomes) > 0.8 * len(outcomes) > 200


def test_with_no_offers_the_mistake_says_that_a_worker_may_not_have_started():
    [mistake] = read_and_check("name: a\nsteps: []" + ROW, Surroundings(Offers((), (), (), ())))[1]
    assert mistake.message.endswith("there are none, or no worker that has any has started yet")


def test_an_operation_on_the_wrong_types_is_shown_as_it_is_written():
    with Kit(headrace.App()) as kit:
        kit.client.flows.publish("name: a\nsteps: []\nresult: ${{ input + 1 }}")
        with pytest.raises(headrace.RunFailed, match=r"these types do not fit: string \+ int64"):
            kit.client.start("a", "7").result()


def test_a_publish_that_fails_changes_nothing():
    with Kit(offering.app) as kit:
        flows = kit.client.flows
        flows.publish("name: a\nsteps: []")
        with pytest.raises(
            headrace.InvalidFlow, match=r"line 2: steps.0..call.step: the app offers no step named `private`"
        ):
            flows.publish("name: a\nsteps: [{call: {step: private}}]")
        assert [(each.name, each.latest) for each in flows.list()] == [("a", 1)]
        assert flows.show("a").text == "name: a\nsteps: []"
