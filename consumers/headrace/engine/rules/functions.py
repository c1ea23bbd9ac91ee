"""Users' code that runs outside any run: trigger functions, the keys of groups, and queries.

A call names its function instead of holding it, so that it can be sent to another process.
"""

import inspect
from typing import Any, Literal
from uuid import UUID

from msgspec import Struct

from headrace.engine.failures import describe
from headrace.flows import expressions
from headrace.flows.expressions import ExpressionError
from headrace.flows.fields import fit_input
from headrace.flows.templates import Template
from headrace.flows.values import CODEC, as_text
from headrace.model import payloads
from headrace.model.durations import to_datetime
from headrace.model.errors import BadInput, Code
from headrace.model.records import Record
from headrace.model.runs import Failure, failure
from headrace.model.topics import kafka_topic
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.catalog import Catalog
from headrace.sdk.codec import encode
from headrace.sdk.groups import key_text
from headrace.sdk.triggers import OnRow, OnRowDate, OnTopic, RowChange, TopicRecord


class RowFilterCall(Struct, array_like=True, tag=True, gc=False):
    """A call of a trigger's `when`, which gives whether the row matches. `change` is a RowChange as JSON."""

    workflow: str
    trigger: int
    change: bytes


class IdentifyCall(Struct, array_like=True, tag=True, gc=False):
    """A call of a topic trigger's functions, which give the run's workspace and id. `value` is the input's JSON."""

    workflow: str
    trigger: int
    record: Record
    value: bytes
    # The one function to call, if not both. What the other would give is None.
    only: Literal["workspace", "run_id"] | None = None


class DecodeCall(Struct, array_like=True, tag=True, gc=False):
    """A call of a topic trigger's `decode`, which gives the input as JSON."""

    workflow: str
    trigger: int
    value: bytes


class QueryCall(Struct, array_like=True, tag=True, gc=False):
    """A call of a query's handler, which gives its answer as JSON."""

    workflow: str
    name: str
    state: bytes
    argument: bytes
    state_types: str = ""
    argument_types: str = ""


class KeyCall(Struct, array_like=True, tag=True, gc=False):
    """A check of one start's input, and a call of its debounce's or batch's `key`, which gives the key as text."""

    workflow: str
    of_batch: bool
    input: bytes
    types: str


class FlowKeyCall(Struct, array_like=True, tag=True, gc=False):
    """As KeyCall, for a flow. `key` is what its document has, and `fields` are those of its input."""

    workflow: str
    of_batch: bool
    input: bytes
    types: str
    key: Any
    fields: dict[str, Any] | None


class ExpressionCall(Struct, array_like=True, tag=True, gc=False):
    """CEL expressions, with what they read. It gives their values as JSON with its types, or an ExpressionError."""

    texts: list[str]
    data: bytes
    types: str


FunctionCall = RowFilterCall | IdentifyCall | DecodeCall | QueryCall | KeyCall | FlowKeyCall | ExpressionCall
_FUNCTIONS: dict[object, str] = {RowFilterCall: "`when`", DecodeCall: "`decode`"}


def evaluate(catalog: Catalog, call: FunctionCall) -> Any:
    """Make the call, and return its result or a Failure."""
    try:
        if isinstance(call, QueryCall):
            return _ask(catalog, call)
        if isinstance(call, ExpressionCall):
            return _expressions(call)
        if isinstance(call, FlowKeyCall):
            return _flow_key(call)
        if isinstance(call, KeyCall):
            return _key(catalog.newest[call.workflow], call)
        trigger = catalog.newest[call.workflow].triggers[call.trigger]
        if isinstance(call, RowFilterCall):
            assert isinstance(trigger, OnRow | OnRowDate)
            return _when(trigger, call)
        assert isinstance(trigger, OnTopic)
        if isinstance(call, DecodeCall):
            assert trigger.decode is not None
            codec = catalog.newest[call.workflow].start_codec
            return encode(trigger.decode(call.value), "the result of `decode`", codec)
        return _identify(trigger, call)
    except BaseException as error:
        why = describe(error, Code.QUERY_FAILED)
        return why if isinstance(call, QueryCall) else failed(call, f"failed: {why.message}", why.type)


