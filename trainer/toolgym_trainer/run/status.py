"""Whether a run is training, finished, stopped or dead."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolgym.errors import ToolgymError, describe
from toolgym_trainer.run.folder import FORMAT, RunFolder
from toolgym_trainer.run.signals import StoppedError
from toolgym_trainer.system import files


@contextmanager
def keeping_status(folder: RunFolder) -> Iterator[None]:
    """A kill can write nothing, so the file says "dead" from the start. It counts once the lock is free."""

    def write(state: str, cause: str) -> None:
        with suppress(ToolgymError):  # a full disk must not hide its own error
            files.write_text(
                folder.status, json.dumps({"format": FORMAT, "state": state, "cause": cause}) + "\n"
            )

    write("dead", "its process ended without a word, as after a kill or a power cut")
    try:
        yield
    except (StoppedError, KeyboardInterrupt):
        write("stopped", "")
        raise
    except Exception as error:
        write("dead", describe(error))
        raise
    files.remove(folder.status)


def read_status(folder: RunFolder, last_step: int) -> tuple[str, str]:
    """Return the state, and what a dead run died of. `last_step` is the last that was logged."""
    if is_locked(folder):
        return "training", ""
    if folder.summary.exists():
        return "finished", ""
    with suppress(OSError, ValueError, LookupError, TypeError):
        status = json.loads(folder.status.read_bytes())
        return str(status["state"]), str(status["cause"])
    return "stopped" if folder.checkpoints.last == last_step else "dead", ""  # a stop always saves


def is_locked(folder: RunFolder) -> bool:
    """Unlike taking the lock, this needs no right to write, and makes no file."""
    with suppress(ImportError, OSError), folder.lock_file.open("rb") as file:
        import fcntl  # which Windows lacks

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
