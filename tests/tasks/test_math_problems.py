import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import combinations, pairwise, product
from random import Random

import pytest
import sympy
from sympy.abc import x, y
from sympy.parsing.sympy_parser import implicit_multiplication, parse_expr, standard_transformations

import toolgym
from toolgym_tasks.math.problems import LEVELS, make_problem

SPLITS = ("train", "test")
DRAWS = 3000
TEST_ONLY = {
    1: {"skip_counting"},
    2: {"working_together", "ages"},
    3: {"base_conversion", "triangle_area"},
    4: {"lattice_paths", "geometric_series"},
}


@pytest.fixture(scope="module")
def rows():
    rng = Random(0)
    return {
        (s, level): [make_problem(rng, s, level) for _ in range(DRAWS)] for s in SPLITS for level in LEVELS
    }


@pytest.fixture(scope="module")
def by_kind(rows):
    groups = defaultdict(list)
    for (split, _), drawn in rows.items():
        for row in drawn:
            groups[row["kind"], split].append(row)
    return groups


def numbers(text):
    return [int(found) for found in re.findall(r"-?\d+", text)]


def formulas(question):
    return re.findall(r"\$(.+?)\$", question)


def parse(latex):
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"(\1/\2)", latex)
    text = re.sub(r"\\sqrt\{(\d+)\}", r" sqrt(\1)", text).replace("^", "**")
    return parse_expr(text.strip(), transformations=(*standard_transformations, implicit_multiplication))


def equation(latex):
    left, right = latex.split("=")
    return parse(left) - parse(right)


def only(candidates):
    (found,) = candidates
    return found


# Each solver gets the question and the numbers read out of it, and shares no code with the generator.


def skip_counting(_, *shown):
    step = only({b - a for a, b in pairwise(shown)})
    return shown[-1] + step


def ratio_share(_, total, a, b):
    first = only(n for n in range(total) if n * b == (total - n) * a)
    return total - 2 * first


def fraction_of_rest(_, total, a, b, c, d):
    rest = total - Fraction(a, b) * total
    assert rest.denominator == 1
    return rest - Fraction(c, d) * rest


def composition(question, *_):
    f, g = (parse(formula.split("=")[1]) for formula in formulas(question)[:2])
    return f.subs(x, g.subs(x, numbers(question)[-1]))


def polygon_angle(question, *angles):
    assert {3: "quadrilateral", 4: "pentagon", 5: "hexagon"}[len(angles)] in question
    exterior = 360 - sum(180 - angle for angle in angles)
    assert all(0 < angle < 180 for angle in (*angles, exterior))
    return 180 - exterior


def base_conversion(_, numeral, base):
    digits = [int(digit) for digit in reversed(str(numeral))]
    assert max(digits) < base
    return sum(digit * base**place for place, digit in enumerate(digits))


def triangle_area(_, *coordinates):
    a, b, c = combinations(zip(coordinates[::2], coordinates[1::2], strict=True), 2)
    p, q, r = ((x1 - x2) ** 2 + (y1 - y2) ** 2 for (x1, y1), (x2, y2) in (a, b, c))
    return sympy.sqrt(4 * p * q - (p + q - r) ** 2) / 4  # Heron's formula, in squared sides


def committee(_, size, teachers, students):
    return sum(sympy.binomial(teachers, t) * sympy.binomial(students, size - t) for t in range(1, size))


def same_color(_, *counts):
    balls = [color for color, n in enumerate(counts) for _ in range(n)]
    matches = [a == b for a, b in combinations(balls, 2)]
    return Fraction(sum(matches), len(matches))


def arithmetic_series(_, _one, _two, i, a_i, j, a_j, length):
    return sum(a_i + (n - i) * Fraction(a_j - a_i, j - i) for n in range(1, length + 1))


def recurrence(question, *found):
    sequence = [found[1], found[3]]
    rule = parse(formulas(question)[2].split("=")[1].replace("a_{n-1}", "x").replace("a_{n-2}", "y"))
    while len(sequence) < found[-1]:
        sequence.append(rule.xreplace({x: sequence[-1], y: sequence[-2]}))
    return sequence[-1]


