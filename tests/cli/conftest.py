import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from browsing import chromium, find_chromium, viewing
from viewed_runs import make_run

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("TOOLGYM_REQUIRE_BROWSER") else pytest.skip)(
            "there is no Chromium on PATH"
        )
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message))
    page.on(
        "request", lambda each: re.match("file:|data:|http://127.0.0.1:", each.url) or faults.append(each)
    )
    yield page
    assert (faults, page.evaluate("window.ran"), page.locator("img:not(.image img)").count()) == ([], None, 0)
    page.close()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    make_run((folder := tmp_path_factory.mktemp("runs")) / "<i>first")
    make_run(folder / "second", "seed=1", steps=2)
    return folder


@pytest.fixture(scope="module", params=["server", "file"])
def address(request, runs, tmp_path_factory):
    if request.param == "server":
        with viewing(runs) as address:
            yield address
    else:
        file = tmp_path_factory.mktemp("page") / "runs.html"
        subprocess.run([sys.executable, "-m", "toolgym_cli", "view", runs, "--html", file], check=True)
        yield file.as_uri()
