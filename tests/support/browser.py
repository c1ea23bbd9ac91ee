"""A headless browser for the console's tests. `python -m tests.support.browser` installs one if there is none."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlencode

_BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WIDTHS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}
_TIMEOUT_MS = 60_000
# The console's wait between refreshes is shortened, so that tests take less time and meet more refreshes.
_HURRY = "const wait = setTimeout; window.setTimeout = (then, ms) => wait(then, ms === 3000 ? 300 : ms);"
_TOO_WIDE = """[document.documentElement, ...document.querySelectorAll("dialog[open]")]
    .some((node) => node.scrollWidth > node.clientWidth)"""


def installed():
    return next(filter(None, map(shutil.which, (os.environ.get("CHROMIUM", ""), *_BROWSERS))), None)


@contextmanager
def chromium():
    """With none installed, Playwright looks for its own, and says how to get it."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=installed(), args=_QUIET) as browser:
        yield browser


@contextmanager
def watched_page(browser, width):
    """Fails on any script error, alert or breach of the content security policy, and if the page ends up too wide."""
    faults = []
    with browser.new_context(viewport=WIDTHS[width]) as context:
        page = context.new_page()
        page.set_default_timeout(_TIMEOUT_MS)
        page.add_init_script(_HURRY)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert fits(page)
        page.unroute_all(behavior="ignoreErrors")
    assert not faults


def fits(page):
    return not page.evaluate(_TOO_WIDE)


class Console:
    """The parts of the console, and what a person does with them."""

    def __init__(self, page, url, key=None):
        self.page, self.url, self._key, self._signed_in_with = page, url, key, None
        self.main, self.dialog = page.locator("main"), page.get_by_role("dialog")
        self.toast, self.warning = page.get_by_role("status"), page.locator("#warning")
        self.rows = page.locator("tbody tr")

    def visit(self, name, /, key=None, **parameters):
        if (key := key or self._key) != self._signed_in_with:
            self.page.goto(f"{self.url}healthz")
            self.page.evaluate("key => sessionStorage.setItem('headrace.key', key)", key)
            self._signed_in_with = key
        self.page.goto(f"{self.url}#/{name}?{urlencode(parameters, doseq=True)}")

    def card(self, title):
        return self.page.locator("section", has=self.page.get_by_role("heading", name=title, exact=True))

    def row(self, name):
        return self.rows.filter(has=self.page.get_by_role("link", name=name, exact=True))

    def span(self, name):
        return self.page.locator(".timeline li", has=self.page.locator(".what", has_text=name))

    def button(self, label, within=None):
        return (within or self.page).get_by_role("button", name=label, exact=True)

    def filter(self, **values):
        for name, value in values.items():
            self.page.get_by_role("search").locator(f"[name={name}]").fill(value)
        form = self.page.get_by_role("search").element_handle()
        self.button("Apply").click()
        form.wait_for_element_state("hidden")

    def open(self, label, within=None):
        """Open a dialog, and wait until it has read its facts."""
        self.button(label, within or self.main).click()
        self.dialog.locator("fieldset:not([aria-busy])").wait_for(state="attached")
        assert fits(self.page)

    def confirm(self, **values):
        for name, value in values.items():
            self.dialog.locator(f"[name={name}]").fill(value)
        self.dialog.locator("button.primary").click()

    def act(self, label, within=None, **values):
        self.open(label, within)
        self.confirm(**values)


def _install():
    if os.geteuid() == 0 and shutil.which("apt-get"):
        # Chromium needs a font to draw any text.
        packages = ["--no-install-recommends", "chromium", "fonts-dejavu-core"]
        quietly = {"env": os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, "stdout": subprocess.DEVNULL}
        subprocess.run(["apt-get", "update", "-qq"], check=True, **quietly)
        subprocess.run(["apt-get", "install", "-qq", *packages], check=True, **quietly)
    elif subprocess.run([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]).returncode:
        sys.exit("The console's tests need Chromium or Chrome: install one, or set CHROMIUM to its executable.")


if __name__ == "__main__" and not installed():
    _install()
