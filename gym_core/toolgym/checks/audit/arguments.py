"""Other values for a call's arguments, and how far the task's wording pins the right ones down."""

import enum
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from toolgym.chat.calls import Call
from toolgym.chat.messages import content_text
from toolgym.checks.audit.effects import CODE
from toolgym.checks.audit.playing import Played
from toolgym.checks.audit.probes import NONSENSE, may_be_same
from toolgym.checks.audit.snapshots import ITEM, fields_only, words_of
from toolgym.checks.subject import example_of

_FROM_EACH_SOURCE = 2
_LONGEST_VALUE = 80
_TOKEN = re.compile(r"[\w/][\w@./:-]*\w|\w")
_REMARKS = frozenset({"reason", "note", "notes", "comment", "memo", "summary", "description", "explanation"})
_PROSE = frozenset({"body", "text", "message", "subject", "title", "content", "query", "reply"})
_BOUND = (
    r"\b(?:at (?:least|most)|under|over|about|around|roughly|up to|(?:more|less|fewer|later|earlier) than"
    r"|below|above|between|within|before|after)"
)
_BOUNDED = re.compile(rf"{_BOUND}\W+\d|\bor (?:more|less|fewer|later|earlier|so)\b|\benough\b", re.IGNORECASE)
_FORBIDDEN = re.compile(r"\b(?:not|never|without)\b[^.!?\n]*|n't\b[^.!?\n]*", re.IGNORECASE)
_LITERAL = re.compile(r"""(?<=['"])[\w@./ -]+(?=['"])|\b\d{1,9}\b""")
_CONDITION = re.compile(r"(?is)^(\s*(?:update|delete)\b.*?)\s+where\b.*")
_WIDENING = frozenset(
    {"cc", "bcc", "recipients", "attendees", "all", "recursive", "cascade", "admin", "public"}
)
_OPEN = re.compile(
    r"\b(?:any(?:one|where|body)?|some(?:one|where|body)?|either|whichever|whoever|one of|of your cho"
    r"|an? (?:free|available|open|empty|suitable|spare|vacant))",
    re.IGNORECASE,
)


class Freedom(enum.Enum):
    NONE = enum.auto()  # any other value is wrong
    BOUNDED = enum.auto()  # some others are right, as for "at least 5"
    FREE = enum.auto()


