import json
import pickle
from contextlib import closing
from fractions import Fraction

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolgym import ChatEnv, InfrastructureError, InputError, Task, Verdict
from toolgym import verifiers as v
from toolgym.verifiers.matchers import read_number

FORMS = [v.boxed(), v.tagged("final"), v.fenced("json"), v.after("Answer:")]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@given(
    st.sampled_from(FORMS), st.text("ab {}\\<>`\n"), st.text("abc 12", min_size=1).map(str.strip).filter(bool)
)
def test_an_extractor_takes_the_last_answer_after_any_reasoning(form, noise, answer):
    assert form(f"<think>{noise}</think>{form.wrap('guess')}\n{form.wrap(answer)}") == answer
    assert form(f"<think>\n{form.wrap(answer)}") is None
    assert form(f"{form.wrap(answer)}\n</think>") is None


@given(st.fractions(), st.integers(), st.text())
def test_numbers_are_read_exactly(fraction, whole, noise):
    assert read_number(str(fraction)) == fraction
    assert read_number(f"{whole:,}.0") == whole
    assert isinstance(read_number(noise), Fraction | None)


@pytest.mark.parametrize(
    ("verifier", "answer", "right", "wrong"),
    [
        (v.exact(), "New York", [" New  York\n"], ["new york", "New York City", "York", ""]),
        (
            v.exact(v.boxed(), ignore_case=True),
            ["a", 7.0],
            [r"\boxed{A}", r"so \boxed{7}."],
            ["a", r"\boxed{a", r"\boxed{}"],
        ),
        (
            v.numeric(),
            1000,
            ["1,000", "1e3", "1000.00", "2000/2"],
            ["1,00,0", "999.9999999999999999", "1 000", "nan", "1/0"],
        ),
        (
            v.numeric(tolerance=0.1),
            "-10",
            ["-11", "−9"],
            ["10", "-11.01", "-10 or 3", "1e999999999", "9" * 9999],
        ),
        (v.regex(r"\d+", v.tagged()), None, ["<answer>12</answer>"], ["12", "<answer>12a</answer>"]),
        (v.json_schema(SCHEMA), None, ['{"n": 1}'], ["{}", '{"n": NaN}', '{"n": 1} x', "[" * 99_999]),
        (v.json_schema("answer"), json.dumps(SCHEMA), ['{"n": 1}'], ['{"n": "1"}']),
    ],
    ids=range(7),
)
def test_matchers(verifier, answer, right, wrong):
    verifier, task = pickle.loads(pickle.dumps(verifier)), Task({"answer": answer})
    assert [verifier(each, task).score for each in right + wrong] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: v.exact("boxed"), "extract must be a function"),
        (lambda: v.exact(v.boxed), "call it"),
        (lambda: v.regex("("), "not a regular expression"),
        (lambda: v.json_schema({"type": "objct"}), "schema is not valid"),
        (lambda: v.numeric()("1", Task({"answer": "one"}, "row 3")), "row 3: 'answer' must be a number"),
        (lambda: v.Rubric({"right": v.exact()}, weights={"rigth": 2}), "did you mean right"),
        (lambda: v.Rubric({"a": v.exact()}, weights={"a": 0}), "weight above 0"),
        (lambda: v.Rubric([v.exact()]), "map names to verifiers"),
    ],
)
def test_bad_settings_are_named(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_a_rubric_weighs_gates_and_names_its_parts():
    asked = []

    async def turns(response, task, messages):
        asked.append(response)
        return len(messages) / 4

    rubric = v.Rubric(
        {"right": v.numeric(v.boxed()), "style": v.Rubric({"turns": turns}), "rude": lambda r, _: "!" in r},
        weights={"right": 3, "rude": -1},
        gates={"format": v.regex(r"\d+", v.boxed())},
    )
    env = ChatEnv([{"question": "q", "answer": 7}], verifier=rubric)
    env.reset()
    assert env.solution() == r"\boxed{7}"
    _, reward, _, _, info = env.step(r"\boxed{7}!")
    assert reward == (3 + 0.5 - 1) / 4
    assert info["parts"] == {"format": 1, "right": 1, "style": 0.5, "style.turns": 0.5, "rude": 1}
    env.reset()
    _, reward, _, _, info = env.step("7")
    assert (reward, info["parts"], len(asked)) == (0, {"format": 0}, 1)


def test_a_part_that_fails_is_never_a_reward():
    with pytest.raises(InfrastructureError, match="finite"):
        v.Rubric({"a": lambda *_: Verdict(1.0, parts={"b": float("nan")})})("", Task({}))


def test_parts_reach_a_vector_envs_info():
    with closing(
        gym.make_vec("test/Reverse-v0", 2, verifier=v.Rubric({"half": lambda r, _: len(r) / 2}))
    ) as envs:
        envs.reset(seed=0)
        assert envs.step(["", "a"])[4]["parts"]["half"].tolist() == [0, 0.5]


LABELLED = [
    {"question": "q", "answer": "7", "response": response, "correct": correct}
    for response, correct in [
        ("7", True),
        ("seven", "yes"),
        ("8", False),
        ("8 or 9", 0),
        ("7 or 8 or 9", "FALSE"),
    ]
]


def test_a_verifier_is_measured_against_labels_or_a_trusted_one():
    def loose(response, task):
        return task["answer"] in response

    found = v.measure(loose, LABELLED)
    assert (found.agreement, found.false_accepts, found.false_rejects) == (0.6, pytest.approx(1 / 3), 0.5)
    assert (found.disagreements, found.position_bias) == ([1, 4], None)
    assert v.measure(loose, LABELLED, trusted=v.exact()).disagreements == [4]
    assert v.measure(lambda r, _: len(r) / 20, LABELLED).length_bias == pytest.approx(1)
    assert v.measure(lambda r, _: float(r) == 7, LABELLED).unscored == 3


def test_a_group_verifiers_taste_for_first_place_is_measured():
    def first_wins(conversations, task):
        return [0.9] + [0.2] * (len(conversations) - 1)

    assert v.measure(first_wins, LABELLED, group=True).position_bias == pytest.approx(0.7)
