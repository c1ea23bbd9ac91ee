"""A headless browser for the console's tests. `python -m tests.support.browser` installs one if there is none."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

_BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def installed():
    return next(filter(None, map(shutil.which, (os.environ.get("CHROMIUM", ""), *_BROWSERS))), None)


@contextmanager
def chromium():
    """With none installed, Playwright looks for its own, and says how to get it."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=installed(), args=_QUIET) as browser:
        yield browser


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
