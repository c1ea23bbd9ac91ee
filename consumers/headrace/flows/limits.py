"""What one flow may be and cost. `docs/flows.md` lists these."""

from headrace.model.payloads import MAX_BYTES

DOCUMENT_BYTES = 64_000
# With aliases expanded.
DOCUMENT_VALUES = 10_000
DOCUMENT_DEPTH = 50
STEPS = 200
NESTING = 8
TRIGGERS = 10
FIELDS = 100
EXPRESSION_CHARACTERS = 2000
FLOWS_A_WORKSPACE = 200

ROUNDS = 1000
# For a `while` with no `max`.
USUAL_ROUNDS = 100
CONCURRENCY = 50
ATTEMPTS = 100
STEPS_A_RUN = 10_000
SUB_PROCESS_DEPTH = 10
VALUE_BYTES = MAX_BYTES
VALUE_BYTES_A_RUN = 16_000_000
# What one step's expressions read.
READ_BYTES = 4_000_000
# How many of one step's expressions may be evaluated outside the sandbox.
QUICK_EXPRESSIONS = 50
