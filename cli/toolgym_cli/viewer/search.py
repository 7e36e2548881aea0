"""Ruling out parts of a file for a search, several times quicker than making their rows.

The page does the search itself, in those rows. A part's episodes repeat their prompts, and often more, so
each distinct message, and each distinct line of tokens, is read once.
"""

from collections.abc import Iterable
from itertools import chain, starmap
from pathlib import Path

import msgspec

from toolgym.chat.messages import Message
from toolgym_agent import StopReason, Trajectory
from toolgym_cli.viewer.episodes import MALFORMED, searched_texts, why_unfinished
from toolgym_cli.viewer.parts import read_bytes
from toolgym_cli.viewer.tokens import Vocabulary


class _Branch(msgspec.Struct, gc=False):
    tokens: msgspec.Raw


class _Episode(msgspec.Struct, gc=False):
    index: int
    messages: list[msgspec.Raw] = []
    branches: list[_Branch] = []
    reason: str = ""
    stop: StopReason | None = None
    cut_off: bool = False
    unfinished: str = ""


_EPISODES = msgspec.json.Decoder(_Episode).decode_lines
_MESSAGE = msgspec.json.Decoder(Message).decode
_TOKENS = msgspec.json.Decoder(list[int]).decode


def may_match(path: Path, number: int, vocabulary: Vocabulary | None, text: str) -> bool:
    """It is also true of a part with a line that cannot be read, so that the page names the fault."""
    if path.suffix != ".jsonl":
        return True
    wanted = _folded(text)
    try:
        episodes = _EPISODES(read_bytes(path, number)[1])
        messages = map(_MESSAGE, {bytes(message) for own in episodes for message in own.messages})
        branches = {bytes(branch.tokens) for own in episodes for branch in own.branches}
        endings = {(own.reason, own.stop, own.cut_off, own.unfinished) for own in episodes}
        texts = chain(starmap(_reason, endings), *map(searched_texts, messages))
        return _is_in(wanted, texts) or (
            vocabulary is not None and _is_in_tokens(wanted, branches, vocabulary)
        )
    except (*MALFORMED, RecursionError, OSError):
        return True


def _reason(reason: str, stop: StopReason | None, cut_off: bool, unfinished: str) -> str:
    return reason or why_unfinished(Trajectory(index=0, stop=stop, cut_off=cut_off, unfinished=unfinished))


def _is_in_tokens(wanted: str, branches: set[bytes], vocabulary: Vocabulary) -> bool:
    """Each branch is a JSON list, which is cut into lines before its numbers are parsed."""
    line_break = b", %d, " % vocabulary.line_break
    cut = [tokens[1:-1].split(line_break) for tokens in branches]
    texts = {line: vocabulary.text(_TOKENS(b"[%b]" % line)) for line in {*chain.from_iterable(cut)}}
    if not _has_words(wanted, "\n".join(texts.values())):
        return False
    folded = {line: _folded(text) for line, text in texts.items()}
    return any(wanted in " ".join(filter(None, map(folded.get, lines))) for lines in cut)


def _is_in(wanted: str, texts: Iterable[str]) -> bool:
    whole = "\0".join(texts)
    return _has_words(wanted, whole) and wanted in _folded(whole)


def _has_words(wanted: str, text: str) -> bool:
    """It costs far less than folding."""
    return all(map(text.upper().__contains__, wanted.split()))


def _folded(text: str) -> str:
    """The page's pattern compares in upper case, and matches any spaces with any others."""
    return " ".join(text.upper().replace("\ufeff", " ").split())