def linear_system(question, *_):
    return tuple(only(sympy.linsolve([equation(formula) for formula in formulas(question)[:2]], x, y)))


def lattice_paths(_, x0, y0, x1, y1, *blocked):
    ways = Counter({(x0, y0): 1})
    for i, j in product(range(x0, x1 + 1), range(y0, y1 + 1)):
        if (i, j) != blocked:
            ways[i, j] += ways[i - 1, j] + ways[i, j - 1]
    return ways[x1, y1]


def geometric_series(question, *_):
    first, second = map(parse, formulas(question))
    assert abs(second) < abs(first)
    return only(sympy.roots(first + second / first * x - x))


SOLVERS = {
    "addition": lambda _, a, b: a + b,
    "subtraction": lambda _, a, b: a - b,
    "multiplication": lambda _, a, b: a * b,
    "division": lambda q, a, b: Fraction(b, a) if "friends" in q else Fraction(a, b),
    "missing_addend": lambda _, b, total: only(n for n in range(total) if n + b == total),
    "rounding": lambda _, n: only(ten for ten in range(0, 1000, 10) if abs(ten - n) <= 5),
    "skip_counting": skip_counting,
    "shopping_change": lambda _, money, a, b, c, d: money - sum([b] * a + [d] * c),
    "unit_rate": lambda _, packed, known, asked: Fraction(packed, known) * asked,
    "catching_up": lambda _, lead, slow, fast: only(t for t in range(999) if lead + slow * t == fast * t),
    "fraction_sum": lambda q, *_: parse(only(formulas(q))),
    "fraction_of_rest": fraction_of_rest,
    "discount": lambda _, price, percent, delivery: price - Fraction(percent, 100) * price + delivery,
    "percent_increase": lambda _, before, after: Fraction(after - before, before) * 100,
    "ratio_share": ratio_share,
    "missing_score": lambda _, a, b, c, mean: only(n for n in range(101) if (a + b + c + n) / 4 == mean),
    "working_together": lambda _, a, b: 1 / (Fraction(1, a) + Fraction(1, b)),
    "ages": lambda _, gap, years, k: only(n for n in range(gap, 120) if n + years == k * (n - gap + years)),
    "linear_equation": lambda q, *_: only(sympy.roots(equation(formulas(q)[1]))),
    "quadratic_roots": lambda q, *_: tuple(sorted(sympy.roots(equation(only(formulas(q)))))),
    "composition": composition,
    "line_intercept": lambda _, x1, y1, x2, y2: y1 - Fraction(y2 - y1, x2 - x1) * x1,
    "right_triangle": lambda _, hypotenuse, leg: sympy.sqrt((hypotenuse - leg) * (hypotenuse + leg)),
    "rectangle_area": lambda _, extra, p: only(w * (w + extra) for w in range(p) if 2 * (w + w + extra) == p),
    "polygon_angle": polygon_angle,
    "common_divisor": lambda _, a, b: max(d for d in range(1, a + 1) if a % d == b % d == 0),
    "divisor_sum": lambda _, n: sympy.divisor_sigma(n),
    "base_conversion": base_conversion,
    "triangle_area": triangle_area,
    "committee": committee,
    "multiples": lambda _, low, high, a, b: sum(1 for n in range(low, high + 1) if n % a and n % b),
    "same_color": same_color,
    "arithmetic_series": arithmetic_series,
    "recurrence": recurrence,
    "modular_power": lambda _, base, exponent, modulus: base**exponent % modulus,
    "two_remainders": lambda _, r, m, s, n: next(k for k in range(1, m * n + 1) if (k % m, k % n) == (r, s)),
    "linear_system": linear_system,
    "radical_sum": lambda _, *areas: sum(4 * sympy.sqrt(area) for area in areas),
    "binomial_coefficient": lambda q, *_: sympy.expand(parse(formulas(q)[1])).coeff(parse(formulas(q)[0])),
    "lattice_paths": lattice_paths,
    "geometric_series": geometric_series,
}


