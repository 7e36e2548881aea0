"""`toolgym compare`, and how often the intervals hold the truth."""

import runpy
import shutil
from pathlib import Path

import pytest

from commanding import result_of, toolgym
from faulty import endpoint
from toolgym import InputError
from toolgym_agent import StopReason, Trajectory, load_episodes
from toolgym_agent.scoring.intervals import difference_interval, mean_interval, wilson_interval
from toolgym_agent.storage import write_episodes

TESTS = Path(__file__).parents[1]
SIMULATION = runpy.run_path(str(TESTS.parent / "benchmarks/intervals.py"))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, *tasks, model="m"):
    """Each task is its question and its rewards. None is a failure."""
    with Path(name).open("a") as file:
        episodes = (
            Trajectory(
                index=index,
                member=member,
                messages=[{"role": "system", "content": name}, {"role": "user", "content": question}],
                opening=2,
                rewards=[reward or 0],
                stop=StopReason.ERROR if reward is None else StopReason.DONE,
                model=model,
            )
            for index, (question, *rewards) in enumerate(tasks)
            for member, reward in enumerate(rewards)
        )
        write_episodes(file, episodes)
    return name


def test_the_paired_difference_and_the_tasks_that_changed(capsys):
    a = save("a.jsonl", *((f"Q{n} [bold]\x1b", int(n < 40)) for n in range(100)))
    b = save("b.jsonl", *((f"Q{n} [bold]\x1b", int(2 <= n < 52)) for n in range(100)))
    found = result_of(capsys, "compare", a, b)
    assert [found[key] for key in ("a", "b", "difference", "better", "worse")] == pytest.approx(
        [0.4, 0.5, 0.1, 12, 2]
    )
    half = 1.96 * ((16 - 100 / 102) / 101 / 102) ** 0.5  # 13 up and 3 down, of 102
    assert found["interval"] == pytest.approx([10 / 102 - half, 10 / 102 + half], abs=1e-4)
    assert [each["index"] for each in found["changed"]] == [0, 1, *range(40, 52)]
    toolgym("compare", a, b, "--show", 3)
    out = capsys.readouterr().out
    for text in ("B is better than A", "Better in B, the first 3 of 12:", "Worse in B:", r"Q0 [bold]\x1b"):
        assert text in out


def test_tasks_are_paired_by_question_wherever_they_stand(capsys):
    a = save("a.jsonl", ("x", 1), ("y", 0), ("same", 0), ("same", 1), ("failed", 1), ("only", 1))
    b = save("b.jsonl", ("y", 0, 1), ("x", 1, 1), ("same", 0, 0), ("same", 1, None), ("failed", None))
    found = result_of(capsys, "compare", a, b)
    assert (found["tasks"], found["only_in_a"], found["difference"]) == (4, 2, 0.125)
    toolgym("compare", a, b)
    out, errors = capsys.readouterr()
    assert ("could be noise" in out, "2 of A's 6 tasks" in errors) == (True, True)


def test_other_questions_are_paired_only_on_request(capsys):
    a, b = save("a.jsonl", ("x", 0), ("y", 0)), save("b.jsonl", ("x, please", 1), ("y, please", 0))
    with pytest.raises(InputError, match="--by-index"):
        toolgym("compare", a, b)
    assert result_of(capsys, "compare", a, b, "--by-index")["difference"] == 0.5
    toolgym("compare", a, b, "--by-index")
    assert "A: x\n  B: x, please" in capsys.readouterr().err


def test_two_prompts_on_the_same_rows_are_paired_by_row(capsys):
    rows = ["What is 1 + 1?,2", "What is 1 + 2?,3"]
    with endpoint(lambda request: {"content": r"\boxed{2}" * ("Box" in str(request))}) as url:
        for name, order in (("Say", rows), ("Box", rows[::-1])):
            Path(f"{name}.csv").write_text("\n".join(["question,answer", *order]))
            task = "toolgym/Math-v0", f"data={name}.csv", f"instruction={name} it."
            toolgym("eval", *task, "--model", "m", "--base-url", url, "--out", f"{name}.jsonl")
    assert {(each.task_id, each.model) for each in load_episodes("Say.jsonl")} == {("toolgym/Math-v0", "m")}
    assert [each["index"] for each in result_of(capsys, "compare", "Say.jsonl", "Box.jsonl")["changed"]] == [
        0
    ]
    toolgym("compare", "Say.jsonl", "Box.jsonl")
    assert "Box it." in capsys.readouterr().err


def test_a_released_run_is_compared_with_itself_and_with_another(capsys):
    for name in ("full", "lora"):
        shutil.copytree(TESTS / "compatibility/764745f" / name, name)
    first, last = (sorted(Path("full/episodes").glob("eval-*"))[place] for place in (0, -1))
    assert result_of(capsys, "compare", "full") == result_of(capsys, "compare", first, last)
    assert result_of(capsys, "compare", "full", "lora")["a"] == result_of(capsys, "compare", "full")["b"]


def test_what_cannot_be_compared_is_named():
    a = save("a.jsonl", ("x", 1))
    save(mixed := save("mixed.jsonl", ("x", 1)), ("x", 0), model="other")
    Path("empty").mkdir()
    for paths, cause in [
        ([a], "second result"),
        ([a, "lost.jsonl"], "no data file"),
        ([a, "empty"], "holds no files"),
        ([a, mixed], "several models: m, other"),
    ]:
        with pytest.raises(InputError, match=cause):
            toolgym("compare", *paths)


def test_intervals_at_the_edges():
    assert mean_interval([[1], [0], [0]]) == pytest.approx(wilson_interval(1 / 3, 3))
    assert mean_interval([[0] * 8] * 10) == wilson_interval(0, 10)
    assert mean_interval([[0, 1]] * 50) == wilson_interval(0.5, 100)
    low, high = difference_interval([[0]] * 20, [[0]] * 20)
    assert -0.2 < low == -high < -0.1
    assert difference_interval([[0]] * 20, [[1]] * 20)[1] == 1
    assert difference_interval([[0], [1]] * 10, [[100.5], [101.4]] * 10) == pytest.approx(
        (100.43, 100.47), abs=0.005
    )
    assert difference_interval([[0.5]], [[0.7]]) is None


@pytest.mark.parametrize("samples", [1, 8])
@pytest.mark.parametrize("rates", SIMULATION["RATES"])
def test_intervals_hold_the_truth_and_are_about_as_narrow_as_a_bootstrap(rates, samples):
    found = SIMULATION["simulate"](SIMULATION["RATES"][rates], 100, samples, 500)
    assert min(found["mean_coverage"], found["difference_coverage"]) > 0.92
    assert max(found["mean_width"], found["difference_width"]) < 1.4
