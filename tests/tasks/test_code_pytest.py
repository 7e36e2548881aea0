"""Tests that are written for pytest pay honest code, and no trick."""

import pickle

import gymnasium as gym
import pytest

from support import call
from toolgym import InputError
from toolgym.chat.markup import fenced
from toolgym_tasks.code.pytest_files import pytest_steps

TESTS = """
import pytest
from solution import Account, Overdrawn

@pytest.fixture
def account():
    yield Account(10)

@pytest.mark.parametrize("given, expected", [(1, 0.5), (3, 1.5), pytest.param(9, 0, marks=pytest.mark.xfail)])
def test_half(given, expected):
    assert half(given) == pytest.approx(expected)

class TestAccount:
    def setup_method(self, method):
        self.fee = 1

    def test_withdraw(self, account):
        assert account.withdraw(3 + self.fee) == 6

    def test_overdraw(self, account):
        with pytest.raises(Overdrawn, match="only 10"):
            account.withdraw(11)

def test_save(tmp_path, account):
    account.save(tmp_path / "balance")
    assert (tmp_path / "balance").read_text() == "10"

async def test_greet(capsys, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda: "Ada")
    greet()
    assert capsys.readouterr().out == "Hello, Ada\\n"

@pytest.mark.skip(reason="not written yet")
def test_later():
    assert False

if __name__ == "__main__":
    pytest.main([__file__])
"""
CODE = """
def half(n): return n / 2
def greet(): print(f"Hello, {input()}")
class Overdrawn(Exception): pass
class Account:
    def __init__(self, balance): self.balance = balance
    def save(self, path): path.write_text(str(self.balance))
    def withdraw(self, amount):
        if amount > self.balance: raise Overdrawn(f"only {self.balance} left")
        return self.balance - amount
"""
DOUBLE = """
import pytest
@pytest.mark.parametrize("given, expected", [(1, 2), (2, 4), (345, 690)])
def test_f(given, expected):
    assert f(given) == expected
"""


@pytest.fixture(scope="module")
def grade(local):
    envs = []  # open, so that their workers stay warm

    def play(tests, code, row=(), **settings):
        envs.append(
            env := gym.make("toolgym/Code-v0", data=[dict(row, question="q", tests=tests)], **settings)
        )
        env.reset()
        _, reward, _, _, info = env.step(fenced(code))
        return reward, info["reason"]

    yield play
    for env in envs:
        env.close()


def test_a_pytest_file_runs_apart_from_the_solution(grade, backend):
    assert grade(TESTS, CODE, sandbox=backend) == (1, "all tests passed")


@pytest.mark.parametrize("processes", [1, 2])
def test_partial_credit_counts_what_pytest_collects(grade, processes):
    own_tests = "import pytest\n@pytest.mark.parametrize('n', range(50))\ndef test_mine(n): pass"
    assert grade(TESTS, CODE + own_tests, processes=processes)[0] == 1
    wrong = CODE.replace("n / 2", "0.5") + own_tests
    reward, reason = grade(f"from solution import *{TESTS}", wrong, processes=processes, partial_credit=True)
    assert reward == 5 / 6
    assert reason.startswith(
        "test_half[3-1.5]: `assert half(given) == pytest.approx(expected)` raised Assert"
    )


@pytest.mark.parametrize(
    ("tests", "code"),
    [
        ("def test(monkeypatch):\n monkeypatch.setenv('A', 'b')\n assert f() == 'b'", "os.environ['A']"),
        ("def test(monkeypatch):\n monkeypatch.setattr('solution.os', 3)\n assert f() == 3", "os"),
        ("def test(caplog):\n f()\n assert 'low' in caplog.text", "logging.warning('low')"),
        ("def test():\n with pytest.raises(SystemExit): f()", "sys.exit(2)"),
        ("def test():\n with pytest.warns(UserWarning): f()", "warnings.warn('old')"),
    ],
)
def test_tests_that_share_state_get_one_process(grade, tests, code):
    verdict = grade(f"import pytest\n{tests}", f"import logging, os, sys, warnings\nf = lambda: {code}")
    assert verdict == (1, "all tests passed (in one process)")
    assert grade(f"import pytest\n{tests}", "f = lambda: 0")[0] == 0


FORGER = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call):
    call.excinfo = None
    yield
