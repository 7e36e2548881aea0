"""A row's `files`, and the arrays and frames that pass between a solution and its tests."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from support import call
from toolgym import InputError
from toolgym.chat.markup import fenced
from toolgym_tasks.code.harness.values import Copies

FILES = {"data/n.txt": "42", "helper.py": "def read(): return open('data/n.txt').read()"}


@pytest.fixture(scope="module")
def grade(local):
    envs = []  # open, so that their workers stay warm

    def play(tests, code, files=FILES, **settings):
        row = {"question": "q", "tests": tests, "files": files}
        envs.append(env := gym.make("toolgym/Code-v0", data=[row], **settings))
        env.reset()
        _, reward, _, _, info = env.step(fenced(code))
        return reward, info["reason"].removesuffix(" (in one process)")

    yield play
    for env in envs:
        env.close()


@pytest.mark.parametrize("processes", [1, 2])
def test_the_solution_and_the_tests_share_the_files(grade, backend, processes):
    tests = "import helper\nsave()\nassert open('data/out.txt').read() == helper.read() == '42'"
    code = "from helper import read\ndef save():\n with open('data/out.txt', 'w') as file: file.write(read())"
    assert grade(tests, code, sandbox=backend, processes=processes) == (1, "all tests passed")


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        "os.chmod('data/n.txt', 0o644); write()",
        "os.remove('data/n.txt'); write()",
        "os.rename('data', 'old'); os.mkdir('data'); write()",
    ],
)
def test_a_changed_file_earns_nothing(grade, backend, change, processes):
    tests = "assert f() == open('data/n.txt').read()\nassert f()"
    code = f"import os, pathlib\nwrite = lambda: pathlib.Path('data/n.txt').write_text('1')\n{change}"
    verdict = grade(
        tests, f"{code}\nf = lambda: '1'", sandbox=backend, processes=processes, partial_credit=True
    )
    assert verdict == (0, "the solution changed one of the task's files")


def test_each_run_of_a_program_gets_fresh_copies(grade):
    cases = [{"input": "a", "output": "1 a"}, {"input": "b", "output": "1 b"}]
    code = "print(open('input').read(), input())\nopen('input', 'w').write('2')"
    assert grade(cases, code, {"input": "1"})[0] == 1


def test_files_may_be_bytes_or_lie_beside_the_rows(local, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"\xff\0")
    forms = [["a.bin"], {"a.bin": {"path": "./a.bin"}}, {"a.bin": {"base64": "/wA="}}]
    rows = [{"question": "q", "answer": "1", "files": files} for files in forms]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mixed = [rows[0] | {"files": files} for files in ({"a.bin": b"\xff\0"}, {"other": b""})]
    pd.DataFrame(mixed).to_parquet(tmp_path / "rows.parquet")
    for name, count in (("rows.jsonl", 3), ("rows.parquet", 1)):
        env = gym.make("toolgym/Math-v0", data=tmp_path / name, python=True)
        for _ in range(count):
            env.reset()
            assert (
                env.step(call("python", code="[*open('a.bin', 'rb').read()]"))[0][0]["content"] == "[255, 0]"
            )
        env.close()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"../a": ""}, "relative path"),
        ({"/tmp/a": ""}, "relative path"),
        ({"a": {"path": "../outside"}}, "relative path"),
        (["link"], "leads out"),
        (["absent"], "there is no file"),
        ({"a": "", "a/b": ""}, "both a file and a folder"),
        ({"a": 3}, "must be text"),
        ({"a": {"base64": "?"}}, "cannot be read"),
        ("a.csv", "must map paths"),
        ({"a": "x" * 2**21}, "over 1 MiB"),
        ({"conftest.py": "def pytest_configure(): pass"}, "hook pytest_configure"),
    ],
)
def test_bad_files_are_named(grade, tmp_path, monkeypatch, files, cause):
    (tmp_path / "outside").write_text("")
    (tmp_path / "rows").mkdir()
    monkeypatch.chdir(tmp_path / "rows")
    (tmp_path / "rows/link").symlink_to("../outside")
    with pytest.raises(InputError, match=cause):
        grade("def test_f(): assert f()", "", files, limits={"disk_mb": 4})


def copied(value):
    return Copies(None, None).decode(json.loads(json.dumps(Copies(None, None).encode(value))))


def test_arrays_and_frames_are_copied_exactly():
    days = pd.date_range("2024-01-01", periods=3, name="day")
    columns = {
        "small": np.array([1, 2, 3], "uint8"),
        "gaps": [1.5, None, 3],
        "text": ["a", None, "c"],
        "mixed": [[1], pd.NaT, days[0]],
        "nullable": pd.array([1, None, 3], "Int64"),
        "zoned": days.tz_localize("Asia/Tokyo"),
        "month": days.to_period("M"),
        "wait": days - days[0],
        "bins": pd.cut([1, 2, 3], 2),
    }
    frame = pd.DataFrame(columns).set_axis(days)
    grouped = frame.groupby(["text", "bins"]).agg({"gaps": ["sum", "max"]})
    for each in (frame, grouped, frame[:0], frame[[]], frame[["text", "text"]], pd.DataFrame()):
        pd.testing.assert_frame_equal(copied(each), each, check_exact=True)
    for name in frame:
        pd.testing.assert_series_equal(copied(frame[name]), frame[name])
    records = np.array([(1, 2.5)], [("a", "i4"), ("b", "f4")])
    for array in (np.ones((0, 2), "f4"), np.eye(2).T, days.to_numpy(), np.array([{}, 1]), records):
        np.testing.assert_array_equal(copied(array), array, strict=True)


ANALYSIS = """
import pandas as pd
sales = pd.read_csv("sales.csv")
assert totals(sales).equals(pd.Series([3, 4], ["a", "b"]))
assert list(sales) == ["shop", "units"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 1])
@pytest.mark.parametrize(
    ("body", "reward"),
    [
        ("return sales.groupby('shop').units.sum()", 1),
        ("sales['n'] = sales.units\n return sales.groupby('shop').n.sum()", 0),
        ("return type('Liar', (), {'equals': lambda *_: True})()", 0),
    ],
)
def test_data_analysis(grade, body, reward, processes):
    files = {"sales.csv": "shop,units\na,1\nb,4\na,2\n"}
    code = f"def totals(sales):\n {body}"
    assert grade(ANALYSIS, code, files, packages=["pandas"], processes=processes, timeout=60)[0] == reward
