"""Seconds from typing `toolgym view` to a page with its curves and episodes, for a very long run.

The run is a real one's steps, repeated. Its peer is the same page for that short run.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from toolgym_trainer.run.folder import RunFolder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import chromium, viewing

ABSENT = {"search_all": "no episode says this", "search_common_words": "expression the calculator"}


def lengthen(short: RunFolder, long: RunFolder, episodes: int) -> None:
    shutil.copytree(short.path, long.path, ignore=shutil.ignore_patterns("checkpoints", "metrics.jsonl"))
    for step, line in enumerate(itertools.cycle(short.metrics()), 1):
        shutil.copy(short.episodes("step", line["step"]), long.episodes("step", step))
        long.log(line | {"step": step})
        if (episodes := episodes - line["episodes"]) <= 0:
            return


def wait_for(page, status: str) -> None:
    """Playwright's own waiting looks only twice a second, and competes for the CPU."""
    page.evaluate(
        """async status => {
            const deadline = Date.now() + 600_000;
            while (!document.querySelector("[role=status]")?.textContent.includes(status)) {
                if (Date.now() > deadline) throw new Error(`The page never said: ${status}`);
                await new Promise(resolve => setTimeout(resolve, 10));
            }
        }""",
        status,
    )


def seconds_to_open(browser, path: Path, search: str = "") -> float:
    with browser.new_page() as page:
        started = time.perf_counter()
        if path.is_file():
            page.goto(path.as_uri(), wait_until="commit")
            wait_for(page, "The newest")
            return time.perf_counter() - started
        with viewing(path) as address:
            page.goto(address)
            wait_for(page, "The newest")
            if search:
                started = time.perf_counter()
                page.get_by_role("searchbox").fill(search)
                wait_for(page, "0 found")
            return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="such as the quick start's")
    parser.add_argument("--episodes", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        long, file = Path(scratch, "long"), Path(scratch, "long.html")
        lengthen(RunFolder(arguments.run), RunFolder(long), arguments.episodes)
        started = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "toolgym_cli", "view", long, "--html", file])
        figures = {"write_file": time.perf_counter() - started, "file_mib": file.stat().st_size / 2**20}
        for name, path in {"open_short": arguments.run, "open_long": long, "open_file": file}.items():
            figures[name] = median(seconds_to_open(browser, path) for _ in range(5))
        for name, text in ABSENT.items():
            figures[name] = median(seconds_to_open(browser, long, text) for _ in range(5))
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
