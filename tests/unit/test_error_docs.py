import re

from headrace.model.errors import Code
from tests.support.processes import ROOT


def test_every_code_has_one_row_with_a_cause_and_a_remedy():
    rows = re.findall(r"^\| `([A-Z_]+)` \|(.*)\|$", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    assert sorted(code for code, _ in rows) == sorted(Code)
    for code, cells in rows:
        cause, remedy = cells.split("|")
        assert cause.strip() and remedy.strip(), code
