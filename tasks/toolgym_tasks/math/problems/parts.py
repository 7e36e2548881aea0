"""What the kinds are built from: words, draws and LaTeX."""

from collections.abc import Callable
from fractions import Fraction
from math import gcd, isqrt
from random import Random

Problem = tuple[str, int | str]
"""A question and its answer."""

Kinds = tuple[Callable[[Random], Problem], ...]

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Hugo", "Ines", "Kofi", "Lena", "Omar", "Priya")
# Plurals only: every count that precedes one is at least 2.
THINGS = ("apples", "beads", "books", "cards", "coins", "marbles", "pencils", "shells", "stamps", "stickers")

AS_FRACTION = "Give an integer or a fraction in lowest terms."
AS_RADICAL = "Give the exact value in simplest radical form."


def nonzero(rng: Random, limit: int) -> int:
    """Draw an integer from -limit to limit, other than 0."""
    return rng.choice((-1, 1)) * rng.randint(1, limit)


def coprime_pair(rng: Random, limit: int) -> tuple[int, int]:
    """Draw 0 < a < b <= limit with no common factor, so that a ratio has only one spelling."""
    while True:
        a, b = sorted(rng.sample(range(1, limit + 1), 2))
        if gcd(a, b) == 1:
            return a, b


def fraction(numerator: int | Fraction, denominator: int = 1) -> str:
    """Write a quotient in lowest terms, with its sign in front."""
    value = Fraction(numerator, denominator)
    if value.denominator == 1:
        return str(value)
    sign = "-" if value < 0 else ""
    return rf"{sign}\frac{{{abs(value.numerator)}}}{{{value.denominator}}}"


def radical(square: int) -> str:
    """Write the square root of a positive integer in simplest form."""
    outside = next(k for k in range(isqrt(square), 0, -1) if square % (k * k) == 0)
    inside = square // (outside * outside)
    return str(outside) if inside == 1 else terms((outside, rf"\sqrt{{{inside}}}"))


def terms(*pairs: tuple[int, str]) -> str:
    """Write a sum of (coefficient, symbol) pairs as a person would: "x - 3", never "1x + -3"."""
    written = []
    for coefficient, symbol in pairs:
        if abs(coefficient) == 1 and symbol:
            written.append(symbol if coefficient == 1 else f"-{symbol}")
        elif coefficient:
            written.append(f"{coefficient}{symbol}")
    return " + ".join(written).replace("+ -", "- ") or "0"
