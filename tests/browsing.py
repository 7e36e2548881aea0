"""A real browser, and a real `toolgym view` for it to look at."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_STAY_AT_HOME = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def chromium():
    with sync_playwright() as driver:
        yield (browser := driver.chromium.launch(executable_path=find_chromium(), args=_STAY_AT_HOME))
        browser.close()


@contextmanager
def viewing(*paths):
    command = [sys.executable, "-m", "toolgym_cli", "view", *map(str, paths)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
