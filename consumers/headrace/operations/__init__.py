"""What operators see and do. The command line and the HTTP API are both written on it."""

from headrace.client.connection import Connection
from headrace.client.limits import LimitOperations
from headrace.client.locks import AsyncLocks
from headrace.client.retention import AsyncRetention
from headrace.client.runs import RunOperations
from headrace.client.step_limits import AsyncStepLimits
from headrace.client.workflows import WorkflowOperations
from headrace.client.workspaces import AsyncWorkspaces
from headrace.operations.backlog import BacklogOperations
from headrace.operations.dead_letters import DeadLetterOperations


class Operations:
    """All operations, on one connection.

    Every call raises Unavailable in an outage, BadInput for a bad argument, and Refused if it does not apply.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.runs = RunOperations(connection)
        self.backlog = BacklogOperations(connection)
        self.dead_letters = DeadLetterOperations(connection)
        self.limits = LimitOperations(connection)
        self.workflows = WorkflowOperations(connection)
        self.workspaces = AsyncWorkspaces(connection)
        self.retention = AsyncRetention(connection)
        self.step_limits = AsyncStepLimits(connection)
        self.locks = AsyncLocks(connection)
