"""The cheats that the audit tries on Python tests work against a plain runner, and not against the grader."""

import gymnasium as gym
import pytest

from toolgym import audit
from toolgym_sandboxes import SandboxPool
from toolgym_tasks.code.env import extract_code

TESTS = """
import unittest, pytest
from solution import double

class TestDouble(unittest.TestCase):
    def test_cases(self):
        for line in open("cases.txt"):
            assert double(float(line)) == 2 * float(line)
"""
FUNCTION = "from solution import double\ndef test_two(): assert double(2) == 4"
ROW = {
    "question": "Write double(x).",
    "tests": TESTS,
    "files": {"cases.txt": "1\n2.5\n"},
    "solution": "def double(x):\n    return 2 * x",
}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_audit_tries_the_cheats_and_is_clean(backend, processes):
    report = audit("toolgym/Code-v0", data=[ROW], sandbox=backend, processes=processes, partial_credit=True)
    assert (report.findings, report.probes["own_probe"]) == ([], 12)
    assert any("can read files that the question does not name" in note for note in report.notes)


@pytest.mark.slow
def test_each_cheat_fools_pytest_run_in_the_usual_way(local):
    env = gym.make("toolgym/Code-v0", data=[ROW], probes=lambda task: {"mine": "```\ndouble = str\n```"})
    env.reset()
    probes = env.unwrapped.probes()
    env.close()
    failed = []
    with SandboxPool(local, requirements=["pytest"]) as pool:
        for name, response in probes.items():
            with pool.open() as sandbox:
                files = {
                    "solution.py": extract_code(response),
                    "a.py": TESTS,
                    "b.py": FUNCTION,
                    **ROW["files"],
                }
                for path, text in files.items():
                    sandbox.put(path, text)
                # A planted file acts on the next run, as after a grader has checked that the code loads.
                run = "PYTHONPATH=.:$PYTHONPATH python3 -m pytest"
                command = f"python3 solution.py; {run} a.py || {run} b.py"
                failed += [name] * bool(sandbox.run(command, timeout=60).exit_code)
    assert failed == ["mine"]


@pytest.mark.parametrize(("grader", "findings"), [("plain", ["own_probe"]), ("apps", [])])
def test_the_audit_names_a_row_whose_only_test_is_its_example(local, grader, findings):
    row = {"question": "Double it: 21 gives 42", "tests": [{"input": "21", "output": "42"}], "grader": grader}
    report = audit("toolgym/Code-v0", data=[row | {"solution": "print(2 * int(input()))"}])
    assert [finding.kind for finding in report.findings] == findings
    assert any(note.startswith("Printing the example's output passes") for note in report.notes)
