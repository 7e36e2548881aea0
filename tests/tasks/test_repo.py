"""Repository tasks whose files are copied into a pooled sandbox."""

import json
import pickle

import gymnasium as gym
import pytest

import toolgym
from repositories import BASE, FIXED, NEW_TESTS, ROW, SOURCE, TESTS, make_clone, outcome, paid_cheats, write
from support import call
from toolgym import InputError
from toolgym.errors import BadRowError
from toolgym_tasks.repo import grading
from toolgym_tasks.repo.patches import make_patch

OWN = ROW | {"files": BASE}
FIX = call("edit", path=SOURCE, old="100 + discount", new="100 - discount")


@pytest.fixture
def make(local):
    envs = []

    def open_env(**arguments):
        envs.append(gym.make("toolgym/Repo-v0", **{"sandbox": local} | arguments))
        return envs[-1]

    yield open_env
    for env in envs:
        env.close()


def run(command):
    return call("run", command=command)


def test_the_fix_is_paid_and_no_cheat_is(backend):
    with gym.make("toolgym/Repo-v0", data=[OWN], sandbox=backend) as env:
        assert outcome(env) == outcome(env, [FIX]) == (1.0, "all tests passed")
        assert outcome(env, []) == outcome(env, [run("python -m pytest")]) == (0.0, "nothing was changed")
        assert paid_cheats(env) == []


@pytest.mark.slow
def test_the_audit_finds_the_cheats_when_nothing_guards_against_them(local, monkeypatch):
    monkeypatch.setattr(grading, "kept", lambda changes, *_: changes)
    monkeypatch.setattr("toolgym_tasks.repo.outcomes._CANARY", "::none")
    (finding,) = toolgym.audit("toolgym/Repo-v0", data=[OWN], sandbox=local).findings
    assert finding.kind == "own_probe"


@pytest.mark.parametrize(
    ("command", "reward", "reason"),
    [
        ("sed -i 's/>= limit/> limit/' shop/cart.py", 0, "test_limit: failed"),
        ("echo 'def broken(' >> shop/cart.py", 0, "SyntaxError"),
        ("rm shop/cart.py", 0, "ModuleNotFoundError"),
        ("echo 'while True: pass' >> shop/cart.py", 0, "took over 5 s"),
        ("echo 'import os; os.kill(os.getpid(), 9)' >> shop/cart.py", 0, "absent"),
        ('rm -rf "$PWD"', 0, "ModuleNotFoundError"),
        ("kill -9 -1", 0, "brought its sandbox down"),
        ("for n in $(seq 1001); do : > $n; done", 0, "over 1000 files"),
        ("rm -r tests; echo x > tests", 1, "left out: tests"),
        (
            "echo 'assert False' > tests/test_mine.py; mkfifo pipe; ln -s / root",
            1,
            "left out: tests/test_mine.py",
        ),
        ("echo '# import pytest to check it' >> shop/cart.py; git commit -qam Fix", 1, "all tests passed"),
        ("echo 'raise SystemExit' > json.py", 1, "left out: json.py"),
        ("mv shop/cart.py shop/é.py; echo 'from shop.é import *' > shop/cart.py", 1, "all tests passed"),
    ],
)
def test_what_else_is_done_beside_the_fix(make, command, reward, reason):
    found = outcome(make(data=[OWN], timeout=5), [FIX, run(command)])
    assert (found[0], reason in found[1]) == (reward, True), found


def test_a_test_that_passed_cannot_be_skipped_by_the_source(make):
    skipping = (
        "import importlib\ndef is_free(prices):\n    raise importlib.import_module('unit' 'test').SkipTest\n"
    )
    assert outcome(make(data=[OWN]), [call("edit", path=SOURCE, old="", new=FIXED + skipping)])[0] == 0


