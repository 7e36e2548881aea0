"""Where toolgym keeps what it can make again."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from toolgym.errors import InfrastructureError, describe


def cache_home() -> Path:
    return Path(os.environ.get("TOOLGYM_CACHE") or platformdirs.user_cache_dir("toolgym")).expanduser()


def built_once(folder: Path, build: Callable[[Path], object], what: str) -> Path:
    """Return the folder. The first process to need it fills it with `build`, and the others wait."""
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_name(f"{folder.name}.lock")):
                if not folder.exists():
                    shutil.rmtree(unfinished, ignore_errors=True)
                    unfinished.mkdir()
                    build(unfinished)
                    unfinished.rename(folder)
        except OSError as error:
            raise InfrastructureError(
                f"cannot write {what} in {folder.parent} ({describe(error)}); "
                "name another folder in TOOLGYM_CACHE"
            ) from error
    return folder
