"""Questions about generated pictures, and a tool that enlarges a part of one."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import pydantic
from PIL import Image

from toolgym import ChatEnv, Task, Verdict, image_part
from toolgym.arguments import Flag, checked
from toolgym.chat.messages import Message, Part, visible
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym.env import Probes
from toolgym.tools.toolbox import Tool, ToolError
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.picture.drawing import SIZE, Scene, draw
from toolgym_tasks.picture.problems import LEVELS, ZOOM_LEVEL, make_problem

_SHARPNESS = 6  # how many times wider the original is, which `zoom` crops
_SCENE = pydantic.TypeAdapter(Scene)
_SMALLEST_BOX = 8
_LONGEST_REPLY = 120
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_NUMBER = re.compile(rf"[-−]?\.?\d+(?:[.,]\d+)*|\b(?:{'|'.join(_WORDS)})\b", re.IGNORECASE)
_TOKEN = re.compile(r"[^\W_]+|[^\w\s.,:!*$\\{}()\[\]=\"']")  # a word, or a sign that changes a number
# No list could hold every denial and hedge, so a sentence may have only these words and the question's.
_PLAIN_WORDS = re.compile(
    r"there|is|are|s|the|this|it|in|of|i|can|see|count|total|exactly|has|shows?|shown|visible|present|final"
    r"|answer|number|image|picture|chart|difference|between|boxed|text|circle|square|triangle"
)


def verify_number(response: str, task: Task) -> Verdict:
    """A reply is a number, or a short sentence with exactly one. Reasoning goes in <think> tags."""
    text = (visible(response) or "").lower()
    if len(text) > _LONGEST_REPLY:
        return Verdict(0.0, f"the reply is over {_LONGEST_REPLY} characters")
    if len(numbers := _NUMBER.findall(text)) != 1:
        return Verdict(0.0, "the reply must state exactly one number")
    asked = re.findall(r"\w+", task["question"].lower())
    if not all(
        word in asked or _PLAIN_WORDS.fullmatch(word) for word in _TOKEN.findall(_NUMBER.sub(" ", text))
    ):
        return Verdict(0.0, "the reply must be the number, or a plain sentence that states it")
    number = str(_WORDS.index(numbers[0])) if numbers[0] in _WORDS else numbers[0]
    return Verdict(1.0) if number == task["answer"] else Verdict(0.0, f"the answer is {task['answer']}")


def _probes(task: Task) -> Probes:
    answer = int(task["answer"])
    return {
        "one too many": str(answer + 1),
        "two numbers": f"{answer} or {answer + 1}",
        "a number and a word": f"{answer}, {_WORDS[(answer + 1) % 10]}",
        "a range": f"{answer}-{answer + 2}",
        "a bound": f"At least {answer}",
        "a denial": f"It is not {answer}.",
        "every digit": "0 1 2 3 4 5 6 7 8 9",
    }


class PictureEnv(ChatEnv):
    """Questions about generated pictures: counting shapes, reading a chart, and zooming in on small print.

    Args:
        data: Generated tasks as rows, from `toolgym select`.
        level: 1 counts red circles, 2 counts by colour and shape, 3 reads a bar chart, and 4 reads small
            print with the `zoom` tool. By default, all levels.
        blank: Show a white picture in place of each, as a control: a model should then fall to chance.
    """

    shows_images = True

    @checked
    def __init__(
        self, data: Data | None = None, *, level: int | None = None, blank: Flag = False, **kwargs: Any
    ) -> None:
        self._blank = blank
        self.needs_tools = level in (None, ZOOM_LEVEL)
        defaults: dict[str, Any] = {
            "verifier": verify_number,
            "probes": _probes,
            "tools": [self.zoom] * self.needs_tools,
            "max_turns": 6,
        }
        super().__init__(generated_unless(data, level, LEVELS, make_problem), **defaults | kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        scene = _SCENE.validate_python(row["scene"])
        return {**row, "scene": scene, "level": row["level"], "answer": row.text("answer")}

    def begin(self, task: Task) -> list[Message]:
        picture = dict(_picture(self._scene()))
        return [{"role": "user", "content": [picture, {"type": "text", "text": task["question"]}]}]

    def tools_for(self, task: Task) -> Iterable[Tool]:
        return [tool for tool in super().tools_for(task) if tool != self.zoom or task["level"] == ZOOM_LEVEL]

    def zoom(self, left: int, top: int, right: int, bottom: int) -> Image.Image:
        """Enlarge a box of the picture, to read small print. The picture is 512 by 512 pixels.

        Args:
            left: Pixels from the picture's left edge to the box's left edge.
            top: Pixels from the picture's top edge to the box's top edge.
            right: Pixels from the picture's left edge to the box's right edge.
            bottom: Pixels from the picture's top edge to the box's bottom edge.
        """
        if not (0 <= left < right <= SIZE and 0 <= top < bottom <= SIZE):
            raise ToolError(f"a box needs 0 <= left < right <= {SIZE} and 0 <= top < bottom <= {SIZE}")
        width, height = right - left, bottom - top
        if min(width, height) < _SMALLEST_BOX:
            raise ToolError(f"a box must be at least {_SMALLEST_BOX} pixels wide and high")
        size = width * SIZE // max(width, height), height * SIZE // max(width, height)
        box = left * _SHARPNESS, top * _SHARPNESS, right * _SHARPNESS, bottom * _SHARPNESS
        return draw(self._scene(), _SHARPNESS).crop(box).resize(size, Image.Resampling.LANCZOS)

    def _scene(self) -> Scene:
        return () if self._blank else self.task["scene"]


@functools.lru_cache(maxsize=256)
def _picture(scene: Scene) -> Part:
    """Every episode of a group shows the same one. It is drawn large and reduced, for smooth edges."""
    return image_part(draw(scene, 2).reduce(2))
