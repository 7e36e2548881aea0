"""Values that suit a column: ordinary ones, and those around a query's literals."""

import datetime
import enum
import math
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolgym_tasks.sql.hints import Literal, as_number

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_PERIOD = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d))?)?")
_DAY = datetime.timedelta(days=1)
_FIRST_DAY = datetime.date(2020, 12, 29)
_LONGEST_MADE_TEXT = 1000
_TIME = re.compile(r"\d\d:\d\d:\d\d")


class Kind(enum.Enum):
    """A column keeps to its kind, so that `age > 30` and `age >= 31` agree."""

    FLAG = enum.auto()
    INTEGER = enum.auto()
    REAL = enum.auto()
    DIGITS = enum.auto()
    DATE = enum.auto()
    TEXT = enum.auto()


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    nullable: bool
    samples: list[Any]

    @classmethod
    def of(cls, name: str, declared: str, nullable: bool, samples: list[Any]) -> "Column":
        samples = [each for each in samples if each is not None]
        return cls(name, _kind(declared.upper(), samples), nullable, samples)

    def numbered(self, number: int) -> Any:
        """Columns of a kind share these values, so that they also join where no key says so."""
        match self.kind:
            case Kind.FLAG:
                return number % 2
            case Kind.INTEGER:
                return number
            case Kind.REAL:
                return number if number % 3 else number + 0.25
            case Kind.DIGITS:
                return str(number)
            case Kind.DATE:
                return self._on(_FIRST_DAY + number * _DAY)
        return f"{'zabcdefghijklmnopqrstuvwxy'[number % 26]}{number // 26 or ''}"

    def ordinary(self, rng: random.Random, realism: float) -> Any:
        if self.samples and rng.random() < realism:
            return rng.choice(self.samples)
        return self.numbered(rng.choice((-2, 0, 1, 1, 2, 2, 3, 3, 4, 5, 10)))

    def at(self, literal: Literal) -> tuple[list[Any], list[Any]]:
        """Return values that meet the literal, and values just beside it."""
        number = as_number(re.sub("[%_*]", "", literal)) if isinstance(literal, str) else literal
        if self.kind is Kind.TEXT:
            return _texts_at(literal)
        if self.kind is Kind.DATE:
            return self._dates_at(str(literal))
        if self.kind is Kind.FLAG:
            return [0, 1], []
        if number is None:
            return ([literal] if self.kind is Kind.DIGITS or literal in self.samples else []), []
        if self.kind is Kind.REAL:
            return [number], [
                round(number + step, 9) for step in (-1, -0.4, -0.001, 0.001, 0.4, 1, abs(number) + 7)
            ]
        low, high = math.floor(number), math.ceil(number)
        meeting, beside = (
            [low, high],
            [low - 1, low - 1, high + 1, high + 1, low // 2 - 1, high + abs(high) + 7],
        )
        return ([*map(str, meeting)], [*map(str, beside)]) if self.kind is Kind.DIGITS else (meeting, beside)

    def _dates_at(self, literal: str) -> tuple[list[Any], list[Any]]:
        """A year or a month stands for its first and last day. Two digits may be any month or day."""
        with suppress(ValueError, OverflowError):
            if period := _PERIOD.match(literal.lstrip("%*")):
                year, month, day = (int(part or 0) for part in period.groups())
                first = datetime.date(year, month or 1, day or 1)
                later = first + 31 * _DAY if month else first.replace(year=year + 1)
                last = first if day else later.replace(day=1) - _DAY
                ends = [
                    _TIME.sub(time, self._on(day)) for day, time in ((first, "00:00:00"), (last, "23:59:59"))
                ]
                meeting = [
                    *ends,
                    self._on(first),
                    self._on(last),
                    *[literal] * (len(self._on(first)) == len(literal) > 11),
                ]
                return meeting, [
                    self._on(each) for each in (first - _DAY, last + _DAY, first - 40 * _DAY, later)
                ]
            part = int(literal.strip("%-"))
            hours = [
                _TIME.sub(f"{hour % 24:02}:30:00", self._on(_FIRST_DAY))
                for hour in (part, part - 1, part + 1)
            ]
            days = [
                datetime.date(2021, 1, part or 1),
                *([datetime.date(2021, part, 28)] if 0 < part <= 12 else []),
            ]
            beside = [self._on(day + step * _DAY) for day in days for step in (-31, 5)]
            return [*map(self._on, days), hours[0]], beside + hours[1:]
        return [], []

    def _on(self, day: datetime.date) -> str:
        times = [each[10:] for each in self.samples if isinstance(each, str) and _DATE.match(each)] or [""]
        return day.isoformat() + times[day.toordinal() % len(times)]


def _kind(declared: str, samples: list[Any]) -> Kind:
    texts = [each for each in samples if isinstance(each, str) and each]
    holds_text = any(word in declared for word in ("CHAR", "CLOB", "TEXT"))
    if 2 * len(texts) > len(samples):
        if all(map(_DATE.match, texts)):
            return Kind.DATE
        return (
            Kind.DIGITS if 2 * sum(as_number(each) is not None for each in texts) > len(texts) else Kind.TEXT
        )
    if not samples and ("DATE" in declared or "TIME" in declared):
        return Kind.DATE
    if "BOOL" in declared:
        return Kind.FLAG
    if holds_text or "BLOB" in declared:
        return Kind.TEXT
    has_fractions = any(word in declared for word in ("REAL", "FLOA", "DOUB", "DEC", "NUM"))
    return Kind.REAL if has_fractions or float in map(type, samples) else Kind.INTEGER


def _texts_at(literal: Literal) -> tuple[list[Any], list[Any]]:
    text = str(literal)
    if text.startswith('{"'):  # JSON that is cut or lengthened would only make both queries fail
        return [text], []
    meeting = [re.sub("[_?]", "q", re.sub("[%*]", filling, text)) for filling in ("", "q")]
    if "%" not in text and "*" not in text:
        meeting += [text] * 2
    core = meeting[0]
    beside = [core.swapcase(), core + "q", "q" + core, core[:-1], core[:-1] + "q"]
    if isinstance(literal, int) and 0 < literal < _LONGEST_MADE_TEXT:  # it may be a length
        beside += ["q" * (literal + step) for step in (-1, 0, 1)]
    return meeting, beside
