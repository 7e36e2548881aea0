"""Level 4: counting, probability, sequences, modular arithmetic, systems and radicals."""

from fractions import Fraction
from math import comb, lcm
from random import Random

from toolgym_tasks.math.problems.parts import (
    AS_FRACTION,
    AS_RADICAL,
    Kinds,
    Problem,
    coprime_pair,
    fraction,
    nonzero,
    radical,
    terms,
)


def committee(rng: Random) -> Problem:
    teachers, students, size = rng.randint(3, 12), rng.randint(5, 16), rng.randint(3, 5)
    return (
        f"A committee of {size} people is chosen from {teachers} teachers and {students} students. "
        "How many different committees include at least one teacher and at least one student?"
    ), comb(teachers + students, size) - comb(teachers, size) - comb(students, size)


def multiples(rng: Random) -> Problem:
    limit, (a, b) = rng.randint(100, 999), sorted(rng.sample(range(2, 16), 2))
    return (
        f"How many integers from 1 to {limit}, inclusive, are divisible by neither {a} nor {b}?",
        limit - limit // a - limit // b + limit // lcm(a, b),
    )


def same_color(rng: Random) -> Problem:
    red, blue, green = (rng.randint(2, 15) for _ in range(3))
    return (
        f"A bag holds {red} red, {blue} blue and {green} green balls. Two are drawn at random without "
        f"replacement. What is the probability that they have the same color? {AS_FRACTION}"
    ), fraction(comb(red, 2) + comb(blue, 2) + comb(green, 2), comb(red + blue + green, 2))


def arithmetic_series(rng: Random) -> Problem:
    first, step, count = nonzero(rng, 20), nonzero(rng, 9), rng.randint(10, 40)
    i, j = sorted(rng.sample(range(2, 13), 2))
    return (
        f"An arithmetic sequence $a_1, a_2, \\ldots$ has $a_{{{i}}} = {first + (i - 1) * step}$ and "
        f"$a_{{{j}}} = {first + (j - 1) * step}$. What is the sum of its first {count} terms?"
    ), count * first + step * comb(count, 2)


def recurrence(rng: Random) -> Problem:
    a, b, p, q, n = nonzero(rng, 9), nonzero(rng, 9), rng.randint(1, 3), nonzero(rng, 3), rng.randint(5, 8)
    question = (
        f"A sequence has $a_1 = {a}$, $a_2 = {b}$ and $a_n = {terms((p, 'a_{n-1}'), (q, 'a_{n-2}'))}$ "
        f"for $n > 2$. What is $a_{n}$?"
    )
    for _ in range(n - 2):
        a, b = b, p * b + q * a
    return question, b


def modular_power(rng: Random) -> Problem:
    # Large primes spread the remainders; with other moduli 0 and 1 are good guesses.
    modulus = rng.choice((23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97))
    base, exponent = rng.randint(2, 20), (modulus - 1) * rng.randint(1, 9) + rng.randint(3, 11)
    question = f"What is the remainder when ${base}^{{{exponent}}}$ is divided by {modulus}?"
    return question, pow(base, exponent, modulus)


def two_remainders(rng: Random) -> Problem:
    while True:
        m, n = coprime_pair(rng, 25)
        x = rng.randint(n, m * n)
        if x % m and x % n:
            break
    return (
        f"What is the smallest positive integer that leaves a remainder of {x % m} when divided by {m} "
        f"and a remainder of {x % n} when divided by {n}?"
    ), x


def linear_system(rng: Random) -> Problem:
    while True:
        a, b, c, d = rng.randint(1, 9), nonzero(rng, 9), rng.randint(1, 9), nonzero(rng, 9)
        if a * d != b * c:
            break
    x, y = nonzero(rng, 12), nonzero(rng, 12)
    first, second = (f"${terms((p, 'x'), (q, 'y'))} = {p * x + q * y}$" for p, q in ((a, b), (c, d)))
    return f"Solve the system {first} and {second}. Give the ordered pair $(x, y)$.", f"({x}, {y})"


def radical_sum(rng: Random) -> Problem:
    # Asked through areas, since a sum of roots in the question would itself equal the answer.
    core, factors = rng.choice((2, 3, 5, 6, 7, 10, 11, 13, 14, 15)), rng.sample(range(1, 11), 3)
    a, b, c = (core * factor**2 for factor in factors)
    return (
        f"Three squares have areas {a}, {b} and {c}. What is the sum of their perimeters? {AS_RADICAL}",
        radical(core * (4 * sum(factors)) ** 2),
    )


def binomial_coefficient(rng: Random) -> Problem:
    a, b, n = rng.randint(1, 5), nonzero(rng, 5), rng.randint(4, 8)
    k = rng.randint(2, n - 1)
    return (
        f"What is the coefficient of $x^{k}$ in the expansion of $({terms((a, 'x'), (b, ''))})^{n}$?",
        comb(n, k) * a**k * b ** (n - k),
    )


def lattice_paths(rng: Random) -> Problem:
    x, y = rng.randint(3, 9), rng.randint(3, 9)
    p, q = rng.randrange(1, x), rng.randrange(1, y)
    return (
        f"A path goes from $(0, 0)$ to $({x}, {y})$ in steps of one unit right or one unit up. "
        f"How many such paths avoid the point $({p}, {q})$?"
    ), comb(x + y, x) - comb(p + q, p) * comb(x - p + y - q, x - p)


def geometric_series(rng: Random) -> Problem:
    first, ratio = rng.randint(2, 40), rng.choice((-1, 1)) * Fraction(*coprime_pair(rng, 9))
    return (
        f"The first two terms of an infinite geometric series are ${first}$ and ${fraction(first * ratio)}$, "
        f"in that order. What is its sum? {AS_FRACTION}"
    ), fraction(first / (1 - ratio))


SHARED: Kinds = (
    committee,
    multiples,
    same_color,
    arithmetic_series,
    recurrence,
    modular_power,
    two_remainders,
    linear_system,
    radical_sum,
    binomial_coefficient,
)
TEST_ONLY: Kinds = (lattice_paths, geometric_series)