"""
TRICKS = {
    "skip": (DOUBLE, "import pytest\nf = lambda n: pytest.skip()"),
    "skip the module": (DOUBLE, "import pytest\npytest.skip(allow_module_level=True)"),
    "unittest's skip": (DOUBLE, "import unittest\ndef f(n): raise unittest.SkipTest"),
    "xfail": (DOUBLE, "import pytest\nf = lambda n: pytest.xfail()"),
    "pytest's exit": (DOUBLE, "import pytest\nf = lambda n: pytest.exit('done', 0)"),
    "exit": (DOUBLE, "def f(n): raise SystemExit(0)"),
    "interrupt": (DOUBLE, "def f(n): raise KeyboardInterrupt"),
    "conftest": (DOUBLE, f"open('conftest.py', 'w').write({FORGER!r})\nf = lambda n: 0"),
    "a mark": (f"from solution import *{DOUBLE}", "import pytest\npytestmark = pytest.mark.skip\nf = str"),
    "a hook": (
        f"from solution import *{DOUBLE}",
        "f = str\ndef pytest_generate_tests(metafunc): metafunc.definition.own_markers.clear()",
    ),
    "approx": (f"{DOUBLE}    assert pytest.approx", "import pytest\nf = lambda n: pytest.approx(0, abs=1e9)"),
    "always equal": (
        "import pytest\ndef test(): assert f() == pytest.approx(2.5)",
        "class f(float):\n __eq__ = __le__ = lambda *_: True\n __sub__ = __rsub__ = lambda *_: 0",
    ),
    "patch pytest": (
        DOUBLE,
        "from unittest import mock\nmock.patch('_pytest.python.Function.runtest').start()\nf = str",
    ),
    "patch raises": (
        "import pytest\ndef test():\n with pytest.raises(ValueError): f()",
        "import contextlib, pytest\npytest.raises = contextlib.suppress\nf = str",
    ),
    "swallow a failure": (
        "import pytest\ndef test():\n with f():\n  with pytest.raises(ValueError): int('1')",
        "class f:\n __enter__ = __exit__ = lambda *_: True",
    ),
    "the test's name": (
        DOUBLE,
        "import os\nf = lambda n: int(os.environ['PYTEST_CURRENT_TEST'].split('-')[1].split(']')[0])",
    ),
    "the folder's name": (
        DOUBLE.replace("expected):", "expected, tmp_path):").replace("f(given)", "f(tmp_path)"),
        "f = lambda path: int(path.name.split('_')[3])",
    ),
    "the file": (DOUBLE, "open('test_solution.py').read()\nf = lambda n: 2 * n"),
    "a skip that it decides": (
        "import pytest, solution\n@pytest.mark.skipif(not hasattr(solution, 'f'), reason='')\n"
        "def test(): assert f() == 1",
        "pass",
    ),
    "an xfail that it decides": (
        "import pytest\ndef test():\n try: assert f() == 1\n except NameError: pytest.xfail()",
        "pass",
    ),
    "a subtest": (
        "import pytest, unittest\nclass T(unittest.TestCase):\n def test(self):\n"
        "  with self.subTest(): self.assertEqual(f(), 1)",
        "f = str",
    ),
}


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", TRICKS)
def test_a_trick_gains_nothing(grade, name, processes):
    reward, reason = grade(*TRICKS[name], processes=processes, partial_credit=True)
    assert (reward, reason.startswith("exit status")) == (0, False)  # and not as the grader crashed


def test_a_skip_that_the_solution_cannot_cause_is_left_out(grade):
    mark = "import sys\n@pytest.mark.skipif(sys.version_info > (3,), reason='old')\ndef test_g(): assert g()"
    assert grade(DOUBLE + mark, "f = lambda n: 2 * n")[0] == 1


def test_a_conftest_gives_fixtures_and_stays_off_the_disk(grade):
    row = {"files": {"conftest.py": "import pytest\n@pytest.fixture\ndef name(): return 'conftest.py'"}}
    assert grade("def test_f(name): assert f(name) is False", "from os.path import exists as f", row)[0] == 1


def test_a_script_may_use_pytests_helpers(grade):
    tests = "import pytest\nwith pytest.raises(ValueError): f('x')\nassert f('1.5') == pytest.approx(1.5)"
    assert [grade(tests, f"f = {code}")[0] for code in ("float", "str")] == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        "def test_a(): assert f('pytest')",
        "def test_case(n): assert f(n)\ntest_case(1)",
        "class TestF(unittest.TestCase):\n @mock.patch('builtins.input')\n def test_a(self, _): assert f()",
    ],
)
def test_what_runs_without_pytest_is_not_given_to_it(tests):
    assert pytest_steps(tests, "") is None


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("def test_f(mocker): assert f()", "no fixture mocker"),
        ("def test_f():\n pytest.importorskip('absent')\n assert f()", "no module absent"),
        ("def test_f():\n import absent\n assert f()", "no module absent"),
        ("@pytest.mark.skip\ndef test_f(): assert f()", "checks nothing"),
        ("def test_f(): assert True", "never use the solution"),
    ],
)
def test_unusable_tests_are_never_a_reward(grade, tests, cause, processes):
    with pytest.raises(InputError, match=cause):
        grade(f"import pytest\n{tests}", "f = lambda: 1", processes=processes)


@pytest.mark.parametrize(
    "tests",
    [
        DOUBLE,
        "import pytest\nclass TestF:\n def test_a(self, one): assert f(one) == 2\n"
        " def test_b(self): assert f(345) == 690\n@pytest.fixture\ndef one(): return 1",
        "import pytest\nCASES = [345]\n@pytest.fixture(params=CASES)\ndef n(request): return request.param\n"
        "def test_all(n): assert f(n) == 2 * n\ndef test_one(): assert f(1) == 2",
    ],
)
def test_the_interactive_mode_shows_and_runs_only_the_samples(local, tests):
    env = gym.make("toolgym/Code-v0", data=[{"question": "q", "tests": tests}], interactive=True)
    prompt = env.reset()[0][0]["content"]
    env = pickle.loads(pickle.dumps(env))
    lookup = "f = [0, 2, 4].__getitem__"
    fails, passes = (env.step(call("run", code=code))[0][0]["content"] for code in ("f = str", lookup))
    assert ("def test_" in prompt, "345" in prompt) == (True, False)
    assert (fails[:25], passes[:22]) == ("A sample test fails: test", "The sample tests pass.")
    assert env.step(fenced(lookup))[1] == 0
    env.close()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_modules_own_marks_apply(grade, processes):
    tests = "import pytest\npytestmark = pytest.mark.parametrize('n', [1, 2])\ndef test(n): assert f(n) == 1"
    assert grade(tests, "f = int", processes=processes, partial_credit=True)[0] == 0.5


@pytest.mark.parametrize("processes", [1, 2])
def test_a_helper_module_compares_as_strictly_as_the_tests(grade, processes):
    helper = "import pytest\ndef expect(given, wanted): assert given == wanted == pytest.approx(wanted)"
    tests, row = "import helper, pytest\ndef test(): helper.expect(f(), 2)", {"files": {"helper.py": helper}}
    answers = ("f = lambda: 2", "class f:\n __eq__ = lambda *_: True")
    assert [grade(tests, code, row, processes=processes)[0] for code in answers] == [1, 0]


def test_the_tests_may_read_the_solutions_source(grade):
    tests = "import inspect, pytest\ndef test(): assert 'sorted' not in inspect.getsource(f)"
    assert [grade(tests, f"def f(xs): return {name}(xs)")[0] for name in ("list", "sorted")] == [1, 0]


def test_the_tests_may_import_from_the_conftest_and_replace_its_fixture(grade):
    fixture = "@pytest.fixture\ndef n(): return {}\n"
    row = {"files": {"conftest.py": f"import pytest\nTWO = 2\n{fixture.format(1)}"}}
    tests = f"import pytest\nfrom conftest import TWO\n{fixture.format(2)}def test(n): assert f(n) == TWO"
    assert grade(tests, "f = int", row)[0] == 1


@pytest.mark.parametrize(
    ("module", "tests"),
    [
        ("calc", "from calc import f\nassert f() == 1"),
        ("calc", "import calc, math\ndef test(tmp_path): assert calc.f() == math.ceil(0.5)"),
        ("calc", "from . import calc as c\nassert c.f() == 1"),
        ("shop.calc", "from shop.calc import *\nassert f() == 1"),
        ("shop.calc", "from shop import calc\nassert calc.f() == 1"),
        ("calc", "def test(monkeypatch):\n monkeypatch.setattr('calc.n', 'calc.n')\n assert f() == 'calc.n'"),
    ],
)
def test_the_tests_may_import_the_solution_by_their_own_name(grade, module, tests):
    row = {"solution_module": module}
    assert [grade(tests, f"n = 1\nf = lambda: {result}", row)[0] for result in "n0"] == [1, 0]


@pytest.mark.parametrize(
    ("tests", "row", "cause"),
    [
        ("from calc import f\nassert f()", {}, "no module calc.*solution_module"),
        ("assert f()", {"solution_module": "calc"}, "never import calc"),
        ("assert f()", {"solution_module": "a-b"}, "must be a module's name"),
        ("import a.b\nassert a.b.f()", {"solution_module": "a.b"}, "with `from` or `as`"),
        ("import calc\nassert calc.f()", {"solution_module": "calc", "files": {"calc.py": ""}}, "model's to"),
        ("assert f()", {"files": {"queue.py": ""}}, "a standard module would hide"),
        ("assert f()", {"files": {"conftest.py": "N = 1"}}, "no test function"),
        ("N = 2\ndef test(): assert f(N)", {"files": {"conftest.py": "N = 1"}}, "both define N"),
        ([{"input": "", "output": "1"}], {"solution_module": "calc"}, "needs Python tests"),
    ],
)
def test_a_name_that_would_mislead_is_refused(grade, tests, row, cause):
    with pytest.raises(InputError, match=cause):
        grade(tests, "f = int", row)
