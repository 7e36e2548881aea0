"""Episodes on disk: JSON Lines, one episode a line, each line with its format version."""

import copy
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import TextIO

from toolgym.data.load import load_rows
from toolgym.errors import InputError, describe
from toolgym_agent.trajectory import Branch, StopReason, Trajectory

FORMAT = 1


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
            fields["stop"] = StopReason(fields["stop"])
            fields["branches"] = [Branch(**branch) for branch in fields["branches"]]
            fields["rewards"] = [float(reward) for reward in fields.get("rewards", ())]
            fields["messages"] = [dict(message) for message in fields.get("messages", ())]
            episodes.append(Trajectory(**fields))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{row.origin} is not an episode: {describe(error)}") from error
    return episodes
