"""Level 3: algebra, geometry and number theory."""

from math import isqrt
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


def linear_equation(rng: Random) -> Problem:
    x, (a, c), b = nonzero(rng, 30), rng.sample(range(2, 13), 2), nonzero(rng, 15)
    right = terms((c, "x"), (a * (x + b) - c * x, ""))
    return f"Solve for $x$: ${a}({terms((1, 'x'), (b, ''))}) = {right}$.", x


def quadratic_roots(rng: Random) -> Problem:
    # No root is 0, which would leave the other one standing in the question.
    low, high = sorted(rng.sample([root for root in range(-20, 21) if root], 2))
    left = terms((1, "x^2"), (-low - high, "x"), (low * high, ""))
    return f"Find both solutions of ${left} = 0$. Separate them with a comma.", f"{low}, {high}"


def composition(rng: Random) -> Problem:
    a, b, c, x = rng.randint(2, 9), nonzero(rng, 15), nonzero(rng, 9), nonzero(rng, 9)
    f, g = terms((a, "x"), (b, "")), terms((1, "x^2"), (c, "x"))
    return f"Let $f(x) = {f}$ and $g(x) = {g}$. What is $f(g({x}))$?", a * (x * x + c * x) + b


def line_intercept(rng: Random) -> Problem:
    (x1, x2), (y1, y2) = rng.sample((*range(-9, 0), *range(1, 10)), 2), rng.sample(range(-12, 13), 2)
    return (
        f"A line passes through $({x1}, {y1})$ and $({x2}, {y2})$. What is the $y$-coordinate of the point "
        f"where it crosses the $y$-axis? {AS_FRACTION}"
    ), fraction(y1 * x2 - y2 * x1, x2 - x1)


def right_triangle(rng: Random) -> Problem:
    leg, hypotenuse = sorted(rng.sample(range(2, 41), 2))
    return (
        f"A right triangle has a hypotenuse of length {hypotenuse} and a leg of length {leg}. "
        f"How long is the other leg? {AS_RADICAL}"
    ), radical(hypotenuse**2 - leg**2)


def rectangle_area(rng: Random) -> Problem:
    width, extra = rng.randint(2, 30), rng.randint(2, 20)
    return (
        f"A rectangle is {extra} cm longer than it is wide, and its perimeter is {4 * width + 2 * extra} cm. "
        "What is its area in square centimeters?"
    ), width * (width + extra)


def polygon_angle(rng: Random) -> Problem:
    shape, sides = rng.choice((("quadrilateral", 4), ("pentagon", 5), ("hexagon", 6)))
    total = 180 * (sides - 2)
    while True:
        angles = [total // sides + rng.randint(-40, 40) for _ in range(sides - 1)]
        if 20 <= (last := total - sum(angles)) < 180:
            break
    return (
        f"All but one of the interior angles of a convex {shape} measure {', '.join(map(str, angles[:-1]))} "
        f"and {angles[-1]} degrees. How many degrees does the remaining interior angle measure?"
    ), last


def common_divisor(rng: Random) -> Problem:
    (a, b), divisor = coprime_pair(rng, 20), rng.randint(4, 60)
    return f"What is the greatest common divisor of {a * divisor} and {b * divisor}?", divisor


def divisor_sum(rng: Random) -> Problem:
    n = rng.randint(2, 30) * rng.randint(6, 40)
    small = [d for d in range(1, isqrt(n) + 1) if n % d == 0]
    total = sum(d if d * d == n else d + n // d for d in small)
    return f"What is the sum of all the positive divisors of {n}, including the number itself?", total


def base_conversion(rng: Random) -> Problem:
    base = rng.randint(2, 9)
    digits = [rng.randrange(1, base), *(rng.randrange(base) for _ in range(6 if base < 4 else 3))]
    numeral = "".join(map(str, digits))
    return f"A number is written {numeral} in base {base}. What is it in base ten?", int(numeral, base)


def triangle_area(rng: Random) -> Problem:
    while True:
        x1, y1, x2, y2, x3, y3 = (rng.randint(-9, 9) for _ in range(6))
        if doubled := abs((x2 - x1) * (y3 - y1) - (x3 - x1) * (y2 - y1)):
            break
    return (
        f"What is the area of the triangle with vertices $({x1}, {y1})$, $({x2}, {y2})$ and $({x3}, {y3})$? "
        f"{AS_FRACTION}"
    ), fraction(doubled, 2)


SHARED: Kinds = (
    linear_equation,
    quadratic_roots,
    composition,
    line_intercept,
    right_triangle,
    rectangle_area,
    polygon_angle,
    common_divisor,
    divisor_sum,
)
TEST_ONLY: Kinds = (base_conversion, triangle_area)
