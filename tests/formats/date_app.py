"""The workflows of the fixture of row dates. They must stay as they are."""

import headrace

app = headrace.App()
# The first release has no such trigger, and its workers import this too.
DATE = {"trigger": headrace.OnRowDate("deals", "due", past="fire")} if hasattr(headrace, "OnRowDate") else {}


@app.workflow(**DATE)
async def remind(ctx, change):
    return change["row"]["name"]


@app.workflow(trigger=headrace.OnRow("deals"))
async def edited(ctx, change):
    return change["row_id"]
