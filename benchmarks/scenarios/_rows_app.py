"""1,000 row triggers of each of two kinds, and two more for the flood."""

import os
import time

import headrace
from headrace import Context, OnRow, RowChange

APP = "benchmarks.scenarios._rows_app:app"
KIND_VARIABLE = "BENCHMARK_TRIGGERS"
TRIGGERS = 1000
COLUMNS = 10
# With `fields`, each worksheet has a trigger per column. With `when`, it has one, and every event calls it.
WORKSHEETS = {"fields": TRIGGERS // COLUMNS, "when": TRIGGERS}

app = headrace.App()


@app.step
async def seconds_since(sent: float) -> float:
    return time.time() - sent


def _install(name: str, trigger: OnRow) -> None:
    async def triggered(ctx: Context, change: RowChange) -> float:
        return await ctx.step(seconds_since, change.row["sent"])

    app.workflow(name=name, trigger=trigger)(triggered)


if kind := os.environ.get(KIND_VARIABLE):
    for number in range(TRIGGERS):
        sheet = f"sheet-{number % WORKSHEETS[kind]}"
        if kind == "fields":
            _install(f"w{number}", OnRow(sheet, fields=[f"c{number // WORKSHEETS[kind]}"]))
        else:
            _install(f"w{number}", OnRow(sheet, when=lambda change: change.row["c0"] == "changed"))
_install("quiet", OnRow("quiet"))
_install("loud", OnRow("loud", when=lambda change: change.row["c0"] == "changed"))
