"""A question, its answer and a scene, for each level."""

import random
import zlib
from collections.abc import Callable
from itertools import product
from typing import Any

from toolgym.data.sources import Row
from toolgym_tasks.picture.drawing import SIZE, Box, Item

LEVELS = (1, 2, 3, 4)
ZOOM_LEVEL = 4
_COLOURS = ("red", "blue", "green", "yellow")
_KINDS = ("circle", "square", "triangle")
_TEST_SHARE = 5  # one scene in this many
_ENDING = "Answer with a number."
_MARGIN = 6  # between a shape and the edge of its cell
_BASELINE, _UNIT = 460, 42  # of a chart: where 0 is, and the height of 1

Problem = tuple[str, int, list[Item]]


def make_problem(rng: random.Random, split: str, level: int | None = None) -> Row:
    """A hash of the scene decides the split, so the two share no picture."""
    level = level or rng.choice(LEVELS)
    while True:
        question, answer, items = _MAKERS[level](rng)
        scene = tuple(sorted(items, key=_drawing_order))
        if (zlib.crc32(repr(scene).encode()) % _TEST_SHARE == 0) == (split == "test"):
            return {
                "question": f"{question} {_ENDING}",
                "answer": str(answer),
                "level": level,
                "scene": scene,
            }


def _drawing_order(item: Item) -> tuple[Any, ...]:
    """Grid lines lie under bars. Beyond that, any fixed order gives one picture one hash."""
    return item.colour != "grey", item.box, item.kind


def _red_circles(rng: random.Random) -> Problem:
    count = rng.randint(1, 5)
    others = [(kind, colour) for kind, colour in product(_KINDS, _COLOURS) if colour != "red"]
    shapes = [("circle", "red")] * count + rng.choices(others, k=rng.randint(1, 4))
    return "How many red circles are there?", count, _scattered(rng, shapes, across=3)


def _colour_and_shape(rng: random.Random) -> Problem:
    count, total = rng.randint(0, 7), rng.randint(10, 16)
    kind, colour = wanted = rng.choice(_KINDS), rng.choice(_COLOURS)
    others = [shape for shape in product(_KINDS, _COLOURS) if shape != wanted]
    shapes = [wanted] * count + rng.choices(others, k=total - count)
    return f"How many {colour} {kind}s are there?", count, _scattered(rng, shapes, across=5)


def _scattered(rng: random.Random, shapes: list[tuple[str, str]], across: int) -> list[Item]:
    """Each shape has a cell of a grid to itself, so none touches another."""
    cell, items = SIZE // across, []
    places = rng.sample([*product(range(across), repeat=2)], len(shapes))
    for (kind, colour), place in zip(shapes, places, strict=True):
        side = rng.randint(cell * 6 // 10, cell * 3 // 4)
        left, top = (at * cell + rng.randint(_MARGIN, cell - side - _MARGIN) for at in place)
        items.append(Item(kind, colour, (left, top, left + side, top + side)))
    return items


def _bar_chart(rng: random.Random) -> Problem:
    names = "ABCDEF"[: rng.randint(4, 6)]
    values = {name: rng.randint(1, 10) for name in names}
    items, step = [], 440 // len(names)
    for value in range(11):
        height = _BASELINE - value * _UNIT
        items.append(Item("bar", "grey", (56, height, 500, height + 1)))
        items.append(Item("text", "black", (12, height - 11, 48, height + 11), str(value)))
    for place, name in enumerate(names):
        left, right = 70 + place * step, 50 + (place + 1) * step
        bar = left, _BASELINE - values[name] * _UNIT, right, _BASELINE
        items.append(Item("bar", rng.choice(_COLOURS), bar))
        items.append(Item("text", "black", (left, _BASELINE + 10, right, _BASELINE + 38), name))
    first, second = rng.sample(names, 2)
    questions = {
        f"What is the value of bar {first}?": values[first],
        f"What is the sum of bars {first} and {second}?": values[first] + values[second],
        f"By how much do bars {first} and {second} differ?": abs(values[first] - values[second]),
    }
    return *rng.choice([*questions.items()]), items


def _small_print(rng: random.Random) -> Problem:
    shapes = rng.sample([*product(_KINDS, _COLOURS)], 6)
    numbers = rng.sample(range(1000, 10_000), len(shapes))
    items = _scattered(rng, shapes, across=5)
    labels = [
        Item("text", "black", _under(item.box), str(number))
        for item, number in zip(items, numbers, strict=True)
    ]
    kind, colour = shapes[0]
    return f"What number is printed just under the {colour} {kind}?", numbers[0], items + labels


def _under(box: Box) -> Box:
    """Three pixels high, which cannot be read until it is enlarged."""
    left, _, right, bottom = box
    return left, bottom + 2, right, bottom + 5


_MAKERS: dict[int, Callable[[random.Random], Problem]] = {
    1: _red_circles,
    2: _colour_and_shape,
    3: _bar_chart,
    ZOOM_LEVEL: _small_print,
}