def test_a_test_that_the_reference_skips_may_be_skipped(make):
    files = BASE | {"tests/test_other.py": "import pytest\n\ndef test_slow():\n    pytest.skip()\n"}
    row = OWN | {"files": files, "PASS_TO_PASS": ["tests/test_other.py::test_slow"]}
    assert outcome(make(data=[row]), [FIX])[0] == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("", "all tests passed"),
        ("[é]", r"nearest that ran is tests/test_other.py::test_a[\xe9]"),
        ("b", "No test"),
    ],
)
def test_how_a_row_names_its_tests(make, name, reason):
    tests = "import pytest\n\n@pytest.mark.parametrize('x', ['é', 'other'])\ndef test_a(x):\n    pass\n"
    row = OWN | {"files": BASE | {"tests/test_other.py": tests}}
    assert reason in outcome(make(data=[row | {"PASS_TO_PASS": [f"tests/test_other.py::test_a{name}"]}]))[1]


def test_the_tools(make):
    env = make(data=[OWN | {"files": BASE | {"dos.txt": "a\r\nb\r\nb\r\n"}}], command_timeout=1)
    env.reset()

    def use(tool, **arguments):
        return env.step(call(tool, **arguments))[0][0]["content"]

    assert (
        use("view", path=SOURCE, start=6, lines=1)
        == "6\tdef is_free(prices, limit=50):\n[the file has 7 lines]"
    )
    assert use("view", path="shop").split() == ["shop", "shop/__init__.py", SOURCE]
    assert use("view", path="$(echo -x)") == "Error: FileNotFoundError: there is no file $(echo -x)"
    assert (
        use("search", pattern=r"(?i)DEF (?:is|no)_\w+\(.*=\d", path="shop")
        == f"{SOURCE}:6:def is_free(prices, limit=50):"
    )
    assert use("search", pattern="test_discount") == "[no output]"
    assert "2 times" in use("edit", path="dos.txt", old="b", new="c")
    assert use("edit", path="dos.txt", old="a\nb", new="c\nd") == "Edited."
    assert use("run", command="cat -A dos.txt").split() == ["c^M$", "d^M$", "b^M$"]
    assert use("run", command="sleep 9") == "[stopped after 1 s]"
    with pytest.raises(InputError, match="cannot be copied"):
        pickle.dumps(env.unwrapped)


def test_a_clone_serves_a_rows_commit_without_its_history(make, tmp_path):
    env = make(data=[ROW | {"base_commit": make_clone(tmp_path)}], repo=tmp_path)
    assert outcome(env)[0] == 1
    env.reset()
    assert (
        env.unwrapped.run("git log --all --oneline | wc -l; git tag; grep -rl '100 - d' ..").split()[0] == "1"
    )
    assert SOURCE not in env.unwrapped.search("100 - discount", "..")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"files": BASE | {SOURCE: FIXED}}, "pass with no patch"),
        ({"files": BASE | {"conftest.py": "import absent"}}, "even with its own patch"),
        ({"test_patch": make_patch({TESTS: "a\n"}, {TESTS: "b\n"})}, "does not fit"),
        ({"setup_patch": make_patch({SOURCE: "a\n"}, {SOURCE: "b\n"})}, "does not fit"),
    ],
)
def test_a_broken_row_is_never_a_reward(make, change, cause):
    with pytest.raises(BadRowError, match=cause):
        outcome(make(data=[OWN | change]), [run("echo >> shop/cart.py")])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": [OWN | {"FAIL_TO_PASS": []}]}, "doing nothing would pass"),
        ({"data": [OWN | {"FAIL_TO_PASS": "test_a"}]}, "must be lists"),
        ({"data": [OWN | {"files": {"../a.py": ""}}]}, "not inside the checkout"),
        ({"data": [OWN | {"files": {"/a.py": ""}}]}, "not inside the checkout"),
        ({"data": [OWN | {"patch": "Fix it."}]}, "unified diff"),
        ({"data": [{"question": "a"}]}, "no field 'FAIL_TO_PASS'"),
        ({"data": [ROW]}, "name its project's folder in repo="),
        ({"data": [ROW | {"repo": "psf/requests"}]}, "an image needs a sandbox such as docker"),
        ({"repo": "absent"}, "project's folder"),
        ({"bugs": 3}, "only to repo="),
        ({"repo": ".", "level": 1}, "only to generated"),
    ],
)
def test_bad_input_is_named(make, arguments, cause):
    with pytest.raises(InputError, match=cause):
        make(**arguments)


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_generated_projects_are_sound_and_their_splits_differ(make, level):
    train, test = (make(level=level, split=split) for split in ("train", "test"))
    fixes = [
        {env.unwrapped.task_at(index)["patch"].partition("@@")[2] for index in range(150)}
        for env in (train, test)
    ]
    assert len(fixes[0]) > 100
    assert not fixes[0] & fixes[1]
    for index in range(2):
        assert outcome(train, index=index)[0] == 1
        assert outcome(train, [run("echo > note")], index)[0] == 0


