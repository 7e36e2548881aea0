"""Reading a file of episodes in parts of about a MiB, so that a first screen never waits for a whole file."""

import dataclasses
import functools
from itertools import accumulate
from pathlib import Path

from toolgym.errors import InputError, describe
from toolgym_agent import Trajectory
from toolgym_agent.storage import load_without_images, parse_episode

PART_BYTES = 2**20


@dataclasses.dataclass
class Part:
    """`episodes` are by their line, counted from 0. A damaged line is among the `faults`."""

    path: Path
    episodes: dict[int, Trajectory] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)


def stamp_of(path: Path) -> str:
    """It changes when the file does, and is empty if there is none."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns}-{status.st_size}"


def count_parts(path: Path, stamp: str) -> int:
    return -(-int(stamp.rpartition("-")[2]) // PART_BYTES) if path.suffix == ".jsonl" else 1


def read_part(path: Path, number: int) -> Part:
    """A part has the lines that start in its bytes."""
    part = Part(path)
    try:
        if path.suffix != ".jsonl":
            return Part(path, dict(enumerate(load_without_images(path))))
        first, data = read_bytes(path, number)
        for place, line in enumerate(data.splitlines(keepends=True), first):
            try:
                if not line.isspace():
                    part.episodes[place] = parse_episode(line)
            except InputError as error:
                cause = str(error) if line.endswith(b"\n") else "it is half-written"
                part.faults.append(f"{path}, line {place + 1}: {cause}")
    except (InputError, OSError) as error:
        part.faults.append(describe(error) if isinstance(error, InputError) else f"{path}: {error.strerror}")
    return part


def read_rewards(path: Path) -> Part:
    """The whole file, with no more of each episode than a score and a list of failures need."""
    whole = Part(path)
    for number in range(count_parts(path, stamp_of(path) or "0")):
        part = read_part(path, number)
        whole.faults += part.faults
        for line, episode in part.episodes.items():
            episode.branches, episode.tools, episode.messages = [], [], episode.messages[: episode.opening]
            whole.episodes[line] = episode
    return whole


def read_bytes(path: Path, number: int) -> tuple[int, bytes]:
    """The number of a part's first line, and its lines."""
    first, start = 0, number * PART_BYTES
    with path.open("rb") as file:
        if number:
            if number >= len(counts := _newlines_before(path, stamp_of(path))):
                return 0, b""
            file.seek(start - 1)
            first = counts[number] + (file.readline() != b"\n")
        data = file.read(max(start + PART_BYTES - file.tell(), 0))
        if data and not data.endswith(b"\n"):
            data += file.readline()
    return first, data


@functools.lru_cache(64)
def _newlines_before(path: Path, stamp: str) -> list[int]:
    with path.open("rb") as file:
        return [0, *accumulate(block.count(b"\n") for block in iter(lambda: file.read(PART_BYTES), b""))]
