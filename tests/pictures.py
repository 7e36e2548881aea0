"""Small images for the tests of tasks, which need no torch."""

import io

from PIL import Image

from toolgym import image_part
from toolgym.chat.images import read_image
from toolgym.chat.messages import content_text

COLOURS = {"red": (255, 0, 0), "green": (0, 128, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}


def plain(colour="red", size=(8, 6)):
    return Image.new("RGB", size, colour)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(colour="red"):
    return saved(plain(colour))


def url_of(colour="red"):
    return image_part(png(colour))["image_url"]["url"]


def _colour_of(url):
    pixel = read_image(url).pixels().getpixel((0, 0))
    return f"<{next((name for name, own in COLOURS.items() if own == pixel), 'other')}>"


def spelled(messages):
    """Each message's text, with `<red>` for an image of that colour."""
    return [content_text(message, _colour_of) for message in messages]
