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
def viewing(*arguments):
    command = [sys.executable, "-m", "toolgym_cli", "view", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def chart(page, title):
    return page.get_by_role("img", name=f"{title} by step", exact=True)


def curves(page, title):
    """Each line's values by its label, without the marks and bands beside it."""
    script = """canvas => Chart.getChart(canvas).data.datasets
        .filter(each => each.line && !each.yAxisID)
        .map(each => [each.label, each.data.map(point => point.y)])"""
    return dict(chart(page, title).evaluate(script))


def pixel(page, title, x, y):
    script = """(canvas, [x, y]) => {
        const { scales } = Chart.getChart(canvas);
        return { x: scales.x.getPixelForValue(x), y: scales.y.getPixelForValue(y) };
    }"""
    return chart(page, title).evaluate(script, [x, y])


def entry(page, name):
    return page.locator("#runs > li").filter(has=page.get_by_role("checkbox", name=name, exact=True))
