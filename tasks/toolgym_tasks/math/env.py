"""The env of every math task."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from toolgym import InputError, Task, Turn, Verdict
from toolgym.arguments import Flag, Natural, checked
from toolgym.chat.messages import Message
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym.data.spreadsheets import SemicolonCell, with_decimal_points
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.math.copies import copies_question, is_asked_for
from toolgym_tasks.math.problems import LEVELS, make_problem
from toolgym_tasks.math.verifier import extract_answer, verify_math
from toolgym_tasks.math.verifier.verify import reference_fault
from toolgym_tasks.math.worked_out import is_worked_out
from toolgym_tasks.python_tool import PythonToolEnv

INSTRUCTION = r"Put your final answer in \boxed{}."
_ANSWER_LINE = re.compile(r"^[ *]{0,4}Answer\**:", re.MULTILINE)


def verify_answer(response: str, task: Task, *, worked_out: bool) -> Verdict:
    """`verify_math`, but an answer that is not worked out scores 0, or models learn to copy the question."""
    if own_prompt(task) and "Answer:" in task["question"]:  # as DAPO's rows ask
        response = _ANSWER_LINE.sub("The answer is", response)
    reference = task["answer"]
    verdict = verify_math(response, reference)
    answer = extract_answer(response) or ""
    if not verdict.score and (reread := _reread(answer, task)) != answer:
        answer, verdict = reread, verify_math(rf"\boxed{{{reread}}}", reference)
    if not verdict.score:
        return verdict
    is_unsimplified = worked_out and not is_worked_out(answer, reference)
    if is_unsimplified or copies_question(answer, reference, task["question"]):
        return Verdict(0.0, "the answer is not worked out")
    return verdict


def _reread(answer: str, task: Task) -> str:
    """Read what only the row makes clear: `12,5` as the file writes it, and `m+n=17` for "Find m+n"."""
    if task.get("decimal_comma"):
        answer = with_decimal_points(SemicolonCell(answer.replace("{,}", ","), frozenset(",")), "the answer")
    label, sign, value = answer.partition("=")
    return value if sign and "=" not in task["answer"] and is_asked_for(label, task["question"]) else answer


def boxed_answer(task: Task) -> str:
    return rf"\boxed{{{task['answer']}}}"


class MathEnv(PythonToolEnv):
    r"""Math problems in four levels, or your own rows of `question` and `answer`. Answers go in \boxed{}.

    Args:
        level: 1 to 4, for generated problems. By default, all levels.
        retries: How many more tries a wrong answer gets. The feedback says only that it is wrong.
        instruction: Text that is appended to each question.
        worked_out: Whether an answer must be as simple as the reference, so that `2^{10}` is not 1024. By
            default, for generated problems. An answer that copies the question always scores 0.
    """

    _as_generated: Mapping[str, Any] = {"worked_out": True}

    @checked
    def __init__(
        self,
        data: Data | None = None,
        *,
        level: int | None = None,
        retries: Natural = 0,
        instruction: str = INSTRUCTION,
        worked_out: Flag | None = None,
        **kwargs: Any,
    ) -> None:
        strict = data is None if worked_out is None else worked_out
        self._retries = self._retries_left = retries
        self._instruction = instruction
        verifier = functools.partial(verify_answer, worked_out=strict)
        defaults: dict[str, Any] = {"verifier": verifier, "solution": boxed_answer, "max_turns": 10 + retries}
        super().__init__(generated_unless(data, level, LEVELS, make_problem), **defaults | kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        question, answer = row.text("question", "problem"), row.text("answer")
        if fault := reference_fault(answer):
            raise InputError(f"{row.origin}: 'answer' {fault}")
        plain = with_decimal_points(answer, f"{row.origin}: 'answer'")
        fields = {**row, "question": question, "answer": plain}
        return fields if plain == answer else fields | {"decimal_comma": True}

    def begin(self, task: Task) -> str | list[Message]:
        self._retries_left = self._retries
        return own_prompt(task) or self._asked(task["question"])

    def respond(self, response: str) -> Turn:
        verdict = self.verify(response)
        if verdict.score > 0 or not self._retries_left:
            return Turn(reward=verdict.score, done=True, reason=verdict.reason, parts=verdict.parts)
        self._retries_left -= 1
        fault = "I found no final answer." if extract_answer(response) is None else "That is not right."
        return Turn(f"{fault} Try again. {self._instruction}".strip())

    def _asked(self, question: str) -> str:
        return f"{question} {self._instruction}" if self._instruction else question
