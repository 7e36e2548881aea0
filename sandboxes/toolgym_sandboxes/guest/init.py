"""The first process: it forks a steward for each episode, and cleans up after it.

As process 1 of its namespace it cannot be killed or stopped from inside, and all else dies with it.
"""

from __future__ import annotations

import gc
import importlib
import os
import resource
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import kernel, steward
from .frames import tell_host

_MEMORY_CHECK_SECONDS = 0.05
_MAX_OPEN_FILES = 256
_SUPERVISORS = 2


def main(settings: dict[str, Any]) -> None:
    confined = settings["confined"]
    if confined and os.getpid() != 1:  # the clean-up kills every process that it can see
        raise RuntimeError("the guest must be the first process of its namespace")
    for module in settings["preload"]:
        importlib.import_module(module)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_NOFILE, _MAX_OPEN_FILES)
    _limit(resource.RLIMIT_FSIZE, settings["disk"])
    if confined:
        kernel.set_private(True)
        kernel.filter_system_calls()
    if not settings["has_cgroup"] and confined:
        _limit(resource.RLIMIT_NPROC, settings["processes"] + _SUPERVISORS)
    folders = {Path(name): Path(name).stat().st_mode for name in settings["folders"]}
    gc.freeze()
    while _run_episode(settings) and _wipe(folders):
        pass


def _run_episode(settings: dict[str, Any]) -> bool:
    """Return whether it ended as the host asked."""
    steward_id = os.fork()
    if not steward_id:
        steward.main(settings)
    if settings["confined"] and not settings["has_cgroup"]:
        signal.signal(signal.SIGALRM, lambda *_: _enforce_memory(settings["memory"], steward_id))
        signal.setitimer(signal.ITIMER_REAL, _MEMORY_CHECK_SECONDS, _MEMORY_CHECK_SECONDS)
    ended, status = 0, 0
    while ended != steward_id:
        ended, status = os.waitpid(-1, os.WUNTRACED)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if settings["confined"]:
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.wait()
    if not os.WIFEXITED(status):
        tell_host(exhausted=True)
    return status == 0


def _enforce_memory(limit: int, steward_id: int) -> None:
    """With no cgroup the kernel limits each process alone, so their sum is watched here."""
    jobs = [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) not in (1, steward_id)]  # noqa: PTH208
    if sum(map(_resident_bytes, jobs)) > limit:
        for job in jobs:
            with suppress(ProcessLookupError):
                os.kill(job, signal.SIGKILL)


def _resident_bytes(process: int) -> int:
    # A process whose first thread has exited reports its memory only through another thread.
    with suppress(OSError):
        for thread in Path(f"/proc/{process}/task").iterdir():
            lines = (thread / "status").read_bytes().splitlines()
            sizes = [int(line.split()[1]) for line in lines if line.startswith((b"RssAnon:", b"RssShmem:"))]
            if sizes:
                return 1024 * sum(sizes)
    return 0


def _wipe(folders: dict[Path, int]) -> bool:
    """Return whether the folders are as new. If not, the host starts another sandbox."""
    try:
        for folder, mode in folders.items():
            if folder.stat().st_mode != mode or (hasattr(os, "listxattr") and _has_user_attributes(folder)):
                return False
            for path in folder.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    except (OSError, RecursionError):
        return False
    return True


def _has_user_attributes(folder: Path) -> bool:
    return any(not name.startswith("security.") for name in os.listxattr(folder))


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))