def outline(catalog: Catalog) -> set[tuple[str, int, str]]:
    """List the functions that calls can name. Two processes must agree on this to mean the same code by a call."""
    named = {(name, -1, "queries") for name, each in catalog.newest.items() if each.is_entity}
    named |= {(name, -1, "keys") for name in catalog.grouped}
    for name, definition in catalog.newest.items():
        for position, trigger in enumerate(definition.triggers):
            if isinstance(trigger, OnTopic):
                named.add((name, position, f"topic {trigger.topic}"))
            elif trigger.when is not None:
                named.add((name, position, f"worksheet {trigger.worksheet}"))
    return named


def failed(call: FunctionCall, what_happened: str, type: str = "") -> Failure:
    if isinstance(call, QueryCall):
        return failure(Code.QUERY_FAILED, f"The query {call.name} of {call.workflow} {what_happened}", type)
    if isinstance(call, ExpressionCall):
        is_slow = "did not return" in what_happened
        return failure(Code.LIMIT_EXCEEDED, f"the expression {what_happened if is_slow else 'took too much memory'}")
    if isinstance(call, KeyCall | FlowKeyCall):
        control = "batch" if call.of_batch else "debounce"
        return failure(Code.KEY_FAILED, f"The key function of the {control} of {call.workflow} {what_happened}", type)
    function = _FUNCTIONS.get(call.__class__, "`run_id` or `workspace`")
    return failure(Code.TRIGGER_FAILED, f"The {function} function of {call.workflow} {what_happened}", type)


def _ask(catalog: Catalog, call: QueryCall) -> bytes:
    shape = catalog.newest[call.workflow].shape
    method, signature = shape.handler("query", call.name)
    entity = shape.load(payloads.with_types(call.state, call.state_types))
    answer = signature.result.store(method(entity, *signature.arguments(call.argument, call.argument_types)))
    payloads.check_limits(answer, f"the answer to the query {call.name}")
    return answer


def _key(definition: WorkflowDefinition, call: KeyCall) -> str | Failure:
    try:
        value = definition.item.decode(call.input, call.types)
    except BadInput as error:
        is_list = definition.batch is not None and call.input.startswith(b"[")
        return failure(error.code, error.message + "; each start of a batch takes one item, not a list" * is_list)
    control = definition.batch if call.of_batch else definition.debounce
    return key_text(control.key(value)) if control and control.key else ""


def _flow_key(call: FlowKeyCall) -> str | Failure:
    try:
        scope = {"input": fit_input(call.fields, CODEC.decode(call.input, call.types))}
    except BadInput as error:
        return failure(error.code, error.message)
    template = Template(call.key, ())
    try:
        key = template.fill(expressions.evaluate([each.text for each in template.expressions], scope))
    except ExpressionError as error:
        return failed(call, f"failed: {error.message}")
    return "" if call.key is None else failed(call, "gave null") if key is None else as_text(key)


def _expressions(call: ExpressionCall) -> tuple[bytes, str] | ExpressionError | Failure:
    try:
        data = CODEC.encode(expressions.evaluate(call.texts, CODEC.decode(call.data, call.types)))
        payloads.check_limits(data, "what the expression gave")
    except ExpressionError as error:
        return error
    except BadInput as error:
        return failure(error.code, error.message)
    return bytes(data), payloads.types_of(data)


def _when(trigger: OnRow | OnRowDate, call: RowFilterCall) -> bool:
    assert trigger.when is not None
    verdict = trigger.when(RowChange(**payloads.decode(call.change)))
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise TypeError("it returned a coroutine, which nothing awaits")
    return bool(verdict)


def _identify(trigger: OnTopic, call: IdentifyCall) -> tuple[str | None, str | None]:
    record = call.record
    given = TopicRecord(
        value=trigger.decode(record.value)
        if trigger.decode and record.value is not None
        else payloads.decode(call.value),
        key=None if record.key is None else record.key.decode(errors="backslashreplace"),
        headers={name: value.decode(errors="backslashreplace") for name, value in (record.headers or {}).items()},
        topic=kafka_topic(record.lane, ""),
        partition=record.partition,
        offset=record.offset,
        timestamp=to_datetime(record.timestamp_ms),
    )
    workspace = None if call.only == "run_id" else trigger.workspace
    workspace = _name(workspace(given), "workspace") if callable(workspace) else workspace
    run_id = None if call.only == "workspace" else trigger.run_id
    return workspace, None if run_id is None else _name(run_id(given), "run_id")


def _name(value: object, function: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise BadInput(Code.INVALID_RESULT, f"`{function}` gave {type(value).__name__}, not text or a whole number")
    return payloads.check_name(str(value), f"the result of `{function}`")
