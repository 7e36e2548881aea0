"""Reading images: what cameras and editors write, what is damaged, and what is past a limit."""

import base64
import struct
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from pictures import plain, png, saved, url_of
from toolgym import MessagesSpace, image_part
from toolgym.chat.images import (
    FORMATS,
    MAX_IMAGE_BYTES,
    MAX_IMAGES,
    ImageError,
    read_image,
    starts_as_image,
    with_sound_content,
)
from toolgym.chat.messages import image_urls

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8))
FILES = {kind: saved(NOISE, kind) for kind in FORMATS}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_is_kept_as_it_is_if_servers_take_its_format(kind):
    image = read_image(FILES[kind])
    assert image.size == (48, 40)
    assert starts_as_image(FILES[kind])
    assert (image.data() == FILES[kind]) == (kind not in ("BMP", "TIFF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("opened", [False, True])
def test_a_photo_is_turned_upright_once(kind, opened, tmp_path):
    image = plain("white", (32, 16))
    image.paste("black", (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    image.save(path := tmp_path / "photo", kind, exif=exif)
    with Image.open(path) as lazy:
        found = read_image(image_part(lazy if opened else path)["image_url"]["url"])
    pixels = found.pixels()
    assert found.size == pixels.size == (16, 32)
    assert pixels.getpixel((8, 4))[0] < 30 < 225 < pixels.getpixel((8, 28))[0]


def paletted(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.info |= info
    return image


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", (127, 127, 127)),
        (paletted(), "PNG", (255, 0, 0)),
        (paletted(transparency=1), "PNG", (255, 255, 255)),
        (paletted(transparency=1), "GIF", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("I;16", (4, 4), 0x8000), "PNG", (128, 128, 128)),
        (Image.new("I;16", (4, 4), 0x8000), "TIFF", (128, 128, 128)),
        (Image.new("1", (4, 4), 1), "PNG", (255, 255, 255)),
    ],
)
def test_every_mode_becomes_the_rgb_that_a_person_sees(image, kind, expected):
    for form in (image, saved(image, kind)):
        assert read_image(form).pixels().getpixel((1, 1)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(kind):
    with pytest.raises(ImageError):
        read_image(FILES[kind][: len(FILES[kind]) // 2])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_a_pixel_bomb_is_refused_without_decoding(side, monkeypatch):
    header = b"IHDR" + struct.pack(">II", side, side) + png()[24:29]
    bomb = png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ImageError, match="pixels"):
        read_image(bomb)


def test_too_many_bytes_or_images_are_refused_quickly():
    large, started = png() + bytes(MAX_IMAGE_BYTES), time.process_time()
    with pytest.raises(ImageError, match="20 MiB"):
        read_image(large)
    with pytest.raises(ImageError, match=f"at most {MAX_IMAGES}"):
        with_sound_content({"role": "user", "content": [b"never read"] * (MAX_IMAGES + 1)})
    assert time.process_time() - started < 1


def test_threads_may_share_an_image_that_is_not_loaded_yet(tmp_path):
    NOISE.resize((600, 600)).save(path := tmp_path / "shared.png")
    with Image.open(path) as image, ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(read_image, [image] * 8))) == 1


@seeded
@given(st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_a_changed_file_is_refused_or_else_decodes(kind, changes):
    data = bytearray(FILES[kind])
    for place, value in changes:
        data[place] = value
    try:
        image = read_image(data)
    except ImageError:
        return
    assert image.pixels().size == image.size
    assert read_image(image.url) == image


HEADERS = st.sampled_from(["data:image/png;base64,", "DATA:;BASE64,", "data:,", "data:", "file://", ""])
URLS = st.builds(str.__add__, HEADERS, st.text() | st.just(base64.b64encode(png()).decode()))
KEYS = st.sampled_from(["type", "text", "image_url", "image", "url", "bytes", "path", "detail"])
LEAVES = st.none() | st.integers() | st.binary() | URLS | st.sampled_from(["text", "image", "image_url"])
VALUES = st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner) | st.lists(inner), max_leaves=6)
PARTS = VALUES | st.fixed_dictionaries(
    {
        "type": st.sampled_from(["image", "image_url"]),
        "image_url": st.fixed_dictionaries({"url": URLS}) | VALUES,
    }
)


@seeded
@given(st.lists(PARTS, max_size=3))
def test_any_parts_are_refused_or_become_a_sound_message(parts):
    with suppress(ImageError):
        message = with_sound_content({"role": "user", "content": parts})
        assert [message] in MessagesSpace()
        assert set(image_urls([message])) <= {url_of()}
        assert with_sound_content(message) == message


def test_importing_toolgym_and_playing_a_text_task_loads_no_pillow():
    code = (
        "import sys, toolgym\n"
        "def add(a: int) -> list: return [a]\n"
        "row = {'question': 'Q', 'image': 'python:3'}\n"
        "env = toolgym.ChatEnv([row], verifier=lambda *_: 1, tools=[add]); env.reset()\n"
        "env.run_tool('add', {'a': 1}); env.step('A'); assert 'PIL' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