def simplest_latex(value):
    if isinstance(value, tuple):
        return ",".join(map(simplest_latex, value))
    return sympy.latex(sympy.sympify(value)).replace(" ", "")


@pytest.mark.parametrize("kind", SOLVERS)
def test_answers_are_right_and_in_simplest_form(by_kind, kind):
    sample = by_kind[kind, "train"][:25] + by_kind[kind, "test"][:25]
    assert len(sample) >= 25
    for row in sample:
        expected = simplest_latex(SOLVERS[kind](row["question"], *numbers(row["question"])))
        if "ordered pair" in row["question"]:
            expected = f"({expected})"
        assert row["answer"].replace(" ", "") == expected, row


def test_every_kind_has_a_solver_and_one_level(rows):
    kinds = {(row["kind"], row["level"]) for drawn in rows.values() for row in drawn}
    assert sorted(kind for kind, _ in kinds) == sorted(SOLVERS)


@pytest.mark.parametrize("level", LEVELS)
def test_test_only_kinds_stay_out_of_train(rows, level):
    train, test = ({row["kind"] for row in rows[split, level]} for split in SPLITS)
    assert test - train == TEST_ONLY[level]
    assert train < test


def test_splits_share_no_problem_however_it_is_worded(rows):
    train, test = (
        {tuple(sorted(map(abs, numbers(row["question"])))) for level in LEVELS for row in rows[split, level]}
        for split in SPLITS
    )
    assert not train & test


def test_every_kind_has_plenty_of_problems_in_each_split(by_kind):
    for key, drawn in by_kind.items():
        if drawn:
            assert len({tuple(numbers(row["question"])) for row in drawn}) >= 40, key


def test_the_easiest_level_is_short_and_varied(rows):
    questions = {row["question"] for split in SPLITS for row in rows[split, 1]}
    assert len(questions) > 3000
    assert max(len(question.split()) for question in questions) <= 20


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("level", LEVELS)
def test_guessing_and_copying_earn_little(rows, split, level):
    drawn = rows[split, level]
    assert max(Counter(row["answer"] for row in drawn).values()) < 0.03 * DRAWS
    copied = [row for row in drawn if re.search(rf"(?<!\d){re.escape(row['answer'])}(?!\d)", row["question"])]
    assert len(copied) < 0.01 * DRAWS


def test_questions_are_written_cleanly(rows):
    blemish = re.compile(r"(?<!\d)[01][xya(]|[-+] ?[-+]|[-+] 0|\b1 [a-z]+s\b|  |\bboxed")
    for drawn in rows.values():
        for row in drawn:
            # "equals" and "is" are verbs, not plurals.
            assert not blemish.search(re.sub(r" (equals|is)\b", ",", row["question"])), row
            assert row["question"].count("$") % 2 == 0, row


def test_a_row_has_the_documented_keys_and_any_level():
    rng = Random(1)
    drawn = [make_problem(rng, "train") for _ in range(100)]
    assert {row["level"] for row in drawn} == set(LEVELS) == {1, 2, 3, 4}
    for row in drawn:
        types = {key: type(value) for key, value in row.items()}
        assert types == {"question": str, "answer": str, "kind": str, "level": int}


def test_another_process_draws_the_same_problems_without_sympy():
    script = (
        "import json, random, sys\n"
        "from toolgym_tasks.math.problems import make_problem\n"
        "rows = [make_problem(random.Random(seed), 'test') for seed in range(500)]\n"
        "print(json.dumps([rows, 'sympy' in sys.modules]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"})
    drawn, imported_sympy = json.loads(output)
    assert drawn == [make_problem(Random(seed), "test") for seed in range(500)]
    assert not imported_sympy


@pytest.mark.parametrize("level", [0, 5, -1, "1", 2.0, True, [1]])
def test_a_bad_level_is_refused(level):
    with pytest.raises(toolgym.InputError, match=re.escape(f"not {level!r}")):
        make_problem(Random(0), "train", level)


@pytest.mark.parametrize("split", ["validation", "Train", "", None])
def test_a_bad_split_is_refused(split):
    with pytest.raises(toolgym.InputError, match="split must be 'train' or 'test'"):
        make_problem(Random(0), split)
