"""The workflows of the fixture of merged starts. They must stay as they are."""

import headrace

app = headrace.App()
# The first release has no such controls, and its workers import this too.
BATCH = {"batch": headrace.Batch(max_size=2, max_wait=3600)} if hasattr(headrace, "Batch") else {}
DEBOUNCE = {"debounce": headrace.Debounce(len, period=3600, max_wait=3600)} if BATCH else {}


@app.workflow(**BATCH)
async def batched(ctx, values):
    return values


@app.workflow(**DEBOUNCE)
async def debounced(ctx, text):
    return text
