"""The images of saved episodes. Each is one file, named by its SHA-256, in a folder beside the episodes."""

import base64
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolgym.chat.images import MAX_IMAGE_BYTES, ImageError, ImageFile, read_image
from toolgym.chat.messages import Message
from toolgym.errors import InfrastructureError

IMAGE_NAME = re.compile(r"[0-9a-f]{64}\.(?:png|jpeg|webp|gif)")
_OF_A_RUN = re.compile(r"(?:step|eval)-\d{6,}\.jsonl")


class ImageFolder:
    """The images of the episodes in one file. The file never says where they are, so it can name no path."""

    def __init__(self, episodes: str | os.PathLike[str]) -> None:
        file = Path(episodes).expanduser().resolve()
        if not _OF_A_RUN.fullmatch(file.name):
            self.path = file.with_suffix(".images")
        else:
            is_of_a_set = file.parts[-4:-2] == ("episodes", "sets")
            self.path = file.parents[2 if is_of_a_set else 0] / "images"

    def save(self, url: str) -> str:
        """Return the image's name, once its file is whole on disk. An altered file is written again."""
        file = read_image(url)
        path, data = self.path / _name_of(file), file.data()
        try:
            if not path.is_file() or _bytes_of(path) != data:
                _write_atomically(path, data)
        except OSError as error:
            raise InfrastructureError(f"cannot write {path}: {error.strerror or error}") from error
        return path.name

    def read(self, name: str) -> ImageFile:
        if not IMAGE_NAME.fullmatch(name):
            raise ImageError(f"{name!r:.80} is not the name of a saved image")
        path = self.path / name
        try:
            if not path.is_file():  # a pipe would never end
                raise ImageError(f"the image {path} is missing")
            data = _bytes_of(path)
        except OSError as error:
            raise ImageError(f"cannot read the image {path}: {error.strerror}") from error
        if hashlib.sha256(data).hexdigest() == path.stem:
            # Images are cached by URL, so episodes from different files share one string too.
            file = read_image(f"data:image/{path.suffix[1:]};base64,{base64.b64encode(data).decode()}")
            if _name_of(file) == name:
                return file
        raise ImageError(f"the image {path} has been altered")


def copy_images(episodes: Path, copy: Path) -> None:
    """Give a copy of a file of episodes its images. One that is missing is reported when it is needed."""
    source, target = ImageFolder(episodes).path, ImageFolder(copy).path
    if not source.is_dir():
        return
    for name in {*IMAGE_NAME.findall(copy.read_text("utf-8", "replace"))}:
        if (source / name).is_file() and not (target / name).exists():
            target.mkdir(exist_ok=True)
            try:
                os.link(source / name, target / name)
            except OSError:  # such as on another disk
                shutil.copy(source / name, target)


def url_of(part: Any) -> str | None:
    """A part that was read from a file may have any shape. One that is no image has no URL."""
    with suppress(TypeError, KeyError):
        if part["type"] == "image_url":
            return str(part["image_url"]["url"])
    return None


def urls_in(messages: Iterable[Message]) -> list[str]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [url for content in contents for part in content if (url := url_of(part)) is not None]


def with_urls(message: Message, replace: Callable[[str], str]) -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [
        part
        if (url := url_of(part)) is None
        else part | {"image_url": part["image_url"] | {"url": replace(url)}}
        for part in content
    ]
    return message | {"content": parts}


def _name_of(file: ImageFile) -> str:
    return f"{file.digest}.{file.media_type.removeprefix('image/')}"


def _bytes_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_IMAGE_BYTES) + 1)


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    unfinished = path.with_name(f"{secrets.token_hex(8)}.unfinished")  # two writers may have one image
    try:
        with unfinished.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
