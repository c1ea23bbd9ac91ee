"""The programs in the pages on streams and long steps, as they are printed."""

import re

from headrace.testing import Kit
from tests.support.processes import ROOT


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def program(page):
    names = {"__name__": __name__, "Kit": Kit}
    exec(blocks(page)[0], names)
    return names


def test_the_streaming_answer():
    names = program("streams.md")
    with Kit(names["app"]) as kit:
        assert names["read_answer"](kit.client.start("chat", "why?")) == "You asked: why?"


def test_the_long_export_and_its_test():
    names = program("long-steps.md")
    with Kit(names["app"]) as kit:
        assert [chunk.value for chunk in kit.client.start("report", 2).stream("lines")] == ["page 0\n", "page 1\n"]
    [test] = (block for block in blocks("testing.md") if "next_call" in block)
    exec(test, names)
