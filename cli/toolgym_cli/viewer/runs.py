"""Finding runs, and the page's resources. Each has a key, and is read only when it is asked for.

    runs                        each run's name, and a stamp that changes when it does
    run/NAME                    its state, settings, numbers and files
    outcome/NAME                what needs a whole evaluation to be read
    rows/FILE/PART/NAME         short rows, for the list and the search
    episodes/FILE/PART/NAME     the same episodes in full
    images/IMAGE

A run is known by its path, so an address still means the same run after a restart.
"""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from toolgym.chat.images import ImageError
from toolgym.chat.messages import well_formed
from toolgym.errors import InputError, describe
from toolgym_agent.stored_images import IMAGE_NAME, ImageFolder
from toolgym_cli.evaluation.saved import is_eval_file
from toolgym_cli.viewer import episodes
from toolgym_cli.viewer.parts import Part, read_part
from toolgym_cli.viewer.search import may_match
from toolgym_cli.viewer.sources import EvalFile, Faults, Run, Source
from toolgym_trainer.run.folder import RunFolder

MAX_DEPTH = 3  # of folders, under the one that is named
_KEY = re.compile(
    r"(?:(?P<whole>run|outcome)|(?P<kind>rows|episodes)/(?P<file>[^/]+)/(?P<part>\d{1,9}))/(?P<name>.+)",
    re.DOTALL,
)


class Runs:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [Path(os.path.abspath(path.expanduser())) for path in paths]  # noqa: PTH100  links keep their names
        tops = []
        for given, path in zip(paths, self._paths, strict=True):
            if not path.exists():
                raise InputError(f"there is no run folder {given}")
            if source := _source_at(path, is_named=True):
                source.check()
            tops.append(path.parent if source else path)
        self._above = os.path.commonpath(tops)
        self._sources = self._find()

    def read(self, key: str, text: str = "") -> Any:
        """Raise `KeyError` for a key that names nothing. Rows that cannot hold `text` are passed over."""
        if key == "runs":
            self._sources = sources = self._find()
            return [{"name": name, "stamp": _stamp(source)} for name, source in sources.items()]
        if key.startswith("images/") and IMAGE_NAME.fullmatch(name := key.removeprefix("images/")):
            return self._image(name)
        if not (match := _KEY.fullmatch(key)):
            raise KeyError(key)
        source = self._sources[match["name"]]
        if match["whole"]:
            return source.overview() if match["whole"] == "run" else source.outcome()
        path, number = source.file(match["file"]), int(match["part"])
        if text and not may_match(path, number, Faults().unless_damaged(source.vocabulary), text):
            return {"episodes": [], "faults": [], "lacks": text}
        return _shown(match["kind"], source, read_part(path, number))

    def warm_up(self) -> None:
        """The first screen needs the first run's tokenizer, which can load while the browser starts."""
        for source in islice(self._sources.values(), 1):
            Faults().unless_damaged(source.vocabulary)

    def everything(self) -> Iterator[tuple[str, Any]]:
        """What the first screen needs comes first, so that a browser shows it while it reads the rest."""
        yield "runs", self.read("runs")
        parts = []
        images: dict[str, None] = {}
        for name in self._sources:
            yield f"run/{name}", (overview := self.read(f"run/{name}"))
            yield f"outcome/{name}", self.read(f"outcome/{name}")
            parts += [
                (name, own["name"], number) for own in overview["files"] for number in range(own["parts"])
            ]
        for name, file, number in parts:
            part = read_part((source := self._sources[name]).file(file), number)
            yield f"rows/{file}/{number}/{name}", _shown("rows", source, part)
            yield f"episodes/{file}/{number}/{name}", (shown := _shown("episodes", source, part))
            images |= dict.fromkeys(episodes.image_names(shown))
        yield from ((f"images/{name}", self._image(name)) for name in images)

    def _image(self, name: str) -> dict[str, Any]:
        """Runs on one task have the same images, so the key names no run, and a report holds each once."""
        folders = [ImageFolder(source.file("step-0")) for source in self._sources.values()]
        fault = f"the image {name} is missing"
        for folder in (each for each in folders if (each.path / name).exists()):
            try:
                file = folder.read(name)
                return {"url": file.url, "size": file.size}
            except ImageError as error:
                fault = describe(error)
        return {"fault": fault}

    def _find(self) -> dict[str, Source]:
        found = (source for path in self._paths for source in _sources_in(path, MAX_DEPTH, is_named=True))
        return {well_formed(os.path.relpath(source.path, self._above)): source for source in found}


def _shown(kind: str, source: Source, part: Part) -> episodes.Shown:
    faults, show = Faults(), episodes.rows if kind == "rows" else episodes.wholes
    return show(part, faults.unless_damaged(source.vocabulary)) | {"tokens_fault": "".join(faults)}


def _stamp(source: Source) -> int:
    with suppress(OSError):  # it is being deleted
        return zlib.crc32(repr(source.stamp()).encode())
    return 0


def _source_at(path: Path, is_named: bool) -> Source | None:
    if path.is_dir():
        return Run(path) if RunFolder(path).config.is_file() else None
    return EvalFile(path) if (path.is_file() if is_named else is_eval_file(path)) else None


def _sources_in(path: Path, depth: int, is_named: bool = False) -> list[Source]:
    with suppress(OSError):  # it has been deleted, or is another user's
        if source := _source_at(path, is_named):
            return [source]
        if depth and path.is_dir():
            inside = sorted(
                (each for each in path.iterdir() if not each.name.startswith(".")), key=_naturally
            )
            return [source for each in inside for source in _sources_in(each, depth - 1)]
    return []


def _naturally(path: Path) -> str:
    """seed-2 comes before seed-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
