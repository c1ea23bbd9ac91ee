"""The row trigger example, as its README runs it."""

import json
import subprocess
import sys
from contextlib import ExitStack

from tests.support import wait_for
from tests.support.processes import HEADRACE, ROOT, environment

EXAMPLE = ROOT / "examples" / "row_trigger"


def test_a_paid_order_gets_one_invoice_and_a_later_edit_gets_another(fleet, settings, tmp_path):
    shop = {"SHOP_DATABASE": settings.mongo.database}
    options = {"env": environment(settings, delivery__dead_after_seconds=10) | shop, "cwd": EXAMPLE}

    def order(*arguments):
        return json.loads(subprocess.check_output([sys.executable, "order.py", "17", *arguments], **options))

    with ExitStack() as stack:

        def start(name, *command):
            with (tmp_path / name).open("wb") as log:
                process = subprocess.Popen(command, stdout=log, stderr=log, **options)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return (tmp_path / name).read_text

        billing = start("billing", sys.executable, "billing.py", "0")
        watcher = start("watcher", *HEADRACE, "watch", "orders", "--source-database", shop["SHOP_DATABASE"])
        url = wait_for(lambda: "\n" in billing() and billing().split()[2])
        worker = fleet.start(EXAMPLE / "app.py", env=shop | {"BILLING_URL": url}, delivery__dead_after_seconds=10)
        wait_for(lambda: "watching" in watcher(), what=watcher)

        def wait_for_write_backs(count):
            wait_for(lambda: worker.metric("headrace_trigger_loops_stopped_total") == count, interval=0.2)

        order("--status", "new", "--total", "120")
        order("--status", "paid")
        wait_for_write_backs(1)
        assert order()["invoice"] == "INV-1"
        order("--total", "150")
        wait_for_write_backs(2)
        assert order()["invoice"] == "INV-2"
        assert billing().count("Issued") == worker.metric("headrace_row_matches_total") == 2
