"""Level 1: one step, small numbers and few words, so that a tiny model earns some reward."""

from random import Random

from toolgym_tasks.math.problems.parts import NAMES, THINGS, Kinds, Problem


def addition(rng: Random) -> Problem:
    a, b, name, things = rng.randint(2, 50), rng.randint(2, 30), rng.choice(NAMES), rng.choice(THINGS)
    wordings = (
        f"What is {a} + {b}?",
        f"What is the sum of {a} and {b}?",
        f"{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
    )
    return rng.choice(wordings), a + b


def subtraction(rng: Random) -> Problem:
    left, b, name, things = rng.randint(1, 50), rng.randint(2, 20), rng.choice(NAMES), rng.choice(THINGS)
    wordings = (
        f"What is {left + b} - {b}?",
        f"What is {left + b} minus {b}?",
        f"{name} has {left + b} {things} and gives away {b}. How many {things} does {name} have left?",
    )
    return rng.choice(wordings), left


def multiplication(rng: Random) -> Problem:
    a, b, things = rng.randint(2, 20), rng.randint(2, 12), rng.choice(THINGS)
    wordings = (
        f"What is {a} times {b}?",
        f"What is the product of {a} and {b}?",
        f"There are {a} boxes with {b} {things} in each. How many {things} are there in all?",
    )
    return rng.choice(wordings), a * b


def division(rng: Random) -> Problem:
    share, b, things = rng.randint(2, 30), rng.randint(2, 10), rng.choice(THINGS)
    wordings = (
        f"What is {share * b} divided by {b}?",
        f"What is {share * b} / {b}?",
        f"If {b} friends share {share * b} {things} equally, how many {things} does each friend get?",
    )
    return rng.choice(wordings), share


def missing_addend(rng: Random) -> Problem:
    x, b = rng.randint(1, 70), rng.randint(2, 20)
    return rng.choice((f"What number plus {b} equals {x + b}?", f"If x + {b} = {x + b}, what is x?")), x


def rounding(rng: Random) -> Problem:
    # No last digit is 5, where conventions differ.
    ten, offset = 10 * rng.randint(2, 60), rng.choice((-4, -3, -2, -1, 1, 2, 3, 4))
    return f"Round {ten + offset} to the nearest ten.", ten


def skip_counting(rng: Random) -> Problem:
    start, step = rng.randint(1, 60), rng.randint(2, 10)
    shown = ", ".join(str(start + i * step) for i in range(4))
    return f"Count on in equal steps: {shown}. What number comes next?", start + 4 * step


SHARED: Kinds = (addition, subtraction, multiplication, division, missing_addend, rounding)
TEST_ONLY: Kinds = (skip_counting,)
