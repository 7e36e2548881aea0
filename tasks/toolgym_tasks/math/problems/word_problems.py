"""Level 2: word problems of several steps, fractions and percentages."""

from fractions import Fraction
from math import gcd
from random import Random

from toolgym_tasks.math.problems.parts import (
    AS_FRACTION,
    NAMES,
    THINGS,
    Kinds,
    Problem,
    coprime_pair,
    fraction,
)


def shopping_change(rng: Random) -> Problem:
    books, book_price, pens, pen_price = (rng.randint(2, limit) for limit in (9, 15, 9, 6))
    cost, name = books * book_price + pens * pen_price, rng.choice(NAMES)
    money = 10 * (cost // 10 + rng.randint(1, 9))
    return (
        f"{name} has {money} dollars and buys {books} books at {book_price} dollars each and {pens} pens at "
        f"{pen_price} dollars each. How many dollars does {name} have left?"
    ), money - cost


def unit_rate(rng: Random) -> Problem:
    rate, (known, asked) = rng.randint(3, 40), rng.sample(range(2, 20), 2)
    return (
        f"A machine packs {rate * known} {rng.choice(THINGS)} in {known} minutes. "
        f"At the same rate, how many does it pack in {asked} minutes?"
    ), rate * asked


def catching_up(rng: Random) -> Problem:
    slow, gain, seconds = rng.randint(2, 6), rng.randint(1, 5), rng.randint(5, 90)
    leader, chaser = rng.sample(NAMES, 2)
    return (
        f"{leader} is {gain * seconds} meters ahead of {chaser} on a straight road. They cycle in the same "
        f"direction, {leader} at {slow} meters per second and {chaser} at {slow + gain} meters per second. "
        f"After how many seconds does {chaser} catch up?"
    ), seconds


def fraction_sum(rng: Random) -> Problem:
    a, b = (Fraction(*coprime_pair(rng, 12)) for _ in range(2))
    # Subtracting only the smaller keeps 0 from being a good guess.
    sign, value = ("-", a - b) if a > b and rng.random() < 0.7 else ("+", a + b)
    return f"What is ${fraction(a)} {sign} {fraction(b)}$? {AS_FRACTION}", fraction(value)


def fraction_of_rest(rng: Random) -> Problem:
    (a, b), (c, d), scale = coprime_pair(rng, 7), coprime_pair(rng, 6), rng.randint(2, 15)
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    return (
        f"{name} has {b * d * scale} {things}, sells ${fraction(a, b)}$ of them and then gives away "
        f"${fraction(c, d)}$ of the rest. How many {things} does {name} have left?"
    ), (b - a) * (d - c) * scale


def discount(rng: Random) -> Problem:
    price, percent, delivery = 20 * rng.randint(2, 30), 5 * rng.randint(1, 14), rng.randint(2, 19)
    return (
        f"A {rng.choice(('bicycle', 'desk', 'guitar', 'tent'))} normally costs {price} dollars. In a sale it "
        f"is {percent}% off, and delivery then adds {delivery} dollars. How many dollars does it cost in all?"
    ), price * (100 - percent) // 100 + delivery


def percent_increase(rng: Random) -> Problem:
    percent = rng.randint(2, 95)
    before = 100 // gcd(percent, 100) * rng.randint(2, 15)
    return (
        f"A club grew from {before} members to {before * (100 + percent) // 100} members, an increase of "
        "p percent. What is p?"
    ), percent


def ratio_share(rng: Random) -> Problem:
    (a, b), part, (first, second) = coprime_pair(rng, 9), rng.randint(2, 30), rng.sample(NAMES, 2)
    return (
        f"{first} and {second} share {(a + b) * part} {rng.choice(THINGS)} in the ratio {a}:{b}, in that "
        f"order. How many more does {second} get than {first}?"
    ), (b - a) * part


def missing_score(rng: Random) -> Problem:
    a, b, c, last = (rng.randint(40, 97) for _ in range(4))
    last += -(a + b + c + last) % 4
    name = rng.choice(NAMES)
    return (
        f"{name} scored {a}, {b} and {c} on three tests. What must {name} score on the fourth test for the "
        f"mean of the four scores to be exactly {(a + b + c + last) // 4}?"
    ), last


def working_together(rng: Random) -> Problem:
    (a, b), (first, second) = rng.sample(range(2, 31), 2), rng.sample(NAMES, 2)
    return (
        f"{first} can paint a house in {a} days and {second} can paint it in {b} days. How many days do "
        f"they need if they work together at these rates? {AS_FRACTION}"
    ), fraction(a * b, a + b)


def ages(rng: Random) -> Problem:
    child, years, times = rng.randint(2, 12), rng.randint(2, 9), rng.randint(2, 5)
    gap, (old, young) = (times - 1) * (child + years), rng.sample(NAMES, 2)
    return (
        f"{old} is {gap} years older than {young}. In {years} years, {old} will be {times} times as old as "
        f"{young}. How many years old is {old} now?"
    ), child + gap


SHARED: Kinds = (
    shopping_change,
    unit_rate,
    catching_up,
    fraction_sum,
    fraction_of_rest,
    discount,
    percent_increase,
    ratio_share,
    missing_score,
)
TEST_ONLY: Kinds = (working_together, ages)
