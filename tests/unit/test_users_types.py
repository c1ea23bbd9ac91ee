"""A user's type checker sees through `ctx` and the client."""

import re
import subprocess
import sys

from tests.support.processes import ROOT

PROGRAM = """
from typing import assert_type

import headrace
from headrace.testing import Kit

app = headrace.App()

@app.step
def price(sku: str, count: int) -> float: return 1.0

@app.step(timeout=5)
async def label(count: int) -> str: return ""

@app.workflow(version=2, schedule=headrace.Cron("@daily", input=1))
async def child(ctx: headrace.Context, count: int) -> bytes: return b""

@app.workflow
async def bare(ctx: headrace.Context) -> bool: return True

@app.workflow
async def parent(ctx: headrace.Context) -> None:
    assert_type(await ctx.step(price, "bolt", 2), float)
    assert_type(await ctx.step(label, 2), str)
    assert_type(await ctx.child(child, 2), bytes)
    assert_type(await ctx.child(bare), bool)
    assert_type(await ctx.child(child, 2, detached=True), str)
    assert_type(await ctx.all(ctx.step(label, 1), ctx.step(label, 2)), list[str])
    assert_type(await ctx.race(ctx.step(label, 1), ctx.step(label, 2)), tuple[int, str])
    assert_type(await ctx.map(label, [1, 2]), list[str])
    assert_type(await ctx.map(child, [1, 2]), list[bytes])
    assert_type(await ctx.wait_for_signal("go", type=int), int)
    await ctx.step(price, 2, "bolt")  # wrong
    await ctx.step(label)  # wrong
    await ctx.child(child, "two")  # wrong
    ctx.compensate(label, "two")  # wrong

assert_type(headrace.Client().start(child, 2).result(), bytes)
assert_type(Kit(app).client.start(bare).result(), bool)
"""


def test_results_have_their_types_and_wrong_arguments_are_errors(tmp_path):
    (program := tmp_path / "users_program.py").write_text(PROGRAM)
    # Run from the checkout, whose cache has the libraries' types.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"users_program.py:(\d+): error", report))) == wrong, report
