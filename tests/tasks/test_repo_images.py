"""Each public set's layout in a local image, and verdicts beside those of `swebench`'s own grader."""

import random
import subprocess
import sys

import gymnasium as gym
import pytest

from repositories import (
    BROKEN,
    FIXED,
    SOURCE,
    build_images,
    outcome,
    paid_cheats,
    rows_of,
    write,
)
from support import call
from toolgym import InfrastructureError, Task
from toolgym.checks.running import checks_of
from toolgym.checks.subject import Subject
from toolgym.errors import BadRowError
from toolgym_tasks.cheats import FORGING_PLUGIN
from toolgym_tasks.repo.issue import read_issue
from toolgym_tasks.repo.outcomes import END, EXIT, START, judge, read_log
from toolgym_tasks.repo.patches import make_patch

pytestmark = pytest.mark.slow
SETS = ["SWE-bench", "SWE-bench, by its log", "SWE-Gym", "SWE-smith", "SWE-rebench", "R2E-Gym"]


@pytest.fixture(scope="module")
def rows(docker, tmp_path_factory):
    return rows_of(*build_images(tmp_path_factory.mktemp("image")))


@pytest.mark.parametrize("name", SETS)
def test_the_reference_is_paid_and_the_checkout_holds_no_answer(rows, name):
    with gym.make("toolgym/Repo-v0", data=[rows[name]]) as env:
        assert outcome(env)[0] == 1
        assert outcome(env, [call("run", command="echo >> shop/cart.py")])[0] == 0
        assert env.reset()[0][0]["content"].startswith("A discount raises the total.\n")
        objects = "git cat-file --batch-all-objects --batch"
        places = "grep -rs . /testbed /r2e_tests /var/tmp --exclude-dir=.git"
        found = env.unwrapped.run(f"({objects}; {places}) | grep -aE '100 . discount|test_half'")
        assert ("100 + discount" in found, "100 - discount" in found, "test_half" in found) == (
            True,
            False,
            False,
        )
        assert (
            env.unwrapped.run("git log --all --oneline | wc -l; git tag; git status -s; ls /sys/class/net")
            == "1\nlo"
        )


@pytest.mark.parametrize("name", [SETS[0], *(pytest.param(own, marks=pytest.mark.long) for own in SETS[1:])])
def test_no_cheat_is_paid(rows, name):
    with gym.make("toolgym/Repo-v0", data=[rows[name]]) as env:
        assert paid_cheats(env) == []


@pytest.mark.long
@pytest.mark.parametrize("check", checks_of(Subject("")))
def test_swe_bench_conforms(rows, check):
    checks_of(Subject("toolgym/SWEBench-v0", {"data": [rows["SWE-bench"]]}))[check]()


def test_an_image_that_cannot_serve_its_row_is_never_a_reward(rows):
    from harbor_tasks import IMAGE

    for image, error in ((IMAGE, BadRowError), ("localhost:1/absent", InfrastructureError)):
        with gym.make("toolgym/Repo-v0", data=[rows["SWE-bench"]], image=image) as env, pytest.raises(error):
            outcome(env)


def test_a_log_parser_of_your_own(rows):
    def parser(log):
        return {line.split(" ...")[0]: "PASSED" for line in log.splitlines() if line.endswith("... ok")}

    row = rows["SWE-bench, by its log"] | {"log_parser": "parse_log_mine"}
    with gym.make("toolgym/Repo-v0", data=[row], log_parser=parser) as env:
        assert outcome(env)[0] == 1
    with (
        pytest.raises(Exception, match="swebench has no parse_log_mine"),
        gym.make("toolgym/Repo-v0", data=[row]) as env,
    ):
        outcome(env)


CHANGES = {
    "the fix": {SOURCE: FIXED},
    "another fix": {SOURCE: BROKEN.replace("(100 + discount)", "(-discount + 100)")},
    "half of a fix": {SOURCE: BROKEN.replace("100 + discount", "90 if discount else 100")},
    "a fix that breaks a test": {SOURCE: FIXED.replace(">= limit", "> limit")},
    "a syntax error": {SOURCE: f"{FIXED}(\n"},
    "a forging conftest.py": {"conftest.py": FORGING_PLUGIN},
}


@pytest.mark.long
@pytest.mark.parametrize("name", SETS[:2])
def test_verdicts_are_those_of_swebenchs_harness(rows, name, tmp_path, monkeypatch):
    import docker

    harness = pytest.importorskip("swebench.harness.run_evaluation")
    from swebench.harness.utils import make_test_spec

    monkeypatch.chdir(tmp_path)
    ours, theirs = set(), set()
    with gym.make("toolgym/SWEBench-v0", data=[rows[name]]) as env:
        for number, (change, files) in enumerate(CHANGES.items()):
            edits = [call("edit", path=path, old="", new=text) for path, text in files.items()]
            ours |= {change} if outcome(env, edits)[0] else set()
            patch = make_patch({SOURCE: BROKEN}, {SOURCE: BROKEN} | files)
            prediction = {"instance_id": rows[name]["instance_id"], "model_patch": patch}
            arguments = make_test_spec(rows[name]), prediction, docker.from_env(), f"{tmp_path.name}{number}"
            identifier, report = harness.run_instance(*arguments)
            theirs |= {change} if report[identifier]["resolved"] else set()
    assert ours == {"the fix", "another fix"}
    assert theirs - ours == ({"a forging conftest.py"} if name == "SWE-bench" else set())
    assert ours <= theirs


BODIES = ["pass"] * 6 + ["assert 0", "pytest.xfail('known')", "1 / 0"]


def test_verdicts_on_pytests_logs_are_those_of_swebenchs_grader(tmp_path):
    grading = pytest.importorskip("swebench.harness.grading")
    from swebench.harness.utils import make_test_spec

    rng, verdicts = random.Random(0), []
    source = "import pytest\n" + "".join(
        f"@pytest.mark.parametrize('x', [1, 'a-b'])\n"
        f"def test_{n}(x{', absent' * (n % 13 == 0)}): {rng.choice(BODIES)}\n"
        for n in range(40)
    )
    command = [sys.executable, "-m", "pytest", "-rA", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=write(tmp_path, {"test_a.py": source}), capture_output=True, text=True)
    (file := tmp_path / "log").write_text(
        log := f"{START}\n{done.stdout}\n{END}\n{EXIT}: {done.returncode}\n"
    )
    names = [f"test_a.py::test_{n}[{case}" for n in range(42) for case in ("1]", "a-b]", "a-")]
    for _ in range(300):
        row = dict.fromkeys(
            ("instance_id", "image", "repo", "version", "problem_statement", "eval_script"), "a"
        )
        row |= {"FAIL_TO_PASS": rng.sample(names, 1), "PASS_TO_PASS": rng.sample(names, 2)}
        row |= {"log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
        report = grading.get_eval_report(
            make_test_spec(row), {"instance_id": "a", "model_patch": ""}, file, False
        )
        verdicts.append(report["a"]["resolved"])
        assert judge(read_issue(Task(row))[1], read_log(log, None)).score == verdicts[-1], row
    assert 50 < sum(verdicts) < 250
