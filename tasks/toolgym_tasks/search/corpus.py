"""A corpus and its cache on disk, which is keyed by a hash of its contents."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import pyarrow as pa

from toolgym import InputError
from toolgym.cache import built_once, cache_home
from toolgym.chat.messages import well_formed
from toolgym.data.fields import Columns, column_pairs, load_fields, with_fields
from toolgym.data.load import Table, file_revision, in_memory, read_file
from toolgym.data.sources import OnDemand, Rows
from toolgym.data.task import BadRow, Task
from toolgym.errors import describe
from toolgym_tasks.search.layouts import Passage, passages

FORMAT = 1
_BATCH = 10_000
_SCHEMA = pa.schema({"title": pa.large_string(), "text": pa.large_string()})


@dataclass(frozen=True)
class Corpus:
    """`rows` is called only if the corpus is not on disk yet."""

    digest: str
    rows: Callable[[], Rows] = field(compare=False)

    @classmethod
    def of(cls, source: Table, columns: Columns | None = None) -> "Corpus":
        if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
            pairs = column_pairs(columns)
            identity = repr((_file_digest(path.absolute(), file_revision(path)), path.suffixes[-2:], pairs))
            rows = functools.partial(_file_rows, os.fspath(source), path.absolute(), pairs)
            return cls(hashlib.sha256(identity.encode()).hexdigest(), rows)
        source = source if isinstance(source, str | os.PathLike) else in_memory(source, "corpus")
        return load_fields(source, columns).derive(of_rows)

    @property
    def home(self) -> Path:
        return cache_home() / f"corpora-{FORMAT}" / self.digest[:32]

    def folder(self, name: str, build: Callable[[Path], None]) -> Path:
        """Return a folder in this corpus's cache. The first process to need it fills it with `build`."""
        return built_once(self.home / name, build, "an index")


class Passages:
    """A corpus's distinct passages, memory-mapped."""

    def __init__(self, corpus: Corpus) -> None:
        folder = corpus.folder("passages", lambda folder: _write(corpus.rows(), folder / "passages.arrow"))
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "passages.arrow"))).read_all()

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, number: int) -> Passage:
        return Passage(*(column[number].as_py() for column in self._table.columns))

    def texts(self) -> Iterator[list[str]]:
        """Yield each passage's title and text as one string, in batches."""
        for batch in self._table.to_batches():
            yield [
                f"{title}\n{text}".strip() for title, text in zip(*batch.to_pydict().values(), strict=True)
            ]


def of_rows(rows: Rows) -> Corpus:
    digest = hashlib.sha256()
    for _, fingerprint in _distinct(rows):
        digest.update(fingerprint)
    return Corpus(digest.hexdigest(), functools.partial(_same, rows))


def of_questions(rows: Rows) -> Corpus:
    """The questions' own passages. A damaged row, which has been named already, has none."""
    return of_rows(rows.replaced(OnDemand(_readable, rows)))


def _readable(row: Task) -> Task:
    return Task({"context": []}, row.origin) if isinstance(row, BadRow) else row


def _same(rows: Rows) -> Rows:
    return rows


@functools.lru_cache(maxsize=16)
def _file_digest(path: Path, revision: tuple[int, ...]) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error


def _file_rows(name: str, path: Path, columns: tuple[tuple[str, str], ...]) -> Rows:
    return with_fields(read_file(name, path, frozenset(column.lower() for _, column in columns)), columns)


def _distinct(rows: Rows) -> Iterator[tuple[Passage, bytes]]:
    seen = set()
    for row in rows:
        for passage in passages(row):
            fingerprint = hashlib.sha256("\0".join(passage).encode(errors="replace")).digest()
            if passage.text and fingerprint not in seen:
                seen.add(fingerprint)
                yield passage, fingerprint
    if not seen:
        raise InputError(f"{rows.name} has no passage with any text")


def _write(rows: Rows, path: Path) -> None:
    remaining: Iterable[Passage] = (passage for passage, _ in _distinct(rows))
    with pa.ipc.new_file(str(path), _SCHEMA) as file:
        while batch := list(islice(remaining, _BATCH)):
            file.write(
                pa.record_batch([[*map(well_formed, column)] for column in zip(*batch, strict=True)], _SCHEMA)
            )
