"""A row's `files`, which the model's code finds in its working folder."""

import base64
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from toolgym import InputError, Task
from toolgym.data.task import unpacked
from toolgym.errors import describe
from toolgym_sandboxes import Sandbox
from toolgym_sandboxes.interface import MIB

MAX_FILES = 1000
MAX_MIB = 32
_PAGE = 4096  # what a file takes at least, on a sandbox's disk
_MAX_NAME = 255

Files = Mapping[str, bytes]


def optional_field(task: Task, name: str) -> Any:
    """Return None for an empty cell, which pandas fills with NaN."""
    value = unpacked(task.get(name))
    return None if isinstance(value, float) else value or None


def listed_files(task: Task) -> dict[str, bytes | PurePosixPath]:
    """Check the field without reading the disk. Each file is its content, or a path beside the rows."""
    place, field = f"{task.origin}: 'files'", optional_field(task, "files") or {}
    if isinstance(field, list | tuple) and all(isinstance(path, str) for path in field):
        field = {path: {"path": path} for path in field}
    if not isinstance(field, Mapping):
        raise InputError(f"{place} must map paths to contents, or list paths, not {field!r:.60}")
    # Parquet gives each row the names of every row's files, with None for those that it lacks.
    given = {name: content for name, content in field.items() if content is not None}
    files = {str(_inside(name, place)): _content(given[name], f"{place}, {name}") for name in given}
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents}
    if len(files) < len(given) or folders & files.keys():
        raise InputError(f"{place} uses a path twice, or as both a file and a folder")
    if len(files) > MAX_FILES:
        raise InputError(f"{place} has {len(files):,} files, and the limit is {MAX_FILES:,}")
    return files


def read_files(task: Task, rows_file: Path | None, disk_mb: int) -> Files:
    """Paths start at the folder of `rows_file`, or at the working folder for rows that are in no file."""
    if not (listed := listed_files(task)):
        return {}
    place, files = f"{task.origin}: 'files'", {}
    folder = (rows_file.parent if rows_file else Path()).resolve()
    most = min(MAX_MIB * MIB, disk_mb * MIB // 4)  # room for a copy, and for what the code writes
    left = most
    for name, content in listed.items():
        files[name] = content if isinstance(content, bytes) else _read(folder, content, left + 1, place)
        if (left := left - max(len(files[name]), _PAGE)) < 0:
            raise InputError(
                f"{place} are over {most / MIB:g} MiB; the limit is {MAX_MIB}, or a quarter of disk_mb"
            )
    return files


def put_files(sandbox: Sandbox, files: Files, folder: str = ".") -> None:
    for name, content in files.items():
        try:
            sandbox.put(f"{folder}/{name}", content)
        except OSError as error:
            raise InputError(f"the sandbox cannot hold the file {name}: {describe(error)}") from error


def _inside(name: object, place: str) -> PurePosixPath:
    path = PurePosixPath(name if isinstance(name, str) and name.isprintable() else "")
    too_long = len(str(path).encode()) > _MAX_NAME
    if path.is_absolute() or ".." in path.parts or not path.parts or too_long:
        raise InputError(
            f"{place}: {name!r:.80} must be a relative path, with no .. and at most {_MAX_NAME} bytes"
        )
    return path


def _content(value: object, place: str) -> bytes | PurePosixPath:
    if isinstance(value, Mapping):
        value = {key: item for key, item in value.items() if item is not None}
    try:
        match value:
            case str():
                return value.encode()
            case bytes():
                return value
            case {"base64": str(text), **others} if not others:
                return base64.b64decode("".join(text.split()), validate=True)
            case {"path": path, **others} if not others:
                return _inside(path, place)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{place} cannot be read: {describe(error)}") from None
    raise InputError(f"{place} must be text, bytes, {{path: ...}} or {{base64: ...}}, not {value!r:.60}")


def _read(folder: Path, path: PurePosixPath, most: int, place: str) -> bytes:
    try:
        if not (real := (folder / path).resolve()).is_relative_to(folder):
            raise InputError(f"{place}: {path} is a link that leads out of {folder}")
        if not real.is_file():
            raise InputError(f"{place}: there is no file {folder / path}")
        with real.open("rb") as file:
            return file.read(most)
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise InputError(f"{place}: cannot read {folder / path}: {describe(error)}") from error
