"""The Python reference is what the code says today."""

import runpy

from tests.support.processes import ROOT


def test_it_is_not_stale():
    generator = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run `make api`"
