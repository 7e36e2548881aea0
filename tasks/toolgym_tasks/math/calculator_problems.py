"""One-step word problems whose numbers are too large for a small model to work out unaided."""

import random
import zlib

from toolgym.data.sources import Row

_NAMES = (
    "Ava",
    "Ben",
    "Chen",
    "Dara",
    "Emma",
    "Hugo",
    "Ivy",
    "Kofi",
    "Lena",
    "Mia",
    "Noah",
    "Omar",
    "Sam",
    "Zoe",
)
_THINGS = (
    "apples",
    "beads",
    "books",
    "cards",
    "coins",
    "eggs",
    "marbles",
    "nails",
    "pens",
    "shells",
    "stamps",
)
_WORDINGS = {
    "+": (
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "A shop has {a} {things} and buys {b} more. How many {things} are there in total?",
        "What is {a} plus {b}?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "A shop has {a} {things} and sells {b}. How many {things} are left?",
        "What is {a} minus {b}?",
    ),
    "*": (
        "{name} has {a} boxes with {b} {things} in each. How many {things} does {name} have?",
        "A shop sells {a} {things} a day for {b} days. How many {things} does it sell?",
        "What is {a} times {b}?",
    ),
}
_TEST_SHARE = 10  # one pair of numbers in this many


def make_calculator_problem(rng: random.Random, split: str) -> Row:
    """The two numbers decide the split, so no wording brings a test problem into training."""
    sign = rng.choice(tuple(_WORDINGS))
    low, high = (101, 1000) if sign == "*" else (1001, 10_000)
    while True:
        a, b = sorted(rng.sample(range(low, high), 2), reverse=True)
        if (zlib.crc32(f"{a} {b}".encode()) % _TEST_SHARE == 0) == (split == "test"):
            break
    question = rng.choice(_WORDINGS[sign]).format(
        a=a, b=b, name=rng.choice(_NAMES), things=rng.choice(_THINGS)
    )
    return {"question": question, "answer": str({"+": a + b, "-": a - b, "*": a * b}[sign])}
