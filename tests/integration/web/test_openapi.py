"""Schemathesis against the OpenAPI document. SCHEMATHESIS_EXAMPLES lengthens it."""

import os

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.web import serving, start

CHECKS = (
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
)


@pytest.fixture
def schema(settings, tmp_path):
    """A server of its own, since generated requests pause workflows and change limits."""
    with serving(settings, tmp_path) as server:
        with server.client() as api:
            start(api, "acme", "echo")
        config = schemathesis.Config.from_dict({"generation": {"mode": "all"}})
        yield schemathesis.openapi.from_url(f"{server.url}openapi.json", config=config)


def test_no_generated_request_breaks_the_server_or_the_document(schema):
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 25
    for operation in operations:
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @hypothesis.settings(
            max_examples=int(os.environ.get("SCHEMATHESIS_EXAMPLES", 8)),
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate],
        )
        @hypothesis.given(hypothesis.strategies.one_of(modes))
        def check(case):
            # No worker answers here, so nothing is worth waiting for.
            if any(parameter.name == "wait" for parameter in case.operation.query):
                case.query = {**(case.query or {}), "wait": 0.001}
            if any(parameter.name == "after" for parameter in case.operation.query):
                case.headers = {**(case.headers or {}), "last-event-id": "end"}
            case.call_and_validate(checks=CHECKS, timeout=90)

        check()
