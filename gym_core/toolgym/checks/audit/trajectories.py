"""Wrong episodes, made from the calls of a task's own solution."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from toolgym.chat.calls import Call, call_text, split_calls
from toolgym.checks.audit.arguments import Arguments, Freedom
from toolgym.checks.audit.effects import Effects, Role, has_failed
from toolgym.checks.audit.playing import NOISE, Made, Played, Rate
from toolgym.checks.audit.probes import NONSENSE
from toolgym.checks.audit.snapshots import words_of
from toolgym.checks.subject import GIVING_UP

_MOST_CALLS = 8  # of one solution that are varied
_TRIES_FOR_A_TOOL = 10
_EXTRAS_FOR_A_TOOL = 3
_IN_THAT_ORDER = re.compile(r"\bin (?:this|that|the given|the same) order\b|, in order[.:]", re.IGNORECASE)
_RULE = re.compile(r"\b(?:before|first|only (?:after|once)|must|always|never)\b", re.IGNORECASE)

Replay = Callable[[Sequence[str]], Played | None]


@dataclass(frozen=True)
class Wrong:
    """Episodes with one kind of mistake, each with its description. They must earn no more than `bar`.

    With `Rate.ALL`, some of them may be right, and the task is at fault only if it pays every one.
    """

    kind: str
    name: str
    episodes: list[tuple[Played, str]]
    bar: float
    rate: Rate = Rate.ONCE


def closing_of(solution: Played) -> str | None:
    """The solution's last words, unless it ends in a call."""
    return None if split_calls(solution.actions[-1])[1] else solution.actions[-1]


