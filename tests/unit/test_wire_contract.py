"""The files in topics/ are current, and say what a worker really accepts."""

import json
import runpy

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from headrace.model import messages, records
from headrace.model.errors import BadInput
from tests.support.processes import ROOT

CONTRACT = ROOT / "topics"
GENERATOR = runpy.run_path(str(CONTRACT / "generate.py"))
EXAMPLES = sorted((CONTRACT / "examples").glob("*.json"))


def validator(kind):
    schema = json.loads((CONTRACT / "schemas" / f"{kind}.json").read_text())
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def worker_accepts(kind, document):
    data = json.dumps(document).encode()
    try:
        message = messages.decode_rows(data) if kind == "rows" else messages.decode_message(data)
        for row in getattr(message, "rows", None) or ():
            messages.decode_row(row)
    except BadInput:
        return False
    return isinstance(message, GENERATOR["KINDS"][kind])


def test_the_files_are_current():
    paths = [*CONTRACT.glob("*.yaml"), *CONTRACT.glob("**/*.json")]
    found = {path.relative_to(CONTRACT).as_posix(): path.read_text() for path in paths}
    assert found == GENERATOR["render"](), "run `python topics/generate.py`"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_valid_and_schema_and_worker_agree_on_every_change_to_it(path):
    kind, example = path.stem.split("-")[0], json.loads(path.read_text())
    schema = validator(kind)
    schema.validate(example)
    assert worker_accepts(kind, example)
    # A date's format is an annotation in JSON Schema, which validators need not check.
    for field in set(schema.schema["properties"]) - {"at"}:
        without = {name: value for name, value in example.items() if name != field}
        values = [None, True, -1, 0, 1, 2, "", "x", "x" * 257, [], [""], ["x"], {}, [{"row_id": "1"}]]
        for document in [without, *({**example, field: value} for value in values)]:
            assert schema.is_valid(document) == worker_accepts(kind, document), document


def test_every_header_is_described_and_every_reference_resolves():
    document = YAML(typ="safe").load(CONTRACT / "asyncapi.yaml")
    described = document["components"]["messages"]["deadLetter"]["headers"]["properties"]
    assert set(described) == records.OWN_HEADERS
    references = []
    json.loads(json.dumps(document), object_hook=lambda node: references.append(node.get("$ref")))
    assert any(references)
    for reference in filter(None, references):
        if reference.startswith("#/"):
            node = document
            for key in reference.split("/")[1:]:
                node = node[key]
        else:
            assert (CONTRACT / reference).is_file()
