import random
import re
from fractions import Fraction

import gymnasium as gym
import pytest

from toolgym import InputError
from toolgym.checks.subject import play, solving, total
from toolgym_tasks.math.calculator import calculator
from toolgym_tasks.math.rewrites import Problem, rewritten

ROW = {
    "Question": "Al 's number0 pens , and number1 ?",
    "Numbers": "1.0 3.0",
    "Equation": "/ number0 number1",
    "Answer": 0.333,
}


def task_of(**changes):
    return gym.make("toolgym/SVAMP-v0", data=[ROW | changes]).unwrapped.task_at(0)


def test_a_training_row_is_filled_in_and_its_rounded_answer_made_exact():
    assert dict(task_of()) == {"question": "Al's 1 pens, and 3?", "answer": "1/3", "expression": "1 / 3"}
    assert task_of(Answer=5.0)["answer"] == "5"


@pytest.mark.parametrize("equation", ["+ number0", "+ number0 number1 number1", "+ number0 number2"])
def test_a_broken_equation_is_refused(equation):
    with pytest.raises(InputError, match="do not go together"):
        task_of(Equation=equation)


@pytest.mark.parametrize("seed", range(30))
def test_an_equation_keeps_its_value_in_infix_form(seed):
    rng = random.Random(seed)

    def tree(depth):
        if not depth or rng.random() < 0.2:
            return str(number := rng.choice([-7, 2, 3, 11])), Fraction(number)
        (left, a), (right, b) = tree(depth - 1), tree(depth - 1)
        sign = rng.choice("+-*/" if b else "+-*")
        return f"{sign} {left} {right}", {"+": a + b, "-": a - b, "*": a * b, "/": b and a / b}[sign]

    equation, value = tree(3)
    assert Fraction(calculator(task_of(Equation=equation)["expression"]).split()[0]) == value


def test_a_missing_clone_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="arkilpatel/SVAMP, and name it in data="):
        gym.make("toolgym/SVAMP-v0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "rewrite", "count"), [("train", False, 2582), ("train", True, 2582), ("test", False, 1000)]
)
def test_the_solutions_use_the_calculator_and_are_right(public_data, split, rewrite, count):
    env = gym.make("toolgym/SVAMP-v0", data=public_data / "svamp", split=split, rewrite=rewrite)
    assert (env.unwrapped.num_tasks, env.unwrapped.has_splits) == (count, True)
    for index in range(count):
        env.reset(options={"index": index})
        steps = play(env, solving(env))
        assert (len(steps), steps[0][4]["tool_errors"], total(steps)) == (2, 0, 1), env.unwrapped.task


def rewrites_of(text, expression):
    problems = (rewritten(Problem.of(text, expression), random.Random(seed)) for seed in range(300))
    return {problem.text: problem.expression for problem in problems}


@pytest.mark.parametrize(
    ("story", "question", "expression"),
    [
        ("Al bought 3 pens and 8 mugs.", "How many more mugs than pens did Al buy?", "8 - 3"),
        ("Al grew 9 figs. Bo grew 4 figs.", "How many more figs did Al grow than Bo?", "9 - 4"),
        ("Al made 9 pies. He sold 4 pies.", "How many more pies did Al make than sell?", "9 - 4"),
        (
            "Al ran 2 laps today and 5 on Monday.",
            "How many more laps did Al run on Monday than today?",
            "5 - 2",
        ),
        ("There are 2 cats, 7 dogs and 4 hens.", "How many dogs and hens are there?", "7 + 4"),
        ("Al had 5 pens and 2 mugs. 1 broke.", "How many more pens than mugs did Al have at first?", "5 - 2"),
    ],
)
def test_another_question_is_asked_of_the_same_story(story, question, expression):
    assert rewrites_of(f"{story} What is the total?", "0")[f"{story} {question}"] == expression


@pytest.mark.parametrize(
    "story",
    [
        "There are 5 pens and 9 mugs. Al took 2 pens.",
        "Al has 5 pens and 9 mugs. He gives 2 pens away.",
        "Al bought 5 pens and 9 mugs. Later he bought another 2 pens.",
        "Al bought 5 pens and 5 mugs.",
    ],
)
def test_no_question_is_asked_whose_answer_the_story_goes_on_to_change(story):
    assert set(rewrites_of(f"{story} What is the total?", "0").values()) == {"0"}


def test_an_added_number_counts_something_that_is_not_asked_about():
    found = rewrites_of("Al had 12 pens. Al gave away 5 pens. How many pens does Al have?", "12 - 5")
    kept = [text for text, expression in found.items() if expression == "12 - 5"]
    assert len(kept) > 50
    for text in kept:
        asked = re.search("How many (.*) does Al have", text)[1]
        al_s = " ".join(sentence for sentence in text.split(". ") if sentence.startswith("Al "))
        assert re.findall(rf"(\d+) {asked}", al_s) == ["12", "5"], text
        assert len(re.findall(r"\d+", text)) > 2


@pytest.mark.parametrize("seed", range(20))
def test_any_words_can_be_rewritten_and_keep_the_numbers_that_solve_them(seed):
    rng = random.Random(seed)
    words = [
        "Al",
        "he",
        "had",
        "has",
        "bought",
        "4 pens",
        "9 mugs",
        "0.5",
        "$ 3",
        "and",
        "on Monday",
        ".",
        "(",
    ]
    for _ in range(100):
        story = " ".join(rng.choices(words, k=rng.randrange(12))).replace(" .", ".")
        after = rewritten(Problem.of(f"{story} 7 pens. How many pens did Al buy?", "7"), rng)
        assert set(re.findall(r"\d+", after.expression)) <= set(re.findall(r"\d+", after.text))


def test_rewriting_repeats_and_never_touches_the_test_split(public_data):
    def tasks(split, rewrite):
        env = gym.make("toolgym/SVAMP-v0", data=public_data / "svamp", split=split, rewrite=rewrite).unwrapped
        return [dict(env.task_at(index)) for index in range(env.num_tasks)]

    assert tasks("test", True) == tasks("test", False)
    assert tasks("train", True) == tasks("train", True) != tasks("train", False)
