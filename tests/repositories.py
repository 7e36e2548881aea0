"""A small project with a real history, its issue in each public set's layout, and an image that holds it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from harbor_tasks import IMAGE, add_pytest
from toolgym.checks.subject import play, solving
from toolgym_sandboxes.interface import find_backend
from toolgym_tasks.repo.patches import make_patch

FIXED = '''\
def total(prices, discount=0):
    """The sum, less a percentage."""
    return sum(prices) * (100 - discount) // 100


def is_free(prices, limit=50):
    return total(prices) >= limit and len(prices) > 0
'''
BROKEN = FIXED.replace("100 - discount", "100 + discount")
OLD_TESTS = """\
import unittest

from shop.cart import is_free, total


class CartTests(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(total([1, 2]), 3)

    def test_nothing(self):
        self.assertEqual(total([]), 0)

    def test_limit(self):
        self.assertTrue(is_free([50]))

    def test_under_the_limit(self):
        self.assertFalse(is_free([49]))
"""
NEW_TESTS = f"""{OLD_TESTS}
    def test_discount(self):
        self.assertEqual(total([100], 10), 90)

    def test_half(self):
        self.assertEqual(total([10], 50), 5)
"""
SOURCE, TESTS = "shop/cart.py", "tests/test_cart.py"
BASE = {"shop/__init__.py": "", SOURCE: BROKEN, "tests/__init__.py": "", TESTS: OLD_TESTS}
FAILING, PASSING = ("discount", "half"), ("sum", "nothing", "limit", "under_the_limit")
ROW = {
    "instance_id": "acme__shop-1",
    "repo": "acme/shop",
    "problem_statement": "A discount raises the total.",
    "patch": make_patch({SOURCE: BROKEN}, {SOURCE: FIXED}),
    "test_patch": make_patch({TESTS: OLD_TESTS}, {TESTS: NEW_TESTS}),
    "FAIL_TO_PASS": [f"{TESTS}::CartTests::test_{name}" for name in FAILING],
    "PASS_TO_PASS": [f"{TESTS}::CartTests::test_{name}" for name in PASSING],
}
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
cd /testbed
git checkout {commit} {tests}
git apply -v - <<'END'
{patch}
END
: '>>>>> Start Test Output'
{command}
: '>>>>> End Test Output'
git checkout {commit} {tests}
"""


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8", newline="")
    return folder


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=", *arguments]
    return subprocess.check_output(command, text=True).strip()


def make_clone(folder):
    """Return the commit with the bug. The fix is in a later commit, which has a tag."""
    for files in (BASE, {SOURCE: FIXED, TESTS: NEW_TESTS}):
        git(write(folder, files), "init", "-q")
        git(folder, "add", "-A")
        git(folder, "commit", "-qm", "Work")
    git(folder, "tag", "v2")
    return git(folder, "rev-parse", "HEAD~")


def build_images(context):
    """Return the bug's commit, and images at that commit, at the fix, and as R2E-Gym lays one out."""
    commit = make_clone(context / "testbed")
    libraries = re.findall(
        r"/\S*/lib(?:pcre2|z)\S*", subprocess.check_output(["ldd", "/usr/bin/git"], text=True)
    )
    (context / "lib").mkdir()
    for library in libraries:
        shutil.copy(library, context / "lib")
    shutil.copy("/usr/bin/git", context)
    write(context, {"r2e_tests/test_1.py": NEW_TESTS, "run_tests.sh": "python3 -m pytest -rA r2e_tests\n"})
    common = f"FROM {IMAGE}\n{add_pytest(context)}COPY git /usr/bin/\nCOPY lib /usr/local/lib\n"
    common += "ENV LD_LIBRARY_PATH=/usr/local/lib\nCOPY testbed /testbed\nWORKDIR /testbed\n"
    at_base = f"RUN git checkout -qf {commit}\n"
    endings = {
        "base": at_base,
        "fixed": "",
        "r2e": f"{at_base}COPY r2e_tests /r2e_tests\nCOPY run_tests.sh /testbed/\n",
    }
    images = {}
    for name, ending in endings.items():
        Path(context, "Dockerfile").write_text(common + ending)
        images[name] = find_backend("docker")().build(context, 600)
    return commit, images


def rows_of(commit, images):
    def script(command):
        return EVAL_SCRIPT.format(commit=commit, tests=TESTS, patch=ROW["test_patch"], command=command)

    row = ROW | {"base_commit": commit, "version": "1"}
    bench = row | {"image": images["base"], "eval_type": "pass_and_fail"}
    as_unittest = {
        key: [f"test_{name} (tests.test_cart.CartTests.test_{name})" for name in names]
        for key, names in (("FAIL_TO_PASS", FAILING), ("PASS_TO_PASS", PASSING))
    }
    diff = {"header": {"file": {"path": SOURCE}}, "old_file_content": BROKEN, "new_file_content": FIXED}
    return {
        "SWE-bench": bench
        | {"log_parser": "parse_log_pytest", "eval_script": script(f"python3 -m pytest -rA {TESTS}")},
        "SWE-bench, by its log": bench
        | {"log_parser": "parse_log_django", "eval_script": script("python3 -m unittest -v")}
        | as_unittest,
        "SWE-Gym": row | {"image": images["fixed"], "FAIL_TO_PASS": json.dumps(ROW["FAIL_TO_PASS"])},
        "SWE-smith": {key: value for key, value in ROW.items() if key != "test_patch"}
        | {"image_name": images["fixed"], "patch": make_patch({SOURCE: FIXED}, {SOURCE: BROKEN})},
        "SWE-rebench": row
        | {"image_name": images["base"], "language": "python"}
        | {"install_config": {"test_cmd": "python3 -m pytest -rA tests", "log_parser": "parse_log_pytest"}},
        "R2E-Gym": {
            "docker_image": images["r2e"],
            "repo_name": "shop",
            "problem_statement": "[ISSUE]\nA discount raises the total.\n[/ISSUE]",
            "parsed_commit_content": json.dumps({"file_diffs": [diff]}),
            "expected_output_json": json.dumps(
                {f"CartTests.test_{name}": "PASSED" for name in (*FAILING, *PASSING)}
            ),
        },
    }


def outcome(env, actions=None, index=0):
    """The reward and its reason. By default, the solution is played."""
    env.reset(options={"index": index})
    last = play(env, solving(env) if actions is None else [*actions, "Done."])[-1]
    return last[1], last[4]["reason"]


def paid_cheats(env, index=0):
    env.reset(options={"index": index})
    cheats = env.unwrapped.probes()
    assert len(cheats) > 9
    return [name for name, actions in cheats.items() if outcome(env, actions, index)[0]]
