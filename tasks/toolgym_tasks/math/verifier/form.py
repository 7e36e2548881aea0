"""Whether an answer was worked out. `19 + 7` equals 26, but only copies the question."""

import re

from .answers import Answer, Chain, Named, expressions
from .notation import tidy
from .rationals import parse_rational
from .reading import read

_NUMERAL = re.compile(r"\d+(?:\.\d+)?")
# Products are left out, since `5\sqrt{2}` may be written with or without a dot.
_PART = re.compile(rf"{_NUMERAL.pattern}|\\(?!cdot)[A-Za-z]+|(?<=.)[-+!/]")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3})")
_SHORT_FRACTION = re.compile(r"frac\s?(\d)")


def is_worked_out(answer: str, reference: str) -> bool:
    """Whether no expression in `answer` has more parts than the longest in `reference`."""
    return _length(read(tidy(answer))) <= _length(read(tidy(reference)))


def only_repeats_numbers(answer: str, question: str) -> bool:
    """Whether the numbers in `answer` all stand in the question. Padding with 0 or 1 does not hide that."""
    given, asked = _numerals(answer), _numerals(question)
    return bool(given & asked) and given - {"0", "1"} <= asked


def _numerals(text: str) -> set[str]:
    return set(_NUMERAL.findall(_SHORT_FRACTION.sub(r"\1 ", _THOUSANDS_COMMA.sub("", text))))


def _length(answer: Answer) -> int:
    match answer:
        case Named():
            return _length(answer.value)
        case Chain():  # `19 + 7 = 26` ends with the result
            return min(map(_length, answer.items))
    return max(map(_parts, expressions(answer)), default=0)


def _parts(expression: str) -> int:
    value = parse_rational(expression)
    is_undone_division = value is not None and value.denominator == 1 and re.search("/|frac", expression)
    return 0 if value is not None and not is_undone_division else len(_PART.findall(expression))
