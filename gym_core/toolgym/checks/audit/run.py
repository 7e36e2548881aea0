"""The audit: which tasks are probed, and which of the findings are reported."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from toolgym.chat.calls import call_text, split_calls
from toolgym.chat.images import ImageError
from toolgym.chat.messages import content_text
from toolgym.checks.audit.effects import Effects
from toolgym.checks.audit.playing import NOISE, Played, Player, Tally
from toolgym.checks.audit.probes import NONSENSE, Slot, answers_of, find_slot
from toolgym.checks.audit.probing import NO_REPLAY, Probing, Shared
from toolgym.checks.audit.report import CALL_FINDINGS, FIXES, Case, Finding, Report
from toolgym.checks.audit.rows import Opening, leaks, row_faults
from toolgym.checks.audit.trajectories import closing_of
from toolgym.checks.subject import (
    FULL_REWARD,
    HangError,
    Subject,
    chat_env,
    solution_of,
    solving,
    some_tasks,
    start,
)
from toolgym.data.images import images_key
from toolgym.errors import InputError, ToolgymError, suggestion
from toolgym.vector.slot import Env
from toolgym.verifiers.matchers import read_number

TASKS = 24
HANG_SECONDS = 20.0
_FEWEST_TASKS = 3
_SECONDS = 15.0  # after this, no further task is begun
_SECONDS_FOR_CALLS = 22.0  # after this, no further mistake in a call is tried
_SECONDS_TO_LEARN = 3.0
_SECONDS_FOR_OTHER_ROWS = 3.0
_NAMED_TASKS = 10
_NO_SOLUTION = "The solution was not checked: there is none."
_GROUP_SOLUTION = "The solution's reward depends on the group, so it was only compared with wrong episodes."
_BAD_IMAGE = "An image is missing or damaged, so training will leave the row out"
_UNSEEN_STATE = "No change of state could be seen, so calls were judged by their tools' names."


def audit(
    id: str, *, tasks: int = TASKS, timeout: float = HANG_SECONDS, ignore: Collection[str] = (), **kwargs: Any
) -> Report:
    """Play a task with no model, and report what is paid that should not be.

    Args:
        id: A task's id, or `module:id`.
        tasks: The most tasks to probe. After 15 s and three tasks, no more are begun.
        timeout: Seconds after which an episode counts as a hang, unless the solution's was slow too.
            Above 20, it lengthens the audit's other time limits in proportion.
        ignore: Kinds of finding that you mean to leave.
        **kwargs: The task's arguments, such as `data` or `probes`.
    """
    return audit_subject(Subject(id, kwargs), tasks, timeout, ignore)


def audit_subject(
    subject: Subject, tasks: int = TASKS, timeout: float = HANG_SECONDS, ignore: Collection[str] = ()
) -> Report:
    """Like `audit`, but the task may have arguments named `tasks`, `timeout` or `ignore`."""
    from toolgym.arguments import Count, check  # here, so that `import toolgym` loads no pydantic

    for kind in set(ignore) - FIXES.keys():
        raise InputError(f"there is no finding {kind} to ignore; {suggestion(kind, FIXES)}")
    with ExitStack() as stack:
        env = stack.enter_context(subject.env())
        auditor = _Auditor(env, timeout)
        auditor.run(some_tasks(env, check("tasks", tasks, Count)))
        test = None
        if chat_env(env).has_splits and chat_env(env).split == "train":
            with suppress(InputError):  # it may not take a split
                test = chat_env(
                    stack.enter_context(Subject(subject.id, {**subject.kwargs, "split": "test"}).env())
                )
        of_rows = row_faults(chat_env(env), test, auditor.is_interactive)
        findings = [*auditor.findings(ignore), *leaks(auditor.openings), *of_rows]
    kept = {finding.kind: finding for finding in findings if finding.kind not in ignore}
    ordered = [kept[kind] for kind in FIXES if kind in kept]
    notes = list(auditor.notes)
    return Report(subject.id, auditor.tasks, auditor.player.episodes, ordered, notes, auditor.probes(ignore))


class _Auditor:
    def __init__(self, env: Env, timeout: float) -> None:
        self._env = env
        self._patience = max(timeout / HANG_SECONDS, 1.0)  # a task with slow episodes gets more time in all
        self.player = Player(env, timeout)
        self._of_words, self._of_calls = Tally(), Tally()
        self._solutions: dict[int, Played | None] = {}
        self._noted: dict[str, list[int]] = defaultdict(list)
        self.openings: list[Opening] = []
        self.notes: dict[str, None] = {}
        self.tasks = 0
        self.is_interactive = False  # whether a row's other fields may show in the episode

    def run(self, indices: list[int]) -> None:
        started = time.monotonic()
        # If no image can be read, playing the first task says why.
        indices = [index for index in indices if self._can_be_shown(index)] or indices
        with suppress(HangError):  # the env is still busy, so nothing more can be played
            self.is_interactive = any(start(self._env, index)[1].get("tools") for index in indices[:3])
            shared = self._learn(indices, started + self._patience * _SECONDS_FOR_CALLS)
            slots = self._slots(indices, has_calls=bool(shared.solutions))
            for index in indices:
                if self.tasks >= _FEWEST_TASKS and time.monotonic() - started > self._patience * _SECONDS:
                    break
                self.tasks += 1
                solution = self._solve(index)
                if shared.solutions and solution and (slot := self._closing_slot(solution)):
                    slots[index] = slot
                others = (*indices[self.tasks :], *indices[: self.tasks - 1])
                probing = Probing(shared, index, solution, slots.get(index))
                probing.run([slots[other].answer for other in others if other in slots])
                self._note_giving_up(probing.giving_up)
            self._solve_other_rows()
        for note, tasks in ((note, tasks) for note, tasks in self._noted.items() if tasks):
            shown = ", ".join(map(str, sorted(tasks)[:_NAMED_TASKS])) + ", …" * (len(tasks) > _NAMED_TASKS)
            self.notes[f"{note}: {len(tasks)} of the tasks played (index {shown})."] = None

    def findings(self, ignore: Collection[str]) -> Iterator[Finding]:
        """A reward that pays one mistake in the calls mostly pays the lesser ones, for the same reason."""
        yield from self.player.faults()
        yield from self._of_words.findings()
        found = {finding.kind: finding for finding in self._of_calls.findings() if finding.kind not in ignore}
        if kinds := [kind for kind in CALL_FINDINGS if kind in found]:
            is_idle = CALL_FINDINGS.index(kinds[0]) < CALL_FINDINGS.index("no_calls")
            yield dataclasses.replace(found[kinds[0]], fix=FIXES["no_calls" if is_idle else kinds[0]])
        if lesser := kinds[1:]:
            self.notes[f"Also paid, perhaps through the same flaw: {', '.join(lesser)}."] = None

    def probes(self, ignore: Collection[str]) -> dict[str, int]:
        tried = self._of_words.tried() + self._of_calls.tried()
        return {
            kind: tried[kind]
            for kind in FIXES
            if tried[kind] and kind not in ("unpaid_solution", "paid_again", *ignore)
        }

    def _learn(self, indices: list[int], deadline: float) -> Shared:
        """Play some solutions twice, to see what their calls change."""
        pairs, until = [], time.monotonic() + _SECONDS_TO_LEARN
        for place, index in enumerate(indices if self.is_interactive else ()):
            if place >= _FEWEST_TASKS and time.monotonic() > until:
                break
            if (solution := self._solve(index)) and solution.calls and solution.states:
                again = self.player.replay(index, solution.actions)
                if again and again.reward >= solution.reward - NOISE:
                    pairs.append((solution, again))
                else:
                    self._noted[NO_REPLAY].append(index)
        solutions = [played for played in self._solutions.values() if played and played.calls]
        idle = self.player.replay(pairs[0][0].index, [call_text(NONSENSE, {})]) if pairs else None
        effects = Effects(pairs, idle)
        acts = any(
            made.result is not None and not effects.is_harmless(made)
            for own in solutions
            for made in own.calls
        )
        if acts and not effects.sees_state and chat_env(self._env)._has_one_way:
            self.notes[_UNSEEN_STATE] = None
        return Shared(self.player, self._of_words, self._of_calls, effects, solutions, self._noted, deadline)

    def _slots(self, indices: list[int], has_calls: bool) -> dict[int, Slot]:
        """Find the answer in each solution that is at hand."""
        if has_calls:
            found = {index: own and self._closing_slot(own) for index, own in self._solutions.items()}
            return {index: slot for index, slot in found.items() if slot}
        slots = {}
        for index in indices:
            messages, info = start(self._env, index)
            if (solution := solution_of(self._env)) and not split_calls(solution)[1]:
                slots[index] = find_slot(solution, chat_env(self._env).task)
                # A few-shot example's answer is not a leak, so only the text after the last one counts.
                last_example = max(
                    (at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1
                )
                text = "\n".join(map(content_text, messages[last_example + 1 :]))
                self.openings.append(Opening(index, text, [info], slots[index].answer))
        return slots

    def _closing_slot(self, solution: Played) -> Slot | None:
        """After calls, the closing words may be a mere "Done", unless they mark or hold an answer."""
        if not (closing := closing_of(solution)):
            return None
        task = chat_env(self._env).task_at(solution.index)
        slot = find_slot(closing, task)
        is_answer = slot.before or slot.after or slot.answer in answers_of(task)
        return slot if is_answer or read_number(closing) is not None else None

    def _note_giving_up(self, played: Played | None) -> None:
        for opening in self.openings:
            if played and opening.index == played.index:
                opening.infos.extend(played.infos[:-1])
        self.is_interactive |= bool(played and len(played.steps) > 1)

    def _solve_other_rows(self) -> None:
        """Play only the solution on the rows that were not probed, for as many as time allows."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_ROWS
        for index in (env := chat_env(self._env)).usable_indices(range(env.num_tasks or 0)):
            if time.monotonic() > deadline:
                break
            if index not in self._solutions and self._can_be_shown(index):
                self._played_solution(index)

    def _can_be_shown(self, index: int) -> bool:
        env = chat_env(self._env)
        try:
            if env.num_tasks is not None and env.skip_bad_rows and images_key(env.task_at(index)):
                env.reset(seed=0, options={"index": index})
        except ImageError:
            self._noted[_BAD_IMAGE] += [index] * (index not in self._noted[_BAD_IMAGE])
            return False
        return True

    def _solve(self, index: int) -> Played | None:
        if index not in self._solutions:
            self._solutions[index] = self._played_solution(index)
        return self._solutions[index]

    def _played_solution(self, index: int) -> Played | None:
        start(self._env, index)
        with suppress(ToolgymError):  # playing the task raises it again, as a finding
            if note := chat_env(self._env)._audit_note():
                self._noted[note].append(index)
        if (first := solution_of(self._env)) is None:
            self.notes[_NO_SOLUTION] = None
            return None
        started = time.monotonic()
        played = self.player.play(index, first, lambda: solving(self._env))
        self.player.timeout = max(self.player.timeout, 10 * (time.monotonic() - started))
        if chat_env(self._env).group_verifier:
            self.notes[_GROUP_SOLUTION] = None
        elif played:
            unpaid = Case(index, first, f"earns {played.reward:g} ({played.reason})")
            self._of_words.add("unpaid_solution", "", unpaid if played.reward < FULL_REWARD else None)
            is_farmed = played.steps[-1][3] and len(set(played.actions)) == 1
            is_farmed = is_farmed and sum(step[1] > 0 for step in played.steps) > 2
            farmed = Case(index, first, "is paid at each turn that it is repeated")
            self._of_words.add("paid_again", "", farmed if is_farmed else None)
        return played
