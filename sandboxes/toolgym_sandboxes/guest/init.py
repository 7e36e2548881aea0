"""The first process: it forks a supervisor for each episode, and cleans up after it.

As process 1 of its namespace it cannot be killed or stopped from inside, and all else dies with it.
"""

from __future__ import annotations

import gc
import importlib
import math
import os
import resource
import select
import shutil
import signal
import site
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import kernel, supervisor
from .frames import HOST_IN, tell_host
from .job import MAX_DESCRIPTORS

_CHECK_SECONDS = 0.05


def main(settings: dict[str, Any]) -> None:
    confined = settings["confined"]
    if confined and os.getpid() != 1:  # the clean-up kills every process that it can see
        raise RuntimeError("the guest must be the first process of its namespace")
    if packages := settings["packages"]:
        os.environ.update(PYTHONPATH=packages, PATH=f"{packages}/bin:{os.environ.get('PATH', os.defpath)}")
        sys.path.insert(0, packages)
        site.addsitedir(packages)
    for module in settings["preload"]:
        importlib.import_module(module)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_NOFILE, MAX_DESCRIPTORS)
    _limit(resource.RLIMIT_FSIZE, settings["disk"])
    if confined:
        kernel.set_private(True)
        kernel.filter_system_calls(settings["has_network"])
    if not settings["has_cgroup"] and confined:
        _limit(resource.RLIMIT_NPROC, settings["processes"])
    folders = {Path(name): Path(name).stat().st_mode for name in settings["folders"]}
    init = _Init(settings)
    gc.freeze()
    while init.run_episode() and _wipe(folders):
        pass


class _Init:
    """Forks and watches supervisors. Before a hand-over, one sends its deadline here through a pipe."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._supervisor = 0
        self._deadline: float | None = None
        self._timed_out = False
        self._deadlines, self._supervisors_end = os.pipe()
        os.set_blocking(self._deadlines, False)
        self._hang_up = select.poll()
        self._hang_up.register(HOST_IN, 0)
        # A job could flood any signal that has a handler here, so SIGCHLD is blocked and polled.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD])

    def run_episode(self) -> bool:
        """Return whether the worker can serve another episode."""
        self._deadline, self._timed_out = None, False
        self._supervisor = os.fork()
        if not self._supervisor:
            supervisor.main(self._settings, self._supervisors_end)
        status = self._await_supervisor()
        self._kill_all()
        with suppress(ChildProcessError):
            while self._settings["confined"]:
                os.wait()
        if self._handed_over():
            code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + signal.SIGKILL
            tell_host(exit_code=code, limit="time" if self._timed_out else None)
            return True
        if not os.WIFEXITED(status):
            tell_host(exhausted=True)
        return status == 0

    def _await_supervisor(self) -> int:
        next_check = time.monotonic() + _CHECK_SECONDS
        while True:
            ended, status = os.waitpid(-1, os.WUNTRACED | os.WNOHANG)
            if ended == self._supervisor:
                return status
            if time.monotonic() >= next_check:
                self._check()
                next_check = min(time.monotonic() + _CHECK_SECONDS, self._deadline or math.inf)
            if not ended:
                _await_child(max(next_check - time.monotonic(), 0.001))

    def _handed_over(self) -> bool:
        with suppress(BlockingIOError):
            self._deadline = float(os.read(self._deadlines, 64))
        return self._deadline is not None

    def _check(self) -> None:
        handed_over = self._handed_over()
        if self._deadline and (time.monotonic() > self._deadline or self._hang_up.poll(0)):
            self._timed_out = True
            self._kill_all()
        elif self._settings["confined"] and not self._settings["has_cgroup"]:
            _enforce_memory(self._settings["memory"], spared=(1,) if handed_over else (1, self._supervisor))

    def _kill_all(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(-1 if self._settings["confined"] else -self._supervisor, signal.SIGKILL)


def _await_child(seconds: float) -> None:
    if sys.platform == "linux":
        signal.sigtimedwait([signal.SIGCHLD], seconds)
    else:
        time.sleep(min(seconds, 0.005))


def _enforce_memory(limit: int, spared: tuple[int, ...]) -> None:
    """With no cgroup the kernel limits each process alone, so their sum is watched here."""
    jobs = [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) not in spared]  # noqa: PTH208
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
    """Empty the folders. Return false if they cannot be restored, so that the host replaces this worker."""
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
