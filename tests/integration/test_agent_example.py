"""examples/agent, run as its README says, in a real browser."""

import sys

import httpx
import pytest
from playwright.sync_api import expect

import headrace
from benchmarks.processes import free_ports
from headrace.stack.server import is_free
from tests.support import wait_for
from tests.support.browser import chromium, watched_page
from tests.support.fleet import Worker
from tests.support.processes import HEADRACE, environment

KEPT = "I have looked into your order. "
VOIDED = "The teapot was broken "
PLAN = f"{KEPT}Since the teapot arrived in pieces, I propose a refund. That needs a person's approval. "
WHOLE = f"{PLAN}It is approved, and the refund is on its way. "
RECORD = """addEventListener("DOMContentLoaded", () => {
    const answer = document.querySelector("#answer");
    window.shown = [];
    const note = () => shown.push([answer.textContent, Date.now() / 1000]);
    new MutationObserver(note).observe(answer, { childList: true });
})"""


@pytest.mark.slow
def test_the_back_end_says_what_to_start_first(settings, tmp_path, home):
    [port], variables = free_ports(1), environment(settings) | {"HEADRACE_HOME": str(home)}
    backend = Worker([sys.executable, "examples/agent/backend.py", str(port)], variables, tmp_path / "backend.log")
    try:
        wait_for(lambda: not is_free(port), what=lambda: backend.log)
        response = httpx.post(f"http://127.0.0.1:{port}/refunds", trust_env=False, timeout=60)
    finally:
        backend.kill()
    assert (response.status_code, "Start headrace dev first" in response.text) == (503, True)


@pytest.mark.slow
def test_the_page_ends_with_the_right_text_though_the_worker_was_killed_in_mid_sentence(settings, tmp_path, home):
    variables = environment(settings) | {"HEADRACE_HOME": str(home)}
    console, port = free_ports(2)
    command = [*HEADRACE, "dev", "examples/agent/agent.py", "--port", str(console)]
    started = [dev := Worker(command, variables, tmp_path / "dev.log")]
    try:
        wait_for(lambda: "The console is at" in dev.log, what=lambda: dev.log)
        started.append(
            Worker([sys.executable, "examples/agent/backend.py", str(port)], variables, tmp_path / "backend.log")
        )
        with chromium() as browser, watched_page(browser, "phone") as page:
            wait_for(lambda: not is_free(port), what=lambda: started[1].log)
            page.add_init_script(RECORD)
            page.goto(f"http://127.0.0.1:{port}/")
            page.get_by_role("button", name="Ask the agent").click()
            page.get_by_role("button", name="Approve").click()
            expect(page.get_by_role("status")).to_have_text("Done.")
            run_id, live = page.evaluate("[sessionStorage.run_id, shown]")
            page.reload()
            expect(page.get_by_role("status")).to_have_text("Done.")
            reloaded = [text for text, _ in page.evaluate("shown")]
        with headrace.Client(settings) as client:
            assert client.run(run_id).result(60) == WHOLE
            [crash] = (span for span in client.run(run_id).timeline() if span.kind == "crash")
    finally:
        for process in started:
            process.kill()
            print(process.log)

    assert dev.log.count("The worker was killed by signal 9") == 1
    texts = [text for text, _ in live]
    last_before = texts.index(KEPT + VOIDED)
    assert live[last_before][1] < crash.started.timestamp()
    assert texts[last_before + 1] == KEPT, "the half sentence was dropped, and no more"
    assert all(WHOLE.startswith(text) for text in texts[last_before + 1 :] + reloaded)
    assert texts[-1] == reloaded[-1] == WHOLE
