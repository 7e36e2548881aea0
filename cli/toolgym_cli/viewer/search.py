"""Ruling out parts of a file for a search, several times quicker than making their rows.

The page does the search itself. An episode can match only if each word is in its saved line or its tokens.
"""

import json
import re
from pathlib import Path

import msgspec

from toolgym_agent import StopReason, Trajectory
from toolgym_cli.viewer.episodes import why_unfinished
from toolgym_cli.viewer.parts import read_lines
from toolgym_cli.viewer.tokens import Vocabulary

_WORD = re.compile(r"[A-Za-z0-9]+|[^\x00-\x7f\s]")  # a call's arguments escape other characters twice


class _Branch(msgspec.Struct, gc=False):
    tokens: list[int]
    positions: list[int]


class _Episode(msgspec.Struct, gc=False):
    index: int
    branches: list[_Branch] = []
    stop: StopReason | None = None
    cut_off: bool = False
    unfinished: str = ""

    def why(self) -> str:
        if self.stop is StopReason.DONE:
            return ""
        return why_unfinished(
            Trajectory(index=0, stop=self.stop, cut_off=self.cut_off, unfinished=self.unfinished)
        )


_DECODER = msgspec.json.Decoder(_Episode)


def may_match(path: Path, number: int, vocabulary: Vocabulary | None, text: str) -> bool:
    """It is also true of a part with a line that is not JSON, so that the page names the fault."""
    if path.suffix != ".jsonl":
        return True
    words = {word.lower() for word in _WORD.findall(text) if word.isascii() or word.lower() == word.upper()}
    escaped = {word: json.dumps(word)[1:-1].rpartition("\\")[2].encode() for word in words}
    prompt: list[int] = []
    prompt_text = ""
    try:
        for _, line in read_lines(path, number):
            if not (line.startswith(b'{"format": ') and line.isascii()):  # another program wrote it
                return True
            episode = _DECODER.decode(line)
            said = line.partition(b'"branches": [')[0].lower()  # messages and reasons come before
            texts = [episode.why()]
            for branch in episode.branches if vocabulary is not None else ():
                assert vocabulary is not None
                first = branch.positions[0] if branch.positions else 0
                if (own := branch.tokens[:first]) != prompt:  # a group shares it
                    prompt, prompt_text = own, vocabulary.text(own)
                texts.append(prompt_text + vocabulary.text(branch.tokens[first:]))
            shown = "\n".join(texts).lower()
            if all(escaped[word] in said or word in shown for word in words):
                return True
    except (ValueError, OverflowError, RecursionError, OSError):
        return True
    return False
