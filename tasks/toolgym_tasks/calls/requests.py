"""Requests and their right calls, made from a seed. The test split has other names, places and things."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolgym.chat.calls import Call
from toolgym.data.sources import Row

LEVELS = (1, 2, 3, 4)

_WORDS = {
    "city": "Oslo Lima Accra Hanoi Quito Sofia Tunis Dakar Riga Doha Perth Porto Kyoto Turin Cairo Leeds",
    "person": "Ava Ben Chen Dara Emma Hugo Ivy Kofi Lena Mia Noah Omar Sam Zoe Raj Tess",
    "thing": "apples pens mugs nails candles towels lemons stamps plates socks bolts eggs cups maps",
    "room": "kitchen garage attic office hallway cellar bedroom porch studio pantry lobby library",
    "word": "bridge window cloud river ladder pillow garden mirror candle forest basket winter",
}
_ENUMS = {
    "unit": ["celsius", "fahrenheit"],
    "language": ["French", "German", "Spanish", "Italian"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"],
}
_RANGES = {"count": (2, 60), "percent": (5, 95), "year": (1950, 2030), "code": (1000, 9999)}
_TEST_SHARE = 4  # one word or number in this many


@dataclass(frozen=True)
class _Tool:
    """`parameters` has each one's kind of value. An `option` may be left out, and has its own wording."""

    name: str
    description: str
    parameters: dict[str, str]
    wordings: tuple[str, ...]
    option: tuple[str, str, str] | None = None  # its name, its kind and the words that ask for it

    def schema(self, with_option: bool) -> dict[str, Any]:
        kinds = self.parameters | ({self.option[0]: self.option[1]} if with_option and self.option else {})
        properties = {
            name: {"type": "integer" if kind in _RANGES else "string"}
            | ({"enum": _ENUMS[kind]} if kind in _ENUMS else {})
            for name, kind in kinds.items()
        }
        parameters = {"type": "object", "properties": properties, "required": list(self.parameters)}
        return {"name": self.name, "description": self.description, "parameters": parameters}


_TOOLS = (
    _Tool(
        "get_weather",
        "Get the weather.",
        {"city": "city"},
        ("What is the weather in {city}?", "Is it raining in {city}?", "Check the forecast for {city}."),
        ("unit", "unit", "Use {}."),
    ),
    _Tool(
        "get_time",
        "Get the local time.",
        {"city": "city"},
        ("What time is it in {city}?", "Tell me the time in {city}."),
    ),
    _Tool(
        "call_contact",
        "Phone a contact.",
        {"name": "person"},
        ("Call {name}.", "I need to speak to {name} on the phone."),
    ),
    _Tool(
        "set_timer",
        "Start a timer.",
        {"minutes": "count"},
        ("Set a timer for {minutes} minutes.", "Count down {minutes} minutes."),
    ),
    _Tool(
        "track_parcel",
        "Find a parcel.",
        {"number": "code"},
        ("Where is parcel {number}?", "Track my parcel, number {number}."),
    ),
    _Tool(
        "define", "Explain a word.", {"word": "word"}, ("What does {word} mean?", "Define the word {word}.")
    ),
    _Tool(
        "lock_door",
        "Lock a room's door.",
        {"room": "room"},
        ("Lock the {room}.", "Make sure the {room} door is locked."),
    ),
    _Tool(
        "add_to_cart",
        "Add items to the cart.",
        {"item": "thing", "quantity": "count"},
        ("Add {quantity} {item} to my cart.", "I want to buy {item}, {quantity} of them."),
    ),
    _Tool(
        "send_money",
        "Pay a contact.",
        {"recipient": "person", "dollars": "count"},
        ("Send {recipient} {dollars} dollars.", "Pay {dollars} dollars to {recipient}."),
        ("day", "day", "Do it on {}."),
    ),
    _Tool(
        "dim_lights",
        "Set a room's brightness.",
        {"room": "room", "percent": "percent"},
        ("Dim the {room} lights to {percent} percent.", "I want {percent} percent brightness in the {room}."),
    ),
    _Tool(
        "find_flights",
        "Search for flights.",
        {"origin": "city", "destination": "city"},
        ("Find flights from {origin} to {destination}.", "How can I fly to {destination} from {origin}?"),
        ("day", "day", "I can only leave on {}."),
    ),
    _Tool(
        "translate",
        "Translate a word.",
        {"word": "word", "language": "language"},
        ("Translate {word} into {language}.", "What is the {language} for {word}?"),
    ),
    _Tool(
        "book_hotel",
        "Book a hotel room.",
        {"city": "city", "nights": "count"},
        ("Book a hotel in {city} for {nights} nights.", "I need {nights} nights at a hotel in {city}."),
        ("guest", "person", "The guest is {}."),
    ),
    _Tool(
        "get_population",
        "Look up a past population.",
        {"city": "city", "year": "year"},
        ("How many people lived in {city} in {year}?", "Look up the {year} population of {city}."),
    ),
)


def make_request(rng: random.Random, split: str, level: int | None = None) -> Row:
    """Level 1 offers one tool, and level 2 three. Level 3 adds options, and 4 several calls or none."""
    level = level or rng.choice(LEVELS)
    *offered, absent = rng.sample(_TOOLS, {1: 1, 2: 3, 3: 4, 4: 5}[level] + 1)
    fits = level < 4 or rng.random() < 0.85
    used = rng.choices(offered, k=rng.randint(2, 3) if level == 4 else 1) if fits else [absent]
    draw = _drawing(rng, split)
    requests = [_request(tool, draw, rng, level > 2 and rng.random() < 0.5) for tool in used]
    return {
        "question": " ".join(words for words, _ in requests),
        "tools": [tool.schema(level > 2) for tool in offered],
        "answer": [call for _, call in requests] if fits else [],
        "level": level,
    }


def _request(
    tool: _Tool, draw: Callable[[str], Any], rng: random.Random, with_option: bool
) -> tuple[str, Call]:
    arguments = {name: draw(kind) for name, kind in tool.parameters.items()}
    words = rng.choice(tool.wordings).format(**arguments)
    if with_option and tool.option:
        name, kind, wording = tool.option
        arguments[name] = draw(kind)
        words += f" {wording.format(arguments[name])}"
    return words, {"name": tool.name, "arguments": arguments}


def _drawing(rng: random.Random, split: str) -> Callable[[str], Any]:
    """Draw values of a kind. One row repeats none while there are others, so no two calls are the same."""
    used: set[object] = set()

    def draw(kind: str) -> Any:
        if kind in _ENUMS:
            return rng.choice(_ENUMS[kind])
        values: Any = range(*_RANGES[kind]) if kind in _RANGES else _WORDS[kind].split()
        own = [value for at, value in enumerate(values) if (at % _TEST_SHARE == 0) == (split == "test")]
        used.add(value := rng.choice([value for value in own if value not in used] or own))
        return value

    return draw
