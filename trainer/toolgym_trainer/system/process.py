"""This process and its children. Only commands change process-wide settings for good.

A library call leaves them alone, or restores them. Importing this module does not import torch.
"""

import ctypes
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from toolgym.errors import require_extra

_MALLOC_OPTIONS = {-2: 64 * 2**20, -3: 32 * 2**20}  # M_TOP_PAD: a whole heap; M_MMAP_THRESHOLD: its most
_OPEN_FILES = 65_536
_WATCHER = "trap '' INT TERM; read _; kill -KILL 0"  # it ends its process group once our pipe closes


def keep_freed_memory() -> None:
    """glibc would return each micro-batch's activations to the system, and fault every page in again.

    The largest tensors are still mapped anew, so torch is asked for huge pages, which it does if it has
    allocated nothing yet. Neither can be undone, so this is only for a process that toolgym started.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def many_sockets() -> Iterator[None]:
    """Each request in flight has a socket, and the usual limit on open files is 1,024."""
    import resource  # which Windows lacks

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    try:
        yield
    finally:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def require_train_extra() -> None:
    require_extra("train", "running a model here", ["torch", "transformers", "peft"])


def torchrun_rank() -> int | None:
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


class Child:
    """It is in a watcher's process group, so Ctrl-C reaches only this process, which may still need it.

    `environment` is laid over this process's, and a value of None removes a variable.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str | None],
        log: IO[bytes] | int | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        self._watcher = subprocess.Popen(["/bin/sh", "-c", _WATCHER], stdin=subprocess.PIPE, process_group=0)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log or sys.__stderr__,
            stderr=subprocess.STDOUT,
            env={name: value for name, value in {**os.environ, **environment}.items() if value is not None},
            pass_fds=keep,
            process_group=self._watcher.pid,
        )
        self.pid = self._process.pid

    def how_it_ended(self, wait: float = 0) -> str | None:
        try:
            status = self._process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        return (
            f"exited with status {status}" if status >= 0 else f"was ended by {signal.Signals(-status).name}"
        )

    def end(self) -> None:
        if self._watcher.returncode is None:  # once it is reaped, its number may be another's
            os.killpg(self._watcher.pid, signal.SIGKILL)
            self._watcher.communicate()
        self._process.wait()


def import_path() -> dict[str, str]:
    """What another process needs in its environment to find a user's `module:attr`."""
    return {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}  # noqa: PTH100
