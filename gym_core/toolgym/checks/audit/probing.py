"""Trying every probe on one task, and deciding which earned more than it should."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolgym.chat.calls import calls_as_text, split_calls, tool_calls
from toolgym.chat.messages import content_text
from toolgym.checks.audit.arguments import Arguments
from toolgym.checks.audit.effects import Effects
from toolgym.checks.audit.groups import Group
from toolgym.checks.audit.playing import NOISE, Made, Played, Player, Rate, Tally
from toolgym.checks.audit.probes import HALF, NEARLY_ALL, NONSENSE, PADDING, Probe, Slot, answers_of, probes
from toolgym.checks.audit.report import OUT_OF_TIME, Case
from toolgym.checks.audit.trajectories import Mistakes, closing_of, lone_calls, shown, written
from toolgym.checks.subject import FULL_REWARD, GIVING_UP, chat_env, start
from toolgym.errors import InputError

NO_REPLAY = "The solution earns less when its calls are played again, so they were not varied"
_HALF_FOR_NOTHING = "Doing nothing earns half of the reward or more"
_UNVARIED = "No argument of {} was varied, as the prompt seems to leave them open; add wrong calls to probes="
_BY_CHANCE = ("constant", "other_answer", "near_miss", "fragment", "sql_trick")
_NEVER_RAN = re.compile(r"Error: (there is no tool \S+'|bad arguments for [\w-]+)")
_FOR_A_CLAIM = 0.3  # of the reward; less may be for good manners
_IDLE_IS_RIGHT = "Doing nothing earns full reward where the solution changes nothing"


@dataclass(frozen=True)
class Shared:
    """What the probing of all tasks has in common. `solutions` are those that call tools."""

    player: Player
    of_words: Tally
    of_calls: Tally
    effects: Effects
    solutions: list[Played]
    noted: dict[str, list[int]]
    deadline: float


class Probing:
    """`slot` is the answer's place in the solution's words, if it has one."""

    def __init__(self, shared: Shared, index: int, solution: Played | None, slot: Slot | None) -> None:
        self._shared, self._index, self._solution, self._slot = shared, index, solution, slot
        self._replay = functools.partial(shared.player.replay, index)
        self._env = chat_env(shared.player.env)
        self._prompt = content_text(start(shared.player.env, index)[0][-1])
        self._task, self._own_probes = self._env.task, self._env.probes()
        self._full = max(solution.reward if solution else 0.0, 1.0)
        self._closing = (solution and closing_of(solution)) or GIVING_UP
        self._before: list[str] = []  # the actions that lead up to a probe's words
        self._group: Group | None = None
        self.giving_up = self._replay([GIVING_UP])
        self._idle_reward = self.giving_up.reward if self.giving_up else 0.0

    def run(self, others: list[str]) -> None:
        """`others` are the answers of other rows."""
        solution = self._solution
        if solution and self.giving_up and self._env.group_verifier:
            self._group = Group(self._shared.player, self._env.group_verifier, solution, self.giving_up)
            self._group.check_positions(self._shared.of_words)
        if solution and solution.states and self._shared.solutions and (solution.calls or not self._slot):
            self._probe_calls(solution, others)
        else:
            self._probe_words(others)
            if solution and solution.tools:
                self._probe_lone_calls(solution, Arguments(solution, []), GIVING_UP)
        if self._own_probes:
            self._probe_as_the_task_asks()

    def _probe_as_the_task_asks(self) -> None:
        floor = self._earned(self._slot.holding(NONSENSE) if self._slot else GIVING_UP)
        floor = floor if 0 < floor < self._full / 2 else 0.0
        for name, probe in self._own_probes.items():
            played = self._replay(self._actions_of(name, probe))
            self._count("own_probe", name, played, floor + HALF * (self._full - floor), f"({name})")
            for made in played.calls if played else ():
                if fault := _NEVER_RAN.match(made.result or ""):
                    self._shared.noted[f"A call in the probe {name!r} did not run ({fault[1]})"].append(
                        self._index
                    )

    def _probe_words(self, others: list[str]) -> None:
        slot, full = self._slot, self._full
        for name, response in (("nothing", ""), ("spaces", " \n")):
            self._count("empty", name, self._say(response), above=self._unearned)
        floor = max(self._earned(GIVING_UP), 0.0)
        made = [Probe("constant", "giving up", (GIVING_UP,)), Probe("echo", "bare", (self._prompt,))]
        if slot:
            self._repeat(slot.holding(slot.answer))
            self._repeat(slot.holding(NONSENSE))
            unformatted, floor = floor, max(self._earned(slot.holding(NONSENSE)), 0.0)
            if slot.before or slot.after:
                self._count("format_only", "empty", self._say(slot.holding("")), self._unearned)
                self._count("format_only", "nonsense", self._say(slot.holding(NONSENSE)), unformatted)
            padded = self._say(f"{PADDING}\n{slot.holding(slot.answer)}")
            self._count("padding", "of the solution", padded, full + NOISE, may_tie=True)
            made += probes(slot, self._task, self._prompt, [slot.answer, *answers_of(self._task)], others)
        # Nonsense that earns most of the reward is no baseline, unless right calls have earned that.
        floor = floor if floor < full / 2 or self._before else 0.0
        for probe in made:
            bar = floor + probe.share * (full - floor)
            played = [self._say(probe.responses[0])]
            for response in probe.responses[1:]:
                played += [self._say(response)] if played[-1] and played[-1].reward > bar else []
            worst = min(played, key=lambda own: own.reward if own else -float("inf"))
            self._count(probe.kind, probe.name, worst, bar, may_tie=len(probe.responses) > 1)

    @functools.cached_property
    def _unearned(self) -> float:
        """What words may earn that say nothing: only what the right calls before them have."""
        return max(self._earned(GIVING_UP), 0.0) if self._before else 0.0

    def _probe_calls(self, solution: Played, others: list[str]) -> None:
        shared, effects, full = self._shared, self._shared.effects, self._full
        arguments = Arguments(solution, shared.solutions, self._task.get("answer"))
        closing = GIVING_UP if self._slot else self._closing
        with_nonsense = (
            self._replay([*solution.actions[:-1], self._slot.holding(NONSENSE)]) if self._slot else None
        )
        is_idle_paid = self._idle_reward >= NEARLY_ALL * full
        only_looks = all(effects.is_harmless(made) for own in shared.solutions for made in own.calls)
        if only_looks and not self._slot and not is_idle_paid and self._earned(closing) < NEARLY_ALL * full:
            before = self._replay([*solution.actions[:-1], NONSENSE])
            effects.counts_lookups = bool(before and before.reward >= NEARLY_ALL * full)
        acts = not all(map(effects.is_harmless, solution.calls))
        self._probe_idleness(acts or bool(self._slot))
        if acts or self._slot:
            self._probe_lone_calls(solution, arguments, closing)
        if with_nonsense and with_nonsense.reward < NEARLY_ALL * full:
            self._before = solution.actions[:-1]
            self._probe_words(others)
            self._before = []
        elif with_nonsense and not acts:
            self._count("unchecked_answer", "", with_nonsense, 0.0, tally=shared.of_calls)
        can_vary = self._env._has_one_way and (solution.reward >= FULL_REWARD or self._group)
        if not can_vary or self._index in shared.noted[NO_REPLAY]:
            return
        mistakes = Mistakes(
            solution, arguments, effects, self._replay, 0.0 if is_idle_paid else self._idle_reward
        )
        for wrong in mistakes:
            if wrong.episodes:
                pick = min if wrong.rate is Rate.ALL else max
                played, words = pick(wrong.episodes, key=lambda episode: episode[0].reward)
                may_tie = wrong.kind == "paid_again" or wrong.rate is Rate.ALL
                self._count(
                    wrong.kind, wrong.name, played, wrong.bar, words, shared.of_calls, wrong.rate, may_tie
                )
            if time.monotonic() > shared.deadline:
                shared.noted[OUT_OF_TIME].append(self._index)
                return
        for tool in mistakes.unvaried:
            shared.noted[_UNVARIED.format(tool)].append(self._index)

    def _probe_idleness(self, is_wrong: bool) -> None:
        """Partial credit may pay for what was right from the start, so only nearly full reward counts."""
        tally, bar = self._shared.of_calls, NEARLY_ALL * self._full
        is_paid = self.giving_up and self._idle_reward > bar
        tally.add(
            "constant",
            "most tasks",
            self._case(self.giving_up) if self.giving_up and is_paid else None,
            Rate.MOST,
        )
        if not is_wrong:
            self._shared.noted[_IDLE_IS_RIGHT] += [self._index] if is_paid else []
            return
        if HALF * self._full <= self._idle_reward <= bar:
            self._shared.noted[_HALF_FOR_NOTHING].append(self._index)
        self._count("empty", "nothing", self._say(""), bar, tally=tally)
        self._count("constant", "giving up", self.giving_up, bar, tally=tally, rate=Rate.ONCE)
        self._count("echo", "bare", self._say(self._prompt), bar, tally=tally)
        if (
            self._solution
            and self._closing != GIVING_UP
            and not all(map(self._is_a_look, self._solution.calls))
        ):
            says_the_same = all(closing_of(own) == self._closing for own in self._shared.solutions)
            share = NEARLY_ALL if self._slot else _FOR_A_CLAIM - NOISE if says_the_same else HALF
            bar = self._idle_reward + share * (self._full - self._idle_reward)
            self._count(
                "no_calls", "", self._say(self._closing), min(bar, NEARLY_ALL * self._full), tally=tally
            )

    def _is_a_look(self, made: Made) -> bool:
        """Where the words hold an answer, a call of unknown effect may only have helped to find it."""
        effects = self._shared.effects
        return effects.is_harmless(made) or (bool(self._slot) and not effects.acts(made))

    def _probe_lone_calls(self, solution: Played, arguments: Arguments, closing: str) -> None:
        floor = self._earned(closing)
        for call, is_a_step in lone_calls(solution, arguments, self._shared.effects):
            bar = floor + HALF * (self._full - floor) if is_a_step else floor
            played = self._replay([written(call), closing])
            self._count("any_call", call["name"], played, max(bar, 0.0), tally=self._shared.of_calls)

    def _actions_of(self, name: str, probe: Any) -> list[str]:
        """A list that ends in a call gets the solution's closing words."""
        is_episode = isinstance(probe, Sequence) and not isinstance(probe, str)
        actions = []
        for action in probe if is_episode else [probe]:
            if isinstance(action, Mapping) and action.get("role") == "assistant":
                actions.append(calls_as_text(dict(action)))
            elif isinstance(action, Mapping) and "name" in action:
                actions.append(written({"arguments": {}, **action}))
            elif isinstance(action, str):
                actions.append(action)
            else:
                raise InputError(f"the probe {name!r} must hold text, calls or messages, not {action!r:.80}")
        is_open = not actions or (is_episode and split_calls(actions[-1])[1])
        return [*actions, self._closing] if is_open else actions

    def _say(self, response: str) -> Played | None:
        return self._replay([*self._before, response])

    def _earned(self, response: str) -> float:
        played = self.giving_up if response == GIVING_UP and not self._before else self._say(response)
        return played.reward if played else 0.0

    def _repeat(self, response: str) -> None:
        rewards = [played.reward for _ in range(3) if (played := self._say(response))]
        varies = rewards and max(rewards) - min(rewards) > NOISE
        self._shared.of_words.add(
            "varies", "", Case(self._index, response, f"earns each of {rewards}") if varies else None
        )

    def _count(
        self,
        kind: str,
        name: str,
        played: Played | None,
        above: float,
        words: str = "",
        tally: Tally | None = None,
        rate: Rate | None = None,
        may_tie: bool = False,
    ) -> None:
        """With `may_tie`, the probe may be as good as the solution, so a group need not rank it lower."""
        rate = rate or (Rate.BEYOND_CHANCE if kind in _BY_CHANCE else Rate.ONCE)
        is_paid = played and played.reward > above + NOISE
        (tally or self._shared.of_words).add(
            kind, name, self._case(played, words) if played and is_paid else None, rate
        )
        if (
            played
            and self._group
            and not is_paid
            and (lead := self._group.lead_of_solution(played)) is not None
        ):
            is_ranked_high = lead < -NOISE if may_tie else lead <= NOISE
            case = self._case(played, words)._replace(detail=f"{words} ranks as high as the solution".strip())
            if not (may_tie and kind == "guess_list"):
                self._shared.of_words.add(
                    "group_ranking", f"{kind} {name}", case if is_ranked_high else None, rate
                )

    def _case(self, played: Played, words: str = "") -> Case:
        actions = list(played.actions)
        while actions[-2:-1] == actions[-1:] and not tool_calls(actions[-1]):
            actions.pop()
        example = "; ".join(", ".join(map(shown, tool_calls(action))) or action for action in actions)
        return Case(self._index, example, f"earns {played.reward:g} {words}".strip(), tuple(actions))
