"""The README's program, run as it says."""

import re
import subprocess
import sys

from tests.support.processes import ROOT, environment


def test_the_program_prints_a_receipt(fleet, settings, cli, tmp_path):
    program = tmp_path / "shop.py"
    program.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    fleet.start(program, delivery__dead_after_seconds=10)

    printed = subprocess.check_output([sys.executable, program], env=environment(settings), text=True)

    assert re.fullmatch(r"receipt-[0-9a-f]{8}\n", printed)
    shown = cli("runs", "show", "order-17", "--workspace", "acme").stdout
    assert "COMPLETED" in shown
    assert "charge" in shown


def test_links_in_the_manual_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