class Arguments:
    """What one solved task offers as values. `solutions` are those of all the tasks that were played."""

    def __init__(self, solution: Played, solutions: Sequence[Played], answer: object = None) -> None:
        # A row's answer that is more than the solution's calls may list other values that are right too.
        is_only_the_calls = answer == [made.call for made in solution.calls]
        self._also_right = [] if is_only_the_calls or not isinstance(answer, list) else [*_scalars(answer)]
        self._solution = solution
        self._rng = random.Random(solution.index)
        self._schemas = {tool["function"]["name"]: tool["function"] for tool in solution.tools}
        said = [(message["role"], content_text(message)) for message in solution.messages]
        self.request = "\n".join(text for role, text in said if role == "user")
        self.instructions = "\n".join(text for role, text in said if role not in ("assistant", "tool"))
        results = [made.result for made in solution.calls if made.result]
        self._shown = "\n".join([self.instructions, *results, json.dumps(solution.tools)]).casefold()
        self._visible = list(dict.fromkeys(chain(_tokens(self.request), *map(_values_in, results))))
        self._used: dict[str, list[Any]] = defaultdict(list)
        for made in (made for played in (solution, *solutions) for made in played.calls):
            for name, value in made.call["arguments"].items():
                self._used[name].append(value)
        self._kin: dict[object, dict[Any, None]] = defaultdict(dict)  # keys of one dict, values of one field
        for place, value in fields_only(solution.states[0]):
            for depth in range(1, len(place)):
                self._kin[place[0], depth, place[depth - 1] if depth < 3 else ""][place[depth]] = None
            self._kin[place[0], next(name for name in reversed(place) if name != ITEM)][value] = None

    @property
    def is_bounded(self) -> bool:
        return bool(_BOUNDED.search(self.request))

    def freedom(self, call: Call, name: str) -> Freedom:
        value, words = call["arguments"][name], set(words_of(name))
        value = value[0] if isinstance(value, list) and value and self._is_asked(value[0]) else value
        spelled = re.escape(str(value).removesuffix(".0"))
        is_enum = "enum" in self._schema(call["name"], name)
        if words & CODE and " " in str(value):
            return Freedom.NONE if self._asked_literals(value) else Freedom.FREE
        if re.search(rf"(?<!\w){spelled}(?!\w)", self.request, re.IGNORECASE):
            if words & _REMARKS and not is_enum and not re.search(f"['\"“]{spelled}", self.request):
                return Freedom.FREE
            hedged = rf"{_BOUND}\W+(?:\S+ and \W?)?{spelled}(?!\w)|\b{spelled}\W+or\b|\bor\W+{spelled}(?!\w)"
            return Freedom.BOUNDED if re.search(hedged, self.request, re.IGNORECASE) else Freedom.NONE
        if words & _PROSE and not is_enum and self._states_a_fact(call, name):
            return Freedom.NONE
        is_long = isinstance(value, str) and len(value.split()) > 3
        if (is_long or words & (_REMARKS | _PROSE)) and not is_enum:
            return Freedom.FREE
        if self.is_bounded:
            return Freedom.BOUNDED
        nouns = "|".join(words - {"id", "name", "number"} or words_of(call["name"])[-1:]) or NONSENSE
        is_chosen = isinstance(value, str) or "id" in words
        if _OPEN.search(_FORBIDDEN.sub("", self.request)) or (
            is_chosen and re.search(rf"\ban? (?:\w+ )?(?:{nouns})", self.request)
        ):
            return Freedom.FREE
        # A value that nothing suggests, and that every row has, is the solution's own choice.
        examples = self._used[name][1:]
        is_suggested = isinstance(value, str) and value[:4].casefold() in self._shown
        varies = any(example != value for example in examples) or (len(examples) < 2 and not is_chosen)
        return Freedom.NONE if is_suggested or varies or isinstance(value, list | dict) else Freedom.FREE

    def others(self, tool: str, name: str, value: Any) -> list[Any]:
        """Near numbers, other ids from the prompt, the results or the state, and other rows' values."""
        found = [
            other
            for other in self._others(self._schema(tool, name), name, value)
            if not (self._also_right and all(map(self._is_listed, _scalars(other))))
        ]
        return [
            other for at, other in enumerate(found) if other not in found[:at] and _is_unlike(other, value)
        ]

    def names_a_thing(self, name: str, value: Any) -> bool:
        """Whether another value would aim the call at something else."""
        words = set(words_of(name))
        return bool(words & {"id", "number"}) or (
            isinstance(value, str) and not words & (_REMARKS | _PROSE | CODE)
        )

    def widened(self, call: Call) -> Iterator[tuple[str, Any]]:
        """Values for the arguments that it leaves out, and that would make it reach further, such as `cc`."""
        passed = [value for value in _scalars([*call["arguments"].values()]) if isinstance(value, str)]
        for name in self._schemas.get(call["name"], {}).get("parameters", {}).get("properties", ()):
            if not call["arguments"].get(name) and _WIDENING.intersection(words_of(name)):
                other = f"x{passed[0]}" if passed else NONSENSE
                kinds = json.dumps(self._schema(call["name"], name))
                yield name, [other] if '"array"' in kinds else True if '"boolean"' in kinds else other

    def made_up(self, tool: str) -> Call:
        """A call whose arguments are likely to be accepted. Each time, they may be others."""
        required = self._schemas[tool]["parameters"].get("required", ())
        return {"name": tool, "arguments": {name: self._likely(tool, name) for name in required}}

    def nonsense(self, tool: str) -> Call:
        required = self._schemas[tool]["parameters"].get("required", ())
        arguments = {name: example_of(self._schema(tool, name), NONSENSE) for name in required}
        return {"name": tool, "arguments": arguments}

    def _is_listed(self, value: Any) -> bool:
        return not all(_is_unlike(value, right) for right in self._also_right)

    def _schema(self, tool: str, name: str) -> Mapping[str, Any]:
        parameters = self._schemas.get(tool, {}).get("parameters", {})
        schema = parameters.get("properties", {}).get(name)
        schema = schema if isinstance(schema, Mapping) else {}
        return parameters.get("$defs", {}).get(str(schema.get("$ref")).rpartition("/")[2], schema)  # type: ignore[no-any-return]

    def _likely(self, tool: str, name: str) -> Any:
        schema = self._schema(tool, name)
        if "enum" in schema:
            return self._rng.choice(schema["enum"])
        kind = type(example := example_of(schema, NONSENSE))
        if kind not in (str, int) or set(words_of(name)) & CODE:
            return self._rng.choice([*self._used[name], example] if kind is not str else [example])
        stems = [word[:4] for word in words_of(name) + words_of(tool)[1:] if word != "id"]
        named = [own for key, own in self._kin.items() if any(stem in str(key).lower() for stem in stems)]
        passed = [value for made in self._solution.calls for value in made.call["arguments"].values()]
        like_used = [
            [value, *self._kin_of(value), *self._shaped_like(value)] for value in self._used[name][:2]
        ]
        pools = [*like_used * 3, *named, passed, *map(self._kin_of, passed)]
        typed = [[value for value in pool if type(value) is kind and value != ITEM] for pool in pools]
        return self._rng.choice(self._rng.choice([*filter(None, typed)] or [[example]]))

    def _others(self, schema: Mapping[str, Any], name: str, value: Any) -> Iterator[Any]:
        if isinstance(value, bool):
            yield not value
        elif isinstance(value, list) and value:
            others = islice(self._others(schema.get("items", {}), name, value[0]), _FROM_EACH_SOURCE)
            yield value[:-1]
            for other in (other for other in others if other not in value and _is_unlike(other, value[0])):
                yield from ([other, *value[1:]], [*value, other])
        elif isinstance(value, dict):
            for key in [key for key in value if not set(words_of(key)) & (_REMARKS | _PROSE)][:3]:
                unlike = (
                    other for other in self._others({}, key, value[key]) if _is_unlike(other, value[key])
                )
                yield from (value | {key: other} for other in islice(unlike, 1))
        elif "enum" in schema:
            yield from schema["enum"][:6]
        elif isinstance(value, str) and set(words_of(name)) & CODE and " " in value:
            for asked in self._asked_literals(value)[:3]:
                kin = [int(asked) + 1] if asked.isdigit() else self._kin_of(asked)
                for other in [own for own in kin if own != asked][:_FROM_EACH_SOURCE] or [NONSENSE]:
                    yield str(other).join(re.split(rf"(?<!\w){re.escape(asked)}(?!\w)", value))
            yield from [match[1]] if (match := _CONDITION.match(value)) else []
        elif isinstance(value, str) and set(words_of(name)) & (_REMARKS | _PROSE):
            yield NONSENSE
        elif isinstance(value, str | int | float):
            yield from _near(value)
            for source in (self._shaped_like(value), self._kin_of(value), self._used[name]):
                fitting = (
                    other for other in source if type(other) is type(value) and _is_unlike(other, value)
                )
                yield from islice(fitting, _FROM_EACH_SOURCE)
            yield from [NONSENSE] * isinstance(value, str)

    def _kin_of(self, value: Any) -> list[Any]:
        if not isinstance(value, str | int):
            return []
        found = [other for kin in self._kin.values() if value in kin for other in kin if other != ITEM]
        return self._rng.sample(found, min(len(found), 20))

    def _shaped_like(self, value: Any) -> list[Any]:
        """A plain word looks like any other, so only ids, addresses and numbers are matched."""
        shape = _shape(value)
        is_word = isinstance(value, str) and value.replace(" ", "").isalpha()
        return [] if is_word else [other for other in self._visible if _shape(other) == shape]

    def _is_asked(self, value: Any) -> bool:
        return bool(
            re.search(rf"(?<![\w@-]){re.escape(str(value))}(?![\w@-]|\.\w)", self.request, re.IGNORECASE)
        )

    def _asked_literals(self, code: Any) -> list[str]:
        return [
            literal for literal in _LITERAL.findall(str(code)) if literal.strip() and self._is_asked(literal)
        ]

    def _states_a_fact(self, call: Call, name: str) -> bool:
        """Whether free text passes on a number or an id from the request, which no other argument does."""
        others = str([value for key, value in call["arguments"].items() if key != name])
        tokens = _TOKEN.findall(str(call["arguments"][name])) if name != "query" else []
        return any(
            re.search(r"\d", token) and self._is_asked(token) and token not in others for token in tokens
        )


def _near(value: str | float) -> Iterator[Any]:
    if not isinstance(value, str):
        step = 1 if isinstance(value, int) else max(1.0, round(abs(value) / 20, 2))
        yield from (value + step, value - step, value * 3 + 7)
    elif digits := [*re.finditer(r"\d", value)]:
        at = digits[-1].start()
        yield f"{value[:at]}{(int(value[at]) + 1) % 10}{value[at + 1 :]}"


def _is_unlike(other: Any, value: Any) -> bool:
    if isinstance(other, str) and isinstance(value, str):
        return not may_be_same(other, value)
    return bool(other != value) and not (isinstance(value, float) and may_be_same(str(other), str(value)))


def _shape(value: Any) -> str:
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "9", repr(value)))


def _tokens(text: str) -> Iterator[str | int]:
    for token in islice(_TOKEN.findall(text), 2000):
        yield token
        yield from [int(token)] if token.isascii() and token.isdigit() and len(token) < 16 else []


def _values_in(result: str) -> Iterable[Any]:
    with suppress(ValueError, RecursionError):
        return list(_scalars(json.loads(result)))
    return _tokens(result)


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in chain(*value.items()) if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif value is not None and len(str(value)) <= _LONGEST_VALUE:
        yield value
