"""A date trigger with a `when`, and a row trigger on the same worksheet."""

from datetime import timedelta

import headrace

app = headrace.App()


@app.workflow(trigger=headrace.OnRowDate("deals", "due", offset=timedelta(days=-3), when=lambda c: c.row["open"]))
async def remind(ctx, change: headrace.RowChange):
    return change.row_id


@app.workflow(trigger=headrace.OnRow("deals"))
async def edited(ctx, change: headrace.RowChange):
    return change.row_id
