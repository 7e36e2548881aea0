"""Episodes on disk: JSON Lines, one episode a line, each line with its format version."""

import copy
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import TextIO

import pydantic

from toolgym.data.load import load_rows
from toolgym.errors import InputError
from toolgym_agent.trajectory import Trajectory

FORMAT = 1
_EPISODE = pydantic.TypeAdapter(Trajectory)


def write_episodes(file: TextIO, episodes: Iterable[Trajectory]) -> None:
    for episode in episodes:
        file.write(json.dumps({"format": FORMAT, "reward": episode.reward, **asdict(episode)}) + "\n")
    file.flush()


def load_episodes(path: str | os.PathLike[str]) -> list[Trajectory]:
    """Read the episodes that `toolgym eval` or `toolgym train` saved."""
    episodes = []
    for row in load_rows(path):
        if (found := row["format"]) != FORMAT:
            raise InputError(f"{row.origin} has format {found!r}, and this toolgym reads {FORMAT}")
        # The loader shares its rows between callers, and an episode is its caller's to change.
        fields = copy.deepcopy({name: row[name] for name in row.keys() - {"format", "reward"}})
        try:
            episodes.append(_EPISODE.validate_python(fields))
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise InputError(f"{row.origin} is not an episode: {place}: {fault['msg']}") from error
    return episodes
