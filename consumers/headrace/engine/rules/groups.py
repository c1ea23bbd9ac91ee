"""Debounce and batches: which group a start joins, when that closes, and what its run is given."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.engine.rules.functions import FlowKeyCall, KeyCall
from headrace.flows.definition import Outline, batch_of, debounce_of
from headrace.model.durations import to_ms
from headrace.model.groups import BATCH, DEBOUNCE, Control, Group, Member
from headrace.model.large_values import own_types, reference_of
from headrace.model.payloads import MAX_BYTES, MAX_TYPES_BYTES
from headrace.model.runs import Head, order_at
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.groups import Batch, Debounce
from headrace.sdk.steps import chain_of
from headrace.sdk.values import shapes

# With room for the message that restarts the run.
BATCH_BYTES = MAX_BYTES - 10_000
# Types count for more, so that those of a full batch are within their own limit.
_TYPES_WEIGHT = -(-MAX_BYTES // MAX_TYPES_BYTES)


class Controls(NamedTuple):
    """The debounce and the batch of a workflow or a flow."""

    debounce: Debounce | None
    batch: Batch | None
    source: WorkflowDefinition | Outline

    @classmethod
    def of_flow(cls, outline: Outline) -> "Controls":
        debounce, batch = outline.debounce, outline.batch
        return cls(
            None if debounce is None else debounce_of(debounce), None if batch is None else batch_of(batch), outline
        )

    @property
    def first(self) -> Control | None:
        return DEBOUNCE if self.debounce else BATCH if self.batch else None

    def call_for(self, head: Head, json: bytes, types: str) -> KeyCall | FlowKeyCall | None:
        """What checks this input and gives its key. None if there is nothing to check, and the key is empty."""
        of_batch, source = head.joins == BATCH, self.source
        if (control := self.batch if of_batch else self.debounce) is None:
            return None
        if isinstance(source, WorkflowDefinition):
            is_needed = control.key is not None or not source.item.hint.is_any
            return KeyCall(head.workflow, of_batch, json, types) if is_needed else None
        key = ((source.batch if of_batch else source.debounce) or {}).get("key")
        is_needed = key is not None or source.fields is not None
        return FlowKeyCall(head.workflow, of_batch, json, types, key, source.fields) if is_needed else None


def group_of(head: Head, controls: Controls, key: str) -> Group:
    digest = hashlib.blake2b(key.encode(), digest_size=10).hexdigest()
    scope = (head.workspace, head.workflow)
    if head.joins == BATCH and (batch := controls.batch):
        return Group(*scope, BATCH, to_ms(batch.max_wait), to_ms(batch.max_wait), batch.max_size, digest)
    if head.joins == DEBOUNCE and (debounce := controls.debounce):
        return Group(*scope, DEBOUNCE, to_ms(debounce.period), to_ms(debounce.max_wait), 0, digest)
    # A deploy has removed the control since the start came, so it goes on at once, and alone.
    return Group(*scope, DEBOUNCE, 0, 0, 0, head.order)


def batch_share(head: Head) -> int:
    """How much of `BATCH_BYTES` its input takes. A large value takes all of it."""
    if not head.types:
        return len(head.input) + 1
    return BATCH_BYTES if reference_of(head.types) else len(head.input) + 1 + _TYPES_WEIGHT * len(head.types)


def place_of(member: Member) -> str:
    """Its place by record timestamp. A delayed start's is its time."""
    return member.order if member.not_before is None else order_at(member.not_before) + member.order


def closes_at(group: Group, first_arrival: int, last_arrival: int) -> int:
    return min(last_arrival + group.period_ms, first_arrival + group.max_wait_ms)


def full_batches(members: Iterable[Member], max_size: int) -> tuple[list[list[Member]], list[Member]]:
    """Cut off the batches that have no room for more, and return them and the rest."""
    batches: list[list[Member]] = []
    rest: list[Member] = []
    size_bytes = 0
    for member in members:
        if rest and size_bytes + member.size > BATCH_BYTES:
            batches.append(rest)
            rest, size_bytes = [], 0
        rest.append(member)
        size_bytes += member.size
        if len(rest) == max_size or size_bytes >= BATCH_BYTES:
            batches.append(rest)
            rest, size_bytes = [], 0
    return batches, rest


def joint_cause(members: Iterable[Member]) -> tuple[str, ...]:
    """The longest chain, which is the depth so far, with every other workflow that led to any member."""
    chains = sorted(dict.fromkeys(each.cause for each in members), key=len, reverse=True)
    others = dict.fromkeys(name for chain in chains[1:] for name in chain if name not in chains[0])
    return chain_of((*others, *chains[0]))


def cause_bearers(members: Sequence[Member]) -> list[Member]:
    """A few members whose joint cause is that of them all."""
    bearers, seen = [max(members, key=lambda each: len(each.cause))], set[str]()
    for member in members:
        if len(seen) < 60 and not seen.issuperset(member.cause):
            bearers.append(member)
            seen.update(member.cause)
    return bearers


def as_list(heads: Sequence[Head]) -> tuple[bytes, str]:
    """The JSON and the types of a list of these inputs. At most one is a large value."""
    json = b"[%b]" % b",".join(head.input for head in heads)
    if not any(head.types for head in heads):
        return json, ""
    items = [shapes.unpack(own_types(head.types)) for head in heads]
    types = "" if all(each is None for each in items) else shapes.pack(["items", ["builtins", "list"], items])
    reference = reference_of(heads[0].types)
    return json, reference.ahead_of(types) if reference else types
