"""SVAMP (Patel et al., 2021), with MAWPS and ASDiv-A as its training split."""

import math
import os
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from toolgym import InputError, Task
from toolgym.arguments import Flag, checked
from toolgym.chat.calls import call_text
from toolgym.data.load import Data
from toolgym.data.sources import Row, Rows
from toolgym.data.task import BadRow
from toolgym_tasks.math.calculator import calculator
from toolgym_tasks.math.env import MathEnv, boxed_answer
from toolgym_tasks.math.rewrites import Problem, rewritten

_FILES = {"train": ("data/mawps-asdiv-a_svamp/train.csv", "train.csv"), "test": ("SVAMP.json",)}
_SPACE_BEFORE_A_MARK = re.compile(r" (?=[,.?!;%]|'s\b|n't\b)")
_REWRITE = "rewrite"  # how an env tells `read_row`, which belongs to the class
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}


class SVAMPEnv(MathEnv):
    """Word problems of one or two steps, with the calculator. `solution()` calls it, and then answers.

    Args:
        data: A clone of the publisher's repository, arkilpatel/SVAMP; a folder with its `train.csv` and
            `SVAMP.json`; or one such file.
        rewrite: Make two in five of the training rows harder to guess, by rule. SVAMP's own never change.
    """

    needs_tools = True

    @checked
    def __init__(
        self, data: Data = "SVAMP", *, split: str = "train", rewrite: Flag = False, **kwargs: Any
    ) -> None:
        self._rewrite = rewrite
        self._is_folder = isinstance(data, str | os.PathLike) and Path(data).expanduser().is_dir()
        if isinstance(data, str | os.PathLike) and (self._is_folder or data == "SVAMP"):
            data = _file_of(Path(data).expanduser(), split)
        defaults: dict[str, Any] = {"tools": [calculator], "instruction": "", "worked_out": True}
        super().__init__(data, split=split, **defaults | kwargs)

    @property
    def has_splits(self) -> bool:
        return self._is_folder or super().has_splits

    @classmethod
    def read_row(cls, row: Task) -> Row:
        if "Numbers" in row:
            question, expression = _filled_in(row)
            if row.get(_REWRITE):
                before = Problem.of(question, expression)
                after = rewritten(before, random.Random(question))
                if after.expression != expression:
                    row = Task({**row, "Answer": calculator(after.expression)}, row.origin)
                question, expression = after.text, after.expression
        else:
            body = row.text("Body").strip()
            question = f"{body}{'' if body.endswith(('.', '?', '!', ',')) else '.'} {row.text('Question')}"
            expression = re.sub(r"\.0\b", "", row.text("Equation")).removeprefix("( ").removesuffix(" )")
            expression = expression.replace("( ", "(").replace(" )", ")")
        fields = {"question": question, "answer": _answer(row, expression), "expression": expression}
        return super().read_row(Task(fields, row.origin))

    def _arrange(self, rows: Rows) -> Rows:
        return rows.derive(_without_repeats, self._rewrite)

    def solution(self) -> str:
        if self.messages[-1]["role"] == "tool":
            return boxed_answer(self.task)
        return call_text("calculator", {"expression": self.task["expression"]})


def _file_of(folder: Path, split: str) -> Path:
    paths = [folder / name for name in _FILES.get(split, _FILES["train"])]
    if found := next(filter(Path.is_file, paths), None):
        return found
    raise InputError(
        f"there is no {paths[0]}: clone https://github.com/arkilpatel/SVAMP, and name it in data="
    )


def _without_repeats(rows: Rows, rewrite: bool) -> Rows:
    """A sixth of the publisher's training rows repeat another, but for the numbers. Test rows all stay."""
    first: dict[object, Task] = {}
    for index, row in enumerate(rows):
        if isinstance(row, BadRow):
            first[index] = row
            continue
        words = tuple(str(row.get("Question")).casefold().split())
        first.setdefault(words if "Numbers" in row else index, Task({**row, _REWRITE: rewrite}, row.origin))
    return rows.replaced(first.values())


def _filled_in(row: Task) -> tuple[str, str]:
    """Training rows have placeholders for numbers, spaces before punctuation, and prefix equations."""
    numbers = [number.removesuffix(".0") for number in row.text("Numbers").split()]

    def filled(text: str) -> str:
        return re.sub(r"\bnumber(\d+)", lambda match: numbers[int(match[1])], text)

    try:
        words = iter(filled(row.text("Equation")).split())
        expression, _ = _infix(words)
        if next(words, None):
            raise IndexError
        return _SPACE_BEFORE_A_MARK.sub("", filled(row.text("Question"))), expression
    except (IndexError, StopIteration, RecursionError):
        raise InputError(f"{row.origin}: its Question, Numbers and Equation do not go together") from None


def _infix(words: Iterator[str]) -> tuple[str, int]:
    """Return the next prefix expression with only the parentheses that it needs, and its precedence."""
    if (word := next(words)) not in _PRECEDENCE:
        return f"({word})" if word.startswith("-") else word.removesuffix(".0"), 3
    (left, of_left), (right, of_right), own = _infix(words), _infix(words), _PRECEDENCE[word]
    left = f"({left})" if of_left < own else left
    right = f"({right})" if of_right < own + (word in "-/") else right
    return f"{left} {word} {right}", own


def _answer(row: Task, expression: str) -> str:
    """The published answer, or its exact value where that is only the equation's, rounded."""
    published = row.text("Answer").removesuffix(".0")
    try:
        exact = calculator(expression).partition(" ")[0]
        return exact if math.isclose(Fraction(exact), float(published), abs_tol=0.01) else published
    except ValueError:
        return published
