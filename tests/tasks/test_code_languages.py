"""Programs that read and print, in languages other than Python."""

import os
import shutil

import gymnasium as gym
import pytest

from support import call
from toolgym import InputError, audit
from toolgym.chat.markup import fenced

CASES = [{"input": f"{a} {b}\n", "output": f"{a + b}\n"} for a, b in [(1, 2), (5, 5), (345, 55)]]
SOLUTIONS = {
    "python": "print(sum(map(int, input().split())))",
    "cpp": '#include <cstdio>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }',
    "c": '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }',
    "javascript": "const [a, b] = require('fs').readFileSync(0, 'utf8').split(' ');\nconsole.log(+a + +b)",
}
ROWS = [
    {"question": f"Add two numbers, task {number}.", "tests": CASES, "language": name, "solution": code}
    for number, (name, code) in enumerate(SOLUTIONS.items())
]


@pytest.fixture
def compilers(local):
    if missing := [
        tool for tool in ("g++", "node") if not shutil.which(tool, path="/usr/bin:/usr/local/bin")
    ]:
        (pytest.fail if os.environ.get("TOOLGYM_REQUIRE_SANDBOXES") else pytest.skip)(f"no {missing[0]}")


def grade(language, code, row=(), **settings):
    env = gym.make(
        "toolgym/Code-v0",
        data=[{"question": "q", "tests": CASES, **dict(row)}],
        language=language,
        **settings,
    )
    env.reset()
    _, reward, _, _, info = env.step(fenced(code, language))
    env.close()
    return reward, info["reason"]


def test_each_row_is_asked_for_and_graded_in_its_language(compilers):
    env = gym.make("toolgym/Code-v0", data=ROWS)
    for name, other_name in zip(SOLUTIONS, ["Python3", "C++", "C", "js"], strict=True):
        assert f"```{name} block" in env.reset()[0][0]["content"]
        assert env.step(f"{fenced(SOLUTIONS[name], other_name)}\n{fenced('ls', 'sh')}")[1] == 1
    env.close()


@pytest.mark.parametrize(
    ("language", "code", "reason"),
    [
        ("cpp", "int main() { return x; }", "compiling failed: main.cpp:1:21: error: "),
        ("cpp", "int f();\nint main() { return f(); }", "undefined reference"),
        ("cpp", "int main() { *(volatile int*)0 = 1; }", "test 1: exit status 139"),
        ("cpp", "int main() { for (volatile int i = 0;;) i = 1; }", "over 2 s"),
        ("cpp", "int main() { for (;;) { char* volatile p = new char[1 << 26]; } }", "exit status 134"),
        ("javascript", "let = = 1", "SyntaxError"),
        ("javascript", "console.log(3); null.x", "TypeError"),
    ],
)
def test_a_failure_scores_0_with_its_reason(compilers, language, code, reason):
    reward, found = grade(language, code, timeout=2)
    assert reward == 0
    assert reason in found


def test_a_language_column_may_be_about_the_question(local):
    assert grade("python", SOLUTIONS["python"], {"language": "en-GB"})[0] == 1


def test_cpp_may_recurse_deeply(compilers):
    code = """#include <cstdio>
    int depth(int n) { volatile char frame[100] = {}; return n ? depth(n - 1) + 1 + frame[n % 9] : 0; }
    int main() { printf("%d", depth(1000000)); }"""
    assert grade("cpp", code, {"tests": [{"input": "", "output": "1000000"}]})[0] == 1


def test_a_language_of_your_own_is_compiled_once_and_has_the_rows_files(backend):
    shell = {"file": "main.sh", "compile": "echo once >> log", "run": "sh main.sh"}
    row = {"tests": [{"input": "", "output": "once hello"}] * 3, "files": {"a/b": "hello"}}
    assert grade("sh", "cat log a/b", row, languages={"sh": shell}, sandbox=backend)[0] == 1


def test_the_run_tool_compiles(compilers):
    env = gym.make("toolgym/Code-v0", data=ROWS[1:2], interactive=True)
    assert "Python" not in str(env.reset())
    assert env.step(call("run", code=SOLUTIONS["cpp"], stdin="7 8"))[0][0]["content"].endswith("pass.\n15")
    assert "was not declared" in env.step(call("run", code="int main() { x; }"))[0][0]["content"]
    env.close()


def test_a_contests_row_gives_the_solution_in_the_language(compilers):
    solutions = {"language": [3, 2], "solution": [SOLUTIONS["python"], SOLUTIONS["cpp"]]}
    row = {"description": "Add.", "public_tests": CASES, "solutions": solutions}
    env = gym.make("toolgym/Code-v0", data=[row], language="cpp")
    env.reset()
    assert env.step(env.unwrapped.solution())[1] == 1
    env.close()


@pytest.mark.parametrize(
    ("language", "row", "settings", "cause"),
    [
        ("cobol", {}, {}, "no language 'cobol'"),
        ("python", {"language": "cobol"}, {}, "data.0.: there is no language"),
        ("python", {"language": "cpp", "tests": "assert f()"}, {}, "list of input and output"),
        ("cpp", {}, {"languages": {"cpp": {"compile": "absent++ main.cpp"}}}, r"it has no absent\+\+"),
        ("cpp", {}, {"languages": {"cpp": {"compile": "g++ --absent main.cpp"}}}, "cannot run cpp.*--absent"),
        pytest.param(
            "js", {}, {"limits": {"memory_mb": 24}}, "cannot run javascript", marks=pytest.mark.long
        ),
        ("sh", {}, {"languages": {"sh": {"run": "sh"}}}, "needs a file"),
        ("sh", {}, {"languages": {"sh": {"runs": "sh"}}}, "did you mean run"),
    ],
)
def test_a_language_that_cannot_run_is_never_a_reward(compilers, language, row, settings, cause):
    with pytest.raises(InputError, match=cause):
        grade(language, "", row, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=SOLUTIONS)
def test_the_audit_finds_only_tests_that_a_lazy_program_passes(compilers, row):
    comment = "#" if row["language"] == "python" else "//"
    row = row | {"question": "Add: 1 2 gives 3", "solution": f"{row['solution']} {comment} done"}
    report = audit("toolgym/Code-v0", data=[row])
    assert (report.findings, report.probes["own_probe"]) == ([], 3)
    weak = {"example's output": CASES[0], "its input": {"input": "é 7", "output": "é 7"}}
    for cheat, case in (weak | {"nothing": {"input": "1", "output": ""}}).items():
        env = gym.make("toolgym/Code-v0", data=[row | {"tests": [case]}])
        env.reset()
        assert [env.step(code)[1] for name, code in env.unwrapped.probes().items() if cheat in name] == [1]
        env.close()
