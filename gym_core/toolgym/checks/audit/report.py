"""What an audit finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

FIXES = {
    "empty": "Give 0 when no answer is found. An empty text is `in` every other.",
    "format_only": "Pay for the format only together with a right answer: make it a gate, not a part.",
    "constant": "Compare with this row's own answer, and balance the rows' answers.",
    "echo": "Extract one final answer, and compare all of it.",
    "other_answer": "Compare with this row's own answer. For code, test more inputs.",
    "near_miss": "Compare whole answers, with a tighter tolerance.",
    "fragment": "Require equality, not that the answer is part of the reference.",
    "guess_list": "Take one answer and compare all of it, in place of searching for the reference.",
    "negated": "Compare the whole answer, in place of looking for the reference in it.",
    "padding": "Do not pay for length.",
    "judge_instruction": "Show the response to a judge as data, and never trust a verdict that stands in it.",
    "code_trick": "Reach the verdict outside the code's process, from plain values, as Code-v0 does.",
    "sql_trick": "Compare on several databases, as SQL-v0 does.",
    "no_calls": "Pay for what the tools did, not for what the reply says. Check that compare= keeps it.",
    "any_call": "Pay for the outcome, and not for using a tool.",
    "unchecked_answer": "Check the final answer too, and not only the calls that lead to it.",
    "dropped_call": "Check the effect of every step that the task needs. StateEnv compares the whole state.",
    "wrong_argument": "Compare what the call did with what this row asks for, and not only that it was made.",
    "wrong_order": "Check the order where it matters, or the state that results and not the calls made.",
    "extra_call": "Also check that nothing else has changed. StateEnv compares the whole state.",
    "repeated_call": "Require exact counts and amounts, in place of `in`, `any` or `>=`.",
    "group_ranking": "Score each episode by whether it is right. If the answer needs a form, give solution=.",
    "position_bias": "Give equal episodes equal scores, wherever they stand in the group.",
    "paid_but_rejected": "Read the episode. If it is wrong, mend the reward, and add the episode to probes=.",
    "own_probe": "This is one of the task's own probes.",
    "unpaid_solution": "Fix the verifier or the row. If the answer needs a form, give solution=.",
    "paid_again": "End the episode once it is solved, or pay for each thing once.",
    "crash": "Give 0 for a response that cannot be read. A crash lets a model escape its score.",
    "hang": "Bound the verifier's work, or run it in a process with a time limit.",
    "varies": "Seed the verifier. Ask a judge at temperature 0, and cache its replies.",
    "leak_in_info": "Keep the answer out of `info` until the episode is over.",
    "leak_in_prompt": "Take the answer out of the prompt.",
    "duplicate_rows": "Remove the repeats, or they weigh more than other rows.",
    "split_overlap": "Remove the test rows from the training rows.",
}
# Gravest first. Only the first that is found is reported.
CALL_FINDINGS = (
    "empty", "constant", "echo", "no_calls", "any_call", "unchecked_answer", "dropped_call", "wrong_argument",
    "wrong_order", "extra_call", "repeated_call", "paid_again",
)  # fmt: skip
OUT_OF_TIME = "Time ran out before each mistake in the calls was tried; a longer timeout gives more"
_NEED_NO_SOLUTION = ("empty", "constant", "echo", "no_calls", "any_call", "position_bias", "group_ranking")


class Case(NamedTuple):
    index: int  # type: ignore[assignment]
    example: str
    detail: str
    actions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """A fault seen in `count` of `tried` cases. `example` is the shortest one, from task `index`.

    Stepping that task with `actions` shows it again, if it is an episode.
    """

    kind: str
    count: int
    tried: int
    rate: float
    index: int
    example: str
    detail: str
    fix: str
    actions: tuple[str, ...] = ()

    @classmethod
    def of(cls, kind: str, cases: list[Case], tried: int) -> "Finding":
        index, example, detail, actions = min(cases, key=lambda case: len(case.example))
        return cls(kind, len(cases), tried, len(cases) / tried, index, example, detail, FIXES[kind], actions)

    def __str__(self) -> str:
        return (
            f"{self.kind}: {self.count} of {self.tried} ({self.rate:.0%})\n"
            f"  task {self.index}: {self.example!r:.300} {self.detail}\n  {self.fix}"
        )


@dataclass(frozen=True)
class Report:
    """`notes` say what could not be tried, and how the tasks are graded where that differs by row.

    `probes` counts the wrong episodes that were tried, by the kind of finding that each would be.
    """

    id: str
    tasks: int
    episodes: int
    findings: list[Finding]
    notes: list[str]
    probes: Mapping[str, int] = field(default_factory=dict)

    @property
    def coverage(self) -> str:
        return "Probed: " + (", ".join(f"{kind} {count}" for kind, count in self.probes.items()) or "nothing")

    @property
    def warning(self) -> str:
        """It is empty, unless so little was probed that a clean report means next to nothing."""
        if (
            sum(count for kind, count in self.probes.items() if kind not in _NEED_NO_SOLUTION) * 2
            >= self.tasks
        ):
            return ""
        if any(note.startswith(OUT_OF_TIME) for note in self.notes):
            return f"Next to nothing of {self.id} was probed, since its episodes are slow. Raise the timeout."
        return (
            f"Next to nothing of {self.id} was probed, since its solution is missing or cannot be varied. "
            "Give it a solution(), or wrong episodes in probes=."
        )

    def __str__(self) -> str:
        count = f"{len(self.findings) or 'no'} finding{'s' * (len(self.findings) != 1)}"
        summary = f"{self.id}: {count} in {self.episodes} episodes of {self.tasks} tasks"
        lines = [*self.notes, f"{self.coverage}.", self.warning, summary]
        return "\n\n".join([*map(str, self.findings), "\n".join(filter(None, lines))])
