"""Scenes of shapes, bars and text, and drawing any part of one at any size."""

import functools
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

SIZE = 512  # a picture's width and height
COLOURS = {
    "red": (220, 30, 30),
    "blue": (30, 80, 220),
    "green": (30, 160, 60),
    "yellow": (240, 200, 20),
    "black": (0, 0, 0),
    "grey": (200, 200, 200),
}

Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Item:
    """`kind` is circle, square, triangle, bar or text. Text is centred in its box, and as high."""

    kind: str
    colour: str
    box: Box
    text: str = ""


Scene = tuple[Item, ...]


def draw(scene: Scene, scale: int = 1) -> Image.Image:
    picture = Image.new("RGB", (SIZE * scale, SIZE * scale), "white")
    pen = ImageDraw.Draw(picture)
    for item in scene:
        left, top, right, bottom = box = [edge * scale for edge in item.box]
        colour, middle = COLOURS[item.colour], (left + right) / 2
        if item.kind == "circle":
            pen.ellipse(box, colour)
        elif item.kind == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (middle, top)], colour)
        elif item.kind == "text":
            pen.text((middle, (top + bottom) / 2), item.text, colour, _font(bottom - top), anchor="mm")
        else:
            pen.rectangle(box, colour)
    return picture


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own, so that no machine's fonts change a picture."""
    return ImageFont.load_default(size)
