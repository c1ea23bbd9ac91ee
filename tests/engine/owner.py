"""The least that an owner of a run must do: keep the journal and the inbox, and report on steps. It has no I/O."""

import json

from msgspec import Raw

from headrace.engine.replay.execution import Execution
from headrace.engine.replay.interface import Begin, InboxRead, StepEnded, StepError, StepGone, Tick
from headrace.engine.replay.letting_go import Handover
from headrace.model.features import Feature
from headrace.model.journal import Answer, Consume, decode_entries, encode_entries
from headrace.model.letters import Letter, Unread
from headrace.model.runs import Failure, Head, Status
from headrace.sdk.catalog import Catalog

START = 1_000_000
DECLINED = Failure("STEP_FAILED", "declined", "ValueError")


def head_of(workflow, input=None, **fields):
    return Head(
        **{"epoch": 1, "attempt": 1, "version": 1} | fields,
        key="w/r",
        v=1,
        workspace="w",
        run_id="r",
        workflow=workflow,
        input=json.dumps(input).encode(),
        order="0" * 20,
        created=START,
        status=Status.RUNNING,
        mail=0,
        lane="WorkFlow-Process",
    )


def signal(name, payload, id):
    return Letter("signal", id, name, Raw(json.dumps(payload).encode()))


class Owner:
    def __init__(self, app, head, journal=(), inbox=(), now=START):
        self.execution = Execution(Catalog(app), 64, head, set(Feature))
        # As stored and read back, so that nothing is shared with the execution that wrote it.
        self.journal = decode_entries(encode_entries(list(journal)))
        self.inbox = list(inbox)
        self.steps = {}
        self.now = now
        self.first = self.tell(Begin(list(self.journal), Unread(list(self.inbox))))

    def tell(self, event):
        decision = self.decision = self.execution.handle(event, self.now)
        self.journal += decision.entries
        read = {each.dedupe_id for each in decision.entries if isinstance(each, Consume | Answer)}
        self.inbox = [letter for letter in self.inbox if letter.dedupe_id not in read]
        self.steps |= {call.key: call for call in decision.steps}
        for call in decision.abandoned:
            del self.steps[call.key]
        return decision

    def settle(self, decision):
        """Do what a worker does at once: stop abandoned steps, and tick for what is due."""
        abandoned = list(decision.abandoned)
        while abandoned or (self.decision.wake_at is not None and self.decision.wake_at <= self.now):
            abandoned += self.tell(StepGone(abandoned.pop(), True) if abandoned else Tick()).abandoned

    def succeed(self, key, value=None):
        return self.tell(StepEnded(self.steps.pop(key), json.dumps(value).encode(), self.now))

    def fail(self, key, **how):
        return self.tell(StepEnded(self.steps.pop(key), StepError(DECLINED, **how), self.now))

    def deliver(self, letter):
        self.inbox.append(letter)
        return self.tell(InboxRead(Unread(list(self.inbox))))

    def skip_to(self, now):
        self.now = now
        return self.tell(Tick())

    def unclaim(self, **known):
        return self.execution.unclaim(Handover(**{"unfinished": False, "mail": 0, "worker": "me"} | known), self.now)
