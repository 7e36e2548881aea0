"""Unified diffs: making them, and applying them with no git."""

import difflib
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import unidiff.errors
import unidiff.patch

from toolgym import InputError

_NO_NEWLINE = "\n\\ No newline at end of file\n"
_NO_FILE = "/dev/null"


@dataclass(frozen=True)
class Hunk:
    """`old` becomes `new`. `start` is the index of the first line of `old`."""

    start: int
    old: list[str]
    new: list[str]


@dataclass(frozen=True)
class FilePatch:
    """A file that is created has no `source`, and one that is deleted no `target`."""

    source: str | None
    target: str | None
    hunks: list[Hunk]

    def versions(self, text: str) -> Iterator[str]:
        """Yield the text after each hunk. One that has moved is applied where it is nearest, as by git."""
        lines, shift = lines_of(text), 0
        for hunk in self.hunks:
            places = sorted(range(len(lines) + 1), key=lambda at: abs(at - hunk.start - shift))
            at = next((at for at in places if lines[at : at + len(hunk.old)] == hunk.old), None)
            if at is None:
                raise InputError(f"a patch does not fit {self.source}, which lacks {''.join(hunk.old)!r:.80}")
            lines[at : at + len(hunk.old)] = hunk.new
            shift = at - hunk.start + len(hunk.new) - len(hunk.old)
            yield "".join(lines)


def lines_of(text: str) -> list[str]:
    """Unlike `splitlines`, it ends a line only where git and Python's parser do."""
    return io.StringIO(text, newline="\n").readlines()


def read_patch(patch: str, reverse: bool = False) -> list[FilePatch]:
    try:
        files = unidiff.patch.PatchSet(lines_of(patch if patch.endswith("\n") else f"{patch}\n"))
    except unidiff.errors.UnidiffParseError as error:
        raise InputError(f"a patch cannot be read: {str(error).strip():.120}") from None
    if patch.strip() and not files:
        raise InputError(f"a patch must be a unified diff, unlike {patch!r:.60}")
    step, read = -1 if reverse else 1, []
    for own in files:
        source, target = (_path(own.source_file), _path(own.target_file))[::step]
        read.append(FilePatch(source, target, [_hunk(hunk, step) for hunk in own]))
    return read


def paths_in(patch: str) -> list[str]:
    return [*dict.fromkeys(path for own in read_patch(patch) for path in (own.source, own.target) if path)]


def patched(
    patch: str, read: Callable[[str], bytes | None], reverse: bool = False
) -> dict[str, bytes | None]:
    """Return the new content of each file that the patch changes. A file that is gone has None."""
    changes: dict[str, bytes | None] = {}
    for own in read_patch(patch, reverse):
        content = changes.get(own.source) or read(own.source) if own.source else b""
        if content is None:
            raise InputError(f"a patch changes {own.source}, which does not exist")
        text = content.decode(errors="surrogateescape")
        changes |= {own.source: None} if own.source else {}
        if own.target:
            changes[own.target] = [text, *own.versions(text)][-1].encode(errors="surrogateescape")
    return changes


def make_patch(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    parts = []
    for path in sorted({*before, *after}):
        old, new = (
            f"{side}/{path}" if path in own else _NO_FILE for side, own in (("a", before), ("b", after))
        )
        lines = difflib.unified_diff(lines_of(before.get(path, "")), lines_of(after.get(path, "")), old, new)
        parts += [line if line.endswith("\n") else line + _NO_NEWLINE for line in lines]
    return "".join(parts)


def _path(name: str) -> str | None:
    if name.startswith('"'):  # git writes other than ASCII in octal
        name = name[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
    return None if name == _NO_FILE else name[2:] if name.startswith(("a/", "b/")) else name


def _hunk(hunk: unidiff.patch.Hunk, step: int) -> Hunk:
    old: list[str] = []
    new: list[str] = []
    sides: list[list[str]] = []
    for line in hunk:
        if line.line_type == "\\":
            for side in sides:
                side[-1] = side[-1].removesuffix("\n")
        else:
            sides = {"-": [old], "+": [new], " ": [old, new]}.get(line.line_type, [])
            for side in sides:
                side.append(line.value)
    old, new = (old, new)[::step]
    start = (hunk.source_start, hunk.target_start)[::step][0]
    return Hunk(start - bool(old), old, new)
