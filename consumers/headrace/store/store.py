"""The whole store, on one database."""

from headrace.model.flows import FlowVersion
from headrace.model.large_values import Reference
from headrace.store.controls import Controls
from headrace.store.database import Database
from headrace.store.due import DueRuns
from headrace.store.erasures import Erasures
from headrace.store.expiry import Expiry
from headrace.store.flows import Flows
from headrace.store.fork_copies import ForkCopies
from headrace.store.groups import Groups
from headrace.store.heads import Heads
from headrace.store.held import HeldRuns
from headrace.store.hooks import Hooks
from headrace.store.inbox import Inbox
from headrace.store.journal import Journal
from headrace.store.large_values import LargeValues
from headrace.store.locks import Locks
from headrace.store.meters import Meters
from headrace.store.schema import INDEXES
from headrace.store.shown_mail import ShownMail
from headrace.store.step_limits import StepLimits
from headrace.store.step_tickets import StepTickets
from headrace.store.streams import StreamLogs
from headrace.store.workers import Workers


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.now = database.now_ms
        self.heads = Heads(database)
        self.journal = Journal(database)
        self.streams = StreamLogs(database)
        self.inbox = Inbox(database)
        self.hooks = Hooks(database)
        self.shown_mail = ShownMail(database)
        self.fork_copies = ForkCopies(database)
        self.values = LargeValues(database)
        self.due = DueRuns(database)
        self.held = HeldRuns(database)
        self.groups = Groups(database)
        self.flows = Flows(database)
        self.workers = Workers(database)
        self.meters = Meters(database)
        self.controls = Controls(database)
        self.locks = Locks(database)
        self.step_limits = StepLimits(database)
        self.step_tickets = StepTickets(database)
        self.expiry = Expiry(database)
        self.erasures = Erasures(database)

    async def prepare(self) -> None:
        await self.database.prepare(INDEXES)
        await self.database.sync_clock()

    async def load(self, key: str, needed: Reference | FlowVersion) -> bytes | None:
        """What a run's replay has paused for. Raises KeyMissing."""
        return await (self.flows.document(needed) if isinstance(needed, FlowVersion) else self.values.get(key, needed))