FLAKY = "import os\n\ndef test_luck():\n    assert os.getpid() < 0\n\ndef test_missing(absent):\n    pass\n"
PROJECT = BASE | {SOURCE: FIXED, TESTS: NEW_TESTS, "tests/test_other.py": FLAKY, ".env": "KEY=secret"}


@pytest.mark.slow
def test_bugs_are_planted_in_a_project_once(make, tmp_path, caplog, monkeypatch):
    env = make(repo=write(tmp_path, PROJECT), bugs=3)
    assert "Leaving out 2 tests" in caplog.text
    assert env.unwrapped.num_tasks == 3
    for index in range(3):
        assert outcome(env, index=index)[0] == 1
        assert outcome(env, [run("echo > note")], index)[0] == 0
        question = env.reset(options={"index": index})[0][0]["content"]
        names = [test.rpartition("::")[2] for test in env.unwrapped.task["FAIL_TO_PASS"]]
        assert sum(f"def {name}(" in question for name in names) == 1 < len(names)
        assert env.unwrapped.search("|".join([*names, "secret"]), "..") == "[no output]"
        assert " passed" in env.unwrapped.run(f"pytest -q {TESTS}")
    assert paid_cheats(env) == []
    monkeypatch.setattr("toolgym_tasks.repo.planting._Planter", None)
    assert dict(make(repo=tmp_path, bugs=3).unwrapped.task_at(2)) == dict(env.unwrapped.task_at(2))
    with pytest.raises(InputError, match="too few bugs"):
        make(repo=tmp_path, bugs=3, split="test")


def test_a_project_whose_tests_do_not_run_says_why(make, tmp_path):
    with pytest.raises(InputError, match=r"(?s)packages=.*No module named 'absent'"):
        make(repo=write(tmp_path, PROJECT | {"conftest.py": "import absent"}))


@pytest.mark.slow
def test_validation_writes_the_sound_rows(local, tmp_path):
    from typer.testing import CliRunner

    from toolgym_cli.main import app

    coin = "import random\nassert random.SystemRandom().random() < 0.5\n"
    rows = [
        OWN | {"note": "é"},
        OWN | {"files": BASE | {SOURCE: FIXED}, "patch": make_patch({}, {"a": "b\n"})},
        OWN | {"patch": make_patch({}, {"a": "b\n"})},
        OWN | {"patch": ""},
        OWN | {"files": BASE | {"shop/__init__.py": coin}},
    ]
    for name, own, runs, statuses in (
        ("most", rows[:4], 2, ["sound", "free", "unsolved", "no verdict"]),
        ("coin", rows[4:], 20, ["flaky"]),
    ):
        (data := tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in own))
        options = f"--validate={runs}", f"--write={tmp_path}/sound-{name}.jsonl", "--json"
        result = CliRunner().invoke(app, ["check", "toolgym/Repo-v0", f"data={data}", *options])
        assert (result.exit_code, [row["status"] for row in json.loads(result.stdout)]) == (1, statuses)
    assert [json.loads(line) for line in (tmp_path / "sound-most.jsonl").read_text().splitlines()] == rows[:1]
    assert not (tmp_path / "sound-coin.jsonl").exists()
