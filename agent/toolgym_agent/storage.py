"""Episodes on disk: JSON Lines, one episode a line, each line with its format version."""

import copy
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import msgspec
import pydantic

from toolgym.chat.images import ImageError
from toolgym.data.load import load_rows
from toolgym.data.sources import as_task
from toolgym.data.task import Task
from toolgym.errors import InputError, describe
from toolgym_agent.stored_images import ImageFolder, urls_in, with_urls
from toolgym_agent.trajectory import Trajectory

logger = logging.getLogger(__name__)

FORMAT = 1
FORMAT_WITH_IMAGES = 2  # so that an earlier toolgym refuses the line, and takes no file name for an image
_OPENINGS = tuple(b'{"format": %d, ' % number for number in (FORMAT, FORMAT_WITH_IMAGES))
_OPENING_BYTES = len(_OPENINGS[0])
_EPISODE = pydantic.TypeAdapter(Trajectory)
_QUICK = msgspec.json.Decoder(Trajectory)
_NOT_QUICK = (ValueError, RecursionError)  # the general reader takes more, such as NaN, and names a fault


def write_episodes(file: TextIO, episodes: Iterable[Trajectory], final_path: Path | None = None) -> None:
    """Images are saved beside the file. One that will be renamed must say to what, in `final_path`."""
    save = functools.cache(lambda url: ImageFolder(final_path or _path_of(file)).save(url))
    for episode in episodes:
        line = {"format": FORMAT, "reward": episode.reward, **_fields(episode)}
        if urls_in(episode.messages):
            messages = [with_urls(message, save) for message in episode.messages]
            line |= {"format": FORMAT_WITH_IMAGES, "messages": messages}
        file.write(json.dumps(line, default=_fields) + "\n")
    file.flush()


def load_episodes(path: str | os.PathLike[str]) -> list[Trajectory]:
    """Read the episodes that `toolgym eval` or `toolgym train` saved.

    An episode whose image file is missing or altered is left out, with a warning.
    """
    folder, episodes, faults = ImageFolder(path), [], []
    url_for = functools.cache(lambda name: name if name.startswith("data:") else folder.read(name).url)
    for episode in load_without_images(path):
        try:
            episode.messages = [with_urls(message, url_for) for message in episode.messages]
            episodes.append(episode)
        except ImageError as error:
            faults.append(error)
    if faults:
        count, total = len(faults), len(faults) + len(episodes)
        logger.warning("%d of the %d episodes in %s are left out: %s.", count, total, path, faults[0])
    return episodes


def load_without_images(path: str | os.PathLike[str]) -> list[Trajectory]:
    """Read every episode, and no image file. An image's `url` is its name in the `ImageFolder`."""
    with suppress(OSError, *_NOT_QUICK), Path(path).open("rb") as file:
        lines = file.read().splitlines(keepends=True) if _opens_an_episode(file.peek()) else []
        if lines and _is_half_written(lines[-1]):
            logger.warning("The last line of %s is half-written, and is left out.", path)
            lines.pop()
        if file.tell() and all(line.startswith(_OPENINGS) for line in lines):  # far quicker than any table
            return [*map(_QUICK.decode, lines)]
    return _from_any_table(path)


def parse_episode(line: bytes) -> Trajectory:
    """One line, with no image read."""
    if line.startswith(_OPENINGS):
        with suppress(*_NOT_QUICK):
            return _QUICK.decode(line)
    try:
        return _from_row(as_task(json.loads(line), "it"))
    except json.JSONDecodeError as error:
        raise InputError(f"it is not JSON: {error.msg} (character {error.pos + 1})") from error
    except (UnicodeError, RecursionError) as error:
        raise InputError(f"it is not JSON: {describe(error)}") from error


def holds_episodes(path: Path) -> bool:
    """Whether a file starts as `write_episodes` starts one, or is empty."""
    with path.open("rb") as file:
        return _opens_an_episode(file.read(_OPENING_BYTES))


def _opens_an_episode(start: bytes) -> bool:
    return any(opening.startswith(start[:_OPENING_BYTES]) for opening in _OPENINGS)


def _fields(record: Any) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, it does not copy every token."""
    if not dataclasses.is_dataclass(record):
        raise TypeError(f"an episode holds a {type(record).__name__}, which is not JSON serializable")
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _path_of(file: TextIO) -> str:
    if not isinstance(name := getattr(file, "name", None), str):
        raise InputError(
            "episodes with images must be written to a named file, since they are saved beside it"
        )
    return name


def _is_half_written(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _from_any_table(path: str | os.PathLike[str]) -> list[Trajectory]:
    # The loader shares its rows between callers, and an episode is its caller's to change.
    return [_from_row(Task(copy.deepcopy(dict(row)), row.origin)) for row in load_rows(path)]


def _from_row(row: Task) -> Trajectory:
    if (found := row["format"]) not in (FORMAT, FORMAT_WITH_IMAGES):
        raise InputError(
            f"{row.origin} has format {found!r}, and this toolgym reads {FORMAT} and {FORMAT_WITH_IMAGES}"
        )
    try:
        return _EPISODE.validate_python({name: row[name] for name in row.keys() - {"format", "reward"}})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{row.origin} is not an episode: {place}: {fault['msg']}") from error
