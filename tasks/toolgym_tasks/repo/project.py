"""A project's files in memory, and the packages that it says that it needs."""

import email
import functools
import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from toolgym import InputError
from toolgym.errors import describe
from toolgym_sandboxes.interface import MIB

File = tuple[int, bytes]  # its mode and content
Changes = dict[str, File | None]  # a file that was deleted has None

MAX_FILES, MAX_BYTES = 20_000, 100 * MIB
# Copies of the source would show a planted bug, and hidden files may hold secrets.
_LEFT_OUT = re.compile(r"(^|/)(__pycache__|node_modules|\.git)(/|$)|^(build|dist)/|\.py[co]$")
_HIDDEN = re.compile(r"(^|/)\.(?!pytest\.)")
_TEST_GROUPS = ("test", "tests", "testing")


class Project:
    def __init__(self, files: Mapping[str, File], folder_name: str = "project") -> None:
        self.files, self._folder_name = files, folder_name

    @classmethod
    def of_texts(cls, texts: Mapping[str, str]) -> "Project":
        return cls({path: (0o644, text.encode(errors="replace")) for path, text in texts.items()})

    @classmethod
    def load(cls, folder: Path, commit: str = "") -> "Project":
        """The folder as it is now, or else that commit. Envs that load the same share it."""
        try:
            return _of_commit(folder, commit) if commit else _of_folder(folder, tuple(_listing(folder)))
        except OSError as error:
            raise InputError(f"cannot read {folder}: {describe(error)}") from error

    def read(self, path: str) -> bytes | None:
        return self.files[path][1] if path in self.files else None

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        return {path: digest_of(content) for path, (_, content) in self.files.items()}

    @functools.cached_property
    def archive(self) -> bytes:
        return packed(self.files)

    @functools.cached_property
    def name_and_version(self) -> tuple[str, str]:
        name = self._metadata["Name"] or self._table.get("name") or self._folder_name
        return str(name), str(self._metadata["Version"] or self._table.get("version") or "0")

    @functools.cached_property
    def requirements(self) -> tuple[str, ...]:
        """What it needs to run and to be tested, by pyproject.toml or a source distribution's PKG-INFO."""
        groups = {**self._toml.get("dependency-groups", {}), **self._table.get("optional-dependencies", {})}
        texts = [*self._table.get("dependencies", ()), *self._metadata.get_all("Requires-Dist", ())]
        texts += [text for name in _TEST_GROUPS for text in groups.get(name, ()) if isinstance(text, str)]
        found = set()
        for text in texts:
            with suppress(InvalidRequirement):
                wanted = Requirement(text)
                is_own = canonicalize_name(wanted.name) == canonicalize_name(self.name_and_version[0])
                if wanted.marker and "extra" in str(wanted.marker):
                    if not any(wanted.marker.evaluate({"extra": name}) for name in _TEST_GROUPS):
                        continue
                    wanted.marker = None
                found |= set() if is_own or wanted.url else {str(wanted)}
        return tuple(sorted(found))

    @functools.cached_property
    def _toml(self) -> dict[str, Any]:
        try:
            return tomllib.loads((self.read("pyproject.toml") or b"").decode("utf-8-sig"))
        except ValueError as error:
            raise InputError(f"the project's pyproject.toml cannot be read: {error}") from None

    @property
    def _table(self) -> dict[str, Any]:
        return dict(self._toml.get("project", {}))

    @functools.cached_property
    def _metadata(self) -> email.message.Message:
        return email.message_from_bytes(self.read("PKG-INFO") or b"")


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def packed(files: Mapping[str, File]) -> bytes:
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, (mode, content) in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), 0o755 if mode & 0o100 else 0o644
            entry.mtime = 10**9  # the same for all, or it would tell which file has the bug
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def _listing(folder: Path) -> Iterator[tuple[str, int, int]]:
    """Each file, with its size and time. A link counts as its file, if that is in the project."""
    count = size = 0
    for name in sorted(_names(folder)):
        path = folder / name
        if not _LEFT_OUT.search(name) and path.is_file() and path.resolve().is_relative_to(folder):
            status = path.stat()
            _require_size(folder, count := count + 1, size := size + status.st_size)
            yield name, status.st_size, status.st_mtime_ns


def _names(folder: Path) -> Iterator[str]:
    if (folder / ".git").exists() and shutil.which("git"):
        listed = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        yield from set(os.fsdecode(listed).split("\0")) - {""}
        return
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            own for own in folders if own[0] != "." and not Path(parent, own, "pyvenv.cfg").exists()
        ]
        names = (Path(parent, file).relative_to(folder).as_posix() for file in files)
        yield from (name for name in names if not _HIDDEN.search(name))


@functools.lru_cache(maxsize=8)
def _of_folder(folder: Path, listing: tuple[tuple[str, int, int], ...]) -> Project:
    return Project(
        {name: ((folder / name).stat().st_mode, (folder / name).read_bytes()) for name, *_ in listing},
        folder.name,
    )


@functools.lru_cache(maxsize=8)
def _of_commit(folder: Path, commit: str) -> Project:
    """Not `git archive`, which would leave out what is marked export-ignore, as tests often are."""
    tree = os.fsdecode(_git(folder, "ls-tree", "-rlz", "--end-of-options", commit)).split("\0")[:-1]
    entries = [(about.split(), name) for about, _, name in (line.partition("\t") for line in tree)]
    entries = [(about, name) for about, name in entries if about[0].startswith("100")]
    _require_size(folder, len(entries), sum(int(about[3]) for about, _ in entries))
    stream = io.BytesIO(
        _git(folder, "cat-file", "--batch", stdin="".join(f"{about[2]}\n" for about, _ in entries))
    )
    files = {}
    for about, name in entries:
        stream.readline()
        files[PurePosixPath(name).as_posix()] = int(about[0], 8), stream.read(int(about[3]) + 1)[:-1]
    return Project(files, folder.name)


def _require_size(folder: Path, count: int, size: int) -> None:
    if count > MAX_FILES or size > MAX_BYTES:
        raise InputError(f"{folder} has over {MAX_FILES} files or {MAX_BYTES // MIB} MiB")


def _git(folder: Path, *arguments: str, stdin: str = "") -> bytes:
    done = subprocess.run(["git", "-C", folder, *arguments], input=stdin.encode(), capture_output=True)
    if done.returncode:
        raise InputError(f"git cannot read {folder}: {done.stderr.decode(errors='replace').strip():.200}")
    return done.stdout
