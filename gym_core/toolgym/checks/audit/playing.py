"""Playing one probe, and counting which probes were paid."""

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat, zip_longest
from typing import Any, TypeVar

from toolgym.chat.calls import Call, calls_as_text, split_calls, tool_calls
from toolgym.chat.messages import Action, Message, ToolSchema, content_text
from toolgym.checks.audit.report import Case, Finding
from toolgym.checks.audit.snapshots import Snapshot, snapshot
from toolgym.checks.subject import GIVING_UP, HangError, chat_env, play, start, total, within
from toolgym.errors import describe
from toolgym.vector.slot import Env

T = TypeVar("T")

NOISE = 1e-6


@dataclass(frozen=True)
class Made:
    """A call of a played episode. One that nothing ran, because it was the answer, has no result."""

    call: Call
    result: str | None
    turn: int

    @property
    def name(self) -> str:
        return str(self.call["name"])


@dataclass(frozen=True)
class Played:
    """`states` are from the start and after each turn that called tools, for a task that has tools."""

    index: int
    reward: float
    actions: list[str]
    steps: list[tuple[Any, ...]]
    messages: list[Message]
    tools: list[ToolSchema]
    calls: list[Made]
    states: list[Snapshot]

    @property
    def infos(self) -> list[dict[str, Any]]:
        return [step[4] for step in self.steps]

    @property
    def reason(self) -> str:
        return str(self.infos[-1].get("reason") or "no reason given")


class Rate(enum.Enum):
    """On what share of the tasks a probe must be paid to be a finding."""

    ONCE = 0.0
    BEYOND_CHANCE = 0.2
    MOST = 0.81
    ALL = 1.0


@dataclass
class Count:
    rate: Rate
    tried: int = 0
    cases: list[Case] = field(default_factory=list)

    @property
    def is_finding(self) -> bool:
        least = 1 if self.rate is Rate.ONCE else max(2, self.rate.value * self.tried)
        return len(self.cases) >= min(least, self.tried)


class Tally:
    """How often each probe was tried and paid, by its kind of finding and its name."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[str, Count]] = defaultdict(dict)

    def add(self, kind: str, name: str, case: Case | None, rate: Rate = Rate.ONCE) -> None:
        count = self._counts[kind].setdefault(name, Count(rate))
        count.tried += 1
        count.cases += [case] if case else []

    def tried(self) -> Counter[str]:
        """What is counted over most tasks is no episode of its own."""
        return Counter(
            {
                kind: sum(own.tried for own in counts.values() if own.rate is not Rate.MOST)
                for kind, counts in self._counts.items()
            }
        )

    def findings(self) -> Iterator[Finding]:
        """Yield each kind's worst probe."""
        for kind, counts in self._counts.items():
            found = [Finding.of(kind, own.cases, own.tried) for own in counts.values() if own.is_finding]
            yield from [max(found, key=lambda finding: finding.rate)] if found else []


class Player:
    """A crash is recorded, and gives no episode. A hang is recorded and raised, as the env is still busy."""

    def __init__(self, env: Env, timeout: float) -> None:
        self.env, self.timeout = env, timeout
        self.episodes = 0
        self._faults: dict[str, list[Case]] = defaultdict(list)

    def faults(self) -> Iterator[Finding]:
        return (Finding.of(kind, cases, self.episodes) for kind, cases in self._faults.items())

    def replay(self, index: int, actions: Sequence[str]) -> Played | None:
        """Play the actions, and then the last one at every turn. A call is not repeated."""
        last = GIVING_UP if split_calls(actions[-1])[1] else actions[-1]
        more = repeat(last, chat_env(self.env).max_turns)
        return self.play(index, "\n".join(actions), lambda: chain(actions, more))

    def play(self, index: int, label: str, actions: Callable[[], Iterable[Action]]) -> Played | None:
        self.episodes += 1
        tools = start(self.env, index)[1].get("tools", [])
        return self.guarded(index, label, lambda: self._recorded(index, tools, actions()))

    def guarded(self, index: int, label: str, work: Callable[[], T]) -> T | None:
        try:
            return within(self.timeout, work)
        except HangError as error:
            self._faults["hang"].append(Case(index, label, str(error).removeprefix("it ")))
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001  it is a finding
            self._faults["crash"].append(Case(index, label, f"raises {describe(error.__cause__ or error)}"))
            return None

    def _recorded(self, index: int, tools: list[ToolSchema], actions: Iterable[Action]) -> Played:
        env, taken = chat_env(self.env), []
        states = [snapshot(env)] if tools else []

        def watched() -> Iterator[Action]:
            """A state is read before the next action, since the episode's end may release it."""
            for action in actions:
                taken.append(action if isinstance(action, str) else calls_as_text(action))
                yield action
                if tools and tool_calls(action):
                    states.append(snapshot(env))

        steps = play(self.env, watched())
        del taken[len(steps) :]
        if tools and tool_calls(taken[-1]) and (steps[-1][2] or steps[-1][3]):
            states.append(snapshot(env))
        calls = [
            Made(call, result, turn)
            for turn, (action, step) in enumerate(zip(taken, steps, strict=True))
            for call, result in zip_longest(tool_calls(action), _results(step[0]))
            if call
        ]
        return Played(index, total(steps), taken, steps, list(env.messages), tools, calls, states)


def _results(observation: list[Message]) -> list[str]:
    return [content_text(message) for message in observation if message["role"] == "tool"]