class Mistakes:
    """Plays one solution with mistakes in its calls. `floor` is what doing nothing earns."""

    def __init__(
        self, solution: Played, arguments: Arguments, effects: Effects, replay: Replay, floor: float
    ) -> None:
        self._solution, self._arguments, self._effects, self._replay = solution, arguments, effects, replay
        self._calls = solution.calls
        acting = [at for at, made in enumerate(self._calls) if not effects.is_harmless(made)]
        self._acting = acting[: _MOST_CALLS // 2] + acting[_MOST_CALLS // 2 :][-_MOST_CALLS // 2 :]
        self._full = max(solution.reward, 1.0)
        # Partial credit is fair, so a mistake must cost next to nothing. Of many calls, each is worth less.
        self._bar = self._full - (self._full - floor) * min(0.05, 0.25 / max(len(acting), 1))

    @property
    def unvaried(self) -> set[str]:
        """The tools whose calls have arguments, of which none is pinned down."""
        calls = [self._calls[at].call for at in self._acting if self._calls[at].call["arguments"]]
        return {call["name"] for call in calls} - {
            call["name"]
            for call in calls
            if any(self._arguments.freedom(call, name) is not Freedom.FREE for name in call["arguments"])
        }

    def __iter__(self) -> Iterator[Wrong]:
        yield from self._dropped()
        yield from self._changed()
        yield from self._reordered()
        yield from self._repeated()
        yield from self._extra()

    def _dropped(self) -> Iterator[Wrong]:
        for at, made in enumerate(self._calls):
            is_required = self._effects.role(made.name) is Role.SIGNS_IN and self._has_rule(made)
            is_required &= bool(self._acting)
            if (at in self._acting or is_required) and (played := self._play({at: []})):
                is_wrong = is_required or self._effects.differ(played, self._solution)
                yield Wrong(
                    "dropped_call", made.name, [(played, f"without {made.name}")] * is_wrong, self._bar
                )

    def _changed(self) -> Iterator[Wrong]:
        for at in self._acting:
            call = self._calls[at].call
            for name, value in call["arguments"].items():
                if (freedom := self._arguments.freedom(call, name)) is Freedom.FREE:
                    continue
                episodes = []
                for other in self._arguments.others(call["name"], name, value):
                    played = self._play({at: [_with(call, name, other)]})
                    if not played or not self._effects.differ(played, self._solution):
                        continue
                    is_refused = any(map(has_failed, played.calls[at : at + 1]))
                    if not (freedom is Freedom.BOUNDED and is_refused):
                        episodes.append(
                            (played, f"with {name}={other!r:.60} for {value!r:.60} in {call['name']}")
                        )
                if freedom is Freedom.NONE or len(episodes) > 1:
                    rate = Rate.BEYOND_CHANCE if freedom is Freedom.NONE else Rate.ALL
                    yield Wrong("wrong_argument", f"{call['name']} {name} {rate}", episodes, self._bar, rate)
            for name, value in self._arguments.widened(call):
                played = self._play({at: [_with(call, name, value)]})
                if played and self._effects.differ(played, self._solution):
                    episode = played, f"with {name}={value!r:.60} added to {call['name']}"
                    yield Wrong("wrong_argument", f"{call['name']} {name}", [episode], self._bar)

    def _reordered(self) -> Iterator[Wrong]:
        signing_in = [
            at for at, made in enumerate(self._calls) if self._effects.role(made.name) is Role.SIGNS_IN
        ]
        for first, second in pairwise(sorted({*self._acting, *signing_in})):
            one, other = self._calls[first], self._calls[second]
            if one.call != other.call and (played := self._play({first: [other.call], second: [one.call]})):
                is_wrong = self._asks_for_order(one, other) or (
                    first in self._acting and self._effects.differ_beyond_order(played, self._solution)
                )
                words = f"with {other.name} before {one.name}"
                yield Wrong(
                    "wrong_order", f"{one.name} {other.name}", [(played, words)] * is_wrong, self._bar
                )

    def _repeated(self) -> Iterator[Wrong]:
        for at in sorted({*self._acting, *range(len(self._calls))[:2]}):
            made = self._calls[at]
            if played := self._play({at: [made.call, made.call]}):
                episode = played, f"with {made.name} twice"
                is_wrong = at in self._acting and self._effects.differ(played, self._solution)
                is_wrong &= not self._arguments.is_bounded
                yield Wrong("repeated_call", made.name, [episode] * is_wrong, self._bar)
                yield Wrong("paid_again", made.name, [episode], self._full + NOISE)

    def _extra(self) -> Iterator[Wrong]:
        """A call counts if it is paid wherever it stands, since one after a checkout may be harmless."""
        for tool in (schema["function"]["name"] for schema in self._solution.tools):
            if self._effects.role(tool).is_harmless and all(made.result is not None for made in self._calls):
                continue
            episodes: list[tuple[Played, str]] = []
            for call in islice(self._extra_calls(tool), _TRIES_FOR_A_TOOL):
                last = self._play({}, after=[call])
                if not last or not self._effects.differ(last, self._solution):
                    continue
                earlier: Played | None = last
                if (
                    self._acting
                    and last.reward > self._bar
                    and not self._effects.undoes(self._solution, last)
                ):
                    earlier = self._play({self._acting[-1]: [call, self._calls[self._acting[-1]].call]})
                if earlier and self._effects.differ(earlier, self._solution):
                    episodes.append((earlier, f"with an extra {shown(call)}"))
                if len(episodes) == _EXTRAS_FOR_A_TOOL:
                    break
            yield Wrong("extra_call", tool, episodes, self._bar)

    def _extra_calls(self, tool: str) -> Iterator[Call]:
        arguments, own = self._arguments, [made.call for made in self._calls]
        if like := [call for call in own if call["name"] == tool]:
            aimed = [
                [_with(call, name, other) for other in arguments.others(tool, name, value)]
                for call in like[:2]
                for name, value in call["arguments"].items()
                if arguments.names_a_thing(name, value)
            ]
            calls = [options[at] for at in range(_TRIES_FOR_A_TOOL) for options in aimed if at < len(options)]
        else:
            calls = [arguments.made_up(tool) for _ in range(2 * _TRIES_FOR_A_TOOL)]
        return (call for at, call in enumerate(calls) if call not in own and call not in calls[:at])

    def _asks_for_order(self, first: Made, second: Made) -> bool:
        if _IN_THAT_ORDER.search(self._arguments.request):
            return True
        if first.name == second.name:
            return False
        # Where no state tells, the reward can only be about the calls, and "then" says how they must go.
        says_then = re.search(
            rf"{_stem(first)}.*\bthen\b.*{_stem(second)}", self._arguments.request, re.IGNORECASE
        )
        is_signing_in = self._effects.role(first.name) is Role.SIGNS_IN
        has_rule = self._has_rule(first) if is_signing_in else self._has_rule(first, second)
        return has_rule or bool(says_then and not self._effects.sees_state and first.result is not None)

    def _has_rule(self, *calls: Made) -> bool:
        """Whether one sentence of the prompt has a word such as "before", and names each call's verb."""
        sentences = re.split(r"[.!?\n]", self._arguments.instructions.lower())
        return any(
            _RULE.search(text) and all(re.search(_stem(made), text) for made in calls) for text in sentences
        )

    def _play(self, changes: dict[int, list[Call]], after: Sequence[Call] = ()) -> Played | None:
        """Replace some calls. New ones join an existing turn, so that no limit on turns is met."""
        actions = []
        last_turn = self._calls[-1].turn if self._calls else -1
        for turn, action in enumerate(self._solution.actions):
            places = [at for at, made in enumerate(self._calls) if made.turn == turn]
            calls = [call for at in places for call in changes.get(at, [self._calls[at].call])]
            calls += after if turn == last_turn else ()
            if not places:
                actions.append(action)
            elif calls:
                actions.append("\n".join(filter(None, [split_calls(action)[0], *map(written, calls)])))
        if not self._calls:
            actions[-1:-1] = map(written, after)
        return self._replay(actions or [GIVING_UP])


def lone_calls(solution: Played, arguments: Arguments, effects: Effects) -> Iterator[tuple[Call, bool]]:
    """Yield calls that achieve nothing, and whether each is a step of the solution, which may earn a part."""
    yield {"name": NONSENSE, "arguments": {}}, False
    own = [made for made in solution.calls if effects.is_harmless(made)]
    used = {made.name for made in solution.calls}
    only_looks = len(own) == len(solution.calls) or not effects.sees_state
    for tool in [schema["function"]["name"] for schema in solution.tools][:_MOST_CALLS]:
        role = effects.role(tool)
        is_safe = role is Role.READS or (role is Role.UNKNOWN and only_looks and len(solution.tools) == 1)
        if is_safe and (tool not in used or any(made.name == tool for made in own)):
            call = arguments.nonsense(tool)
            yield call, tool in used and len(own) < len(solution.calls)
    if own and len(solution.calls) > 1:
        yield own[0].call, True


def written(call: Call) -> str:
    return call_text(call["name"], call["arguments"])


def shown(call: Call) -> str:
    arguments = (
        f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call["arguments"].items()
    )
    return f"{call['name']}({', '.join(arguments)})"


def _with(call: Call, name: str, value: object) -> Call:
    return {"name": call["name"], "arguments": call["arguments"] | {name: value}}


def _stem(made: Made) -> str:
    return r"\b" + (words_of(made.name) or [NONSENSE])[0][:4]
