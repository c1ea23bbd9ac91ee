"""A flow's webhook: its address, and the start that a request to it stands for."""

import hashlib
from typing import NamedTuple

import msgspec
from msgspec import Raw

from headrace.client import hook_payloads
from headrace.client.connection import Connection, new_id
from headrace.flows.definition import decode_outline
from headrace.flows.fields import Fields, fit_input
from headrace.model import payloads
from headrace.model.encrypted import decrypted
from headrace.model.errors import HookNotFound, Refused
from headrace.model.flows import FlowEntry, FlowVersion
from headrace.model.hooks import is_token
from headrace.model.messages import Start
from headrace.store.webhooks import Webhooks

PATH = "/api/v1/webhooks"
# What a form's text stands for. Fitting the input converts the other types.
_SCHEMAS = {"list": {"type": "array"}, "object": {"type": "object"}}


class Webhook(NamedTuple):
    workspace: str
    flow: str
    fields: Fields | None


class _Input(msgspec.Struct):
    input: dict[str, dict[str, object]] | None = None


async def address(connection: Connection, entry: FlowEntry, *, renew: bool, server: str | None = None) -> str:
    """`server` stands in for a missing `public_url`. With neither, the address is only a path."""
    if not _has_webhook(entry):
        raise Refused(f"The flow {entry.name} has no webhook; add `trigger: {{webhook: {{}}}}` and publish it again")
    await connection.prepare(entry.workspace)
    webhooks = Webhooks(connection.store.database)
    if renew:
        await webhooks.renew(entry.workspace, entry.name)
    return f"{connection.settings.public_url or server or ''}{PATH}/{await webhooks.token(entry.workspace, entry.name)}"


async def find(connection: Connection, token: str) -> Webhook:
    """Raises HookNotFound unless the token would start a flow. Nothing is cached, so a renewal holds at once."""
    store = connection.store
    await connection.prepare()
    if is_token(token) and (names := await Webhooks(store.database).find(token)):
        entry = await store.flows.entry(*names)
        if entry and entry.version and not entry.disabled and _has_webhook(entry):
            document = await store.flows.document(FlowVersion(*names, entry.version))
            if document is not None and not await store.erasures.closed_among([entry.workspace]):
                return Webhook(*names, msgspec.json.decode(decrypted(document, "The flow"), type=_Input).input)
    raise HookNotFound(
        "No flow has this address: it is mistyped or has been renewed, or the flow is disabled or deleted"
    )


def start_of(webhook: Webhook, body: bytes, content_type: str, idempotency_key: str | None) -> Start:
    """Raises BadInput for a body that cannot be read, or does not fit the flow's fields."""
    properties = {name: _SCHEMAS.get(each["type"], {"type": "string"}) for name, each in (webhook.fields or {}).items()}
    payload = hook_payloads.input_of(body, content_type, {"type": "object", "properties": properties})
    fit_input(webhook.fields, payloads.decode(payload))
    return Start(
        workspace=webhook.workspace, workflow=webhook.flow, run_id=_run_id(webhook, idempotency_key), input=Raw(payload)
    )


def _run_id(webhook: Webhook, idempotency_key: str | None) -> str:
    """A key never leads to a run of another flow, or to one that the API has started with the same key."""
    if idempotency_key is None:
        return new_id()
    return hashlib.blake2b(f"{webhook.flow}/{idempotency_key}".encode(), digest_size=16, person=b"webhook").hexdigest()


def _has_webhook(entry: FlowEntry) -> bool:
    return any(kind == "webhook" for kind, _ in decode_outline(entry.outline).triggers)
