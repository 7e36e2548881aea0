"""The backends that need no daemon: bubblewrap, and no confinement at all."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolgym import InfrastructureError
from toolgym_sandboxes.connection import Connection
from toolgym_sandboxes.interface import MIB, PACKAGES, Backend, Container, Spec, is_public

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_PATH = "/usr/local/bin:/usr/bin:/bin"
_EXIT_SECONDS = 10


class BubblewrapBackend(Backend):
    def start(self, spec: Spec) -> Container:
        bubblewrap = shutil.which("bwrap")
        if sys.platform != "linux" or bubblewrap is None:
            raise InfrastructureError(
                "it needs Linux and bubblewrap (`apt install bubblewrap`, or `dnf install`)"
            )
        as_root = os.geteuid() == 0
        python, python_files = _python(as_root)
        command = [bubblewrap, "--unshare-all", "--unshare-user", "--disable-userns"]
        command += ["--as-pid-1", "--new-session", "--hostname", "sandbox"]
        command += ["--uid", str(spec.user), "--gid", str(spec.user), "--proc", "/proc", "--dev", "/dev"]
        command += ["--size", str(spec.shared_memory_mb * MIB), "--tmpfs", "/dev/shm"]
        command += ["--size", str(spec.disk_mb * MIB), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        for path in (*_SYSTEM, *python_files):
            command += ["--ro-bind-try", path, path]
        command += ["--ro-bind", str(spec.packages), PACKAGES] if spec.packages else []
        command += ["--remount-ro", "/dev/pts", "--remount-ro", "/dev", "--remount-ro", "/"]
        # Started by root, it would keep root's access to files and ignore the limit on processes.
        user: dict[str, Any] = {"user": spec.user, "group": spec.user, "extra_groups": []} if as_root else {}
        environment = {**spec.environment, "PATH": f"{python.parent}:{_PATH}"}
        connection = spawn([*command, str(python), *spec.command[1:]], env=environment, cwd="/", **user)
        return Container(connection, folders=["/tmp", "/dev/shm"])


class UnconfinedBackend(Backend):
    def start(self, spec: Spec) -> Container:
        home = tempfile.TemporaryDirectory(prefix="toolgym-", ignore_cleanup_errors=True)
        environment = {
            **spec.environment,
            "HOME": home.name,
            "PATH": f"{Path(sys.executable).parent}:{_PATH}",
        }
        connection = spawn([sys.executable, *spec.command[1:]], home.cleanup, env=environment, cwd=home.name)
        return Container(connection, folders=[home.name], confined=False)


def _python(as_root: bool) -> tuple[Path, list[str]]:
    """Return the base Python and its files to mount, or the system's if the sandbox cannot read those."""
    prefix = Path(sys.base_prefix).resolve()
    own = prefix / "bin" / f"python{sys.version_info.major}.{sys.version_info.minor}"
    reachable = not as_root or is_public(prefix)
    if own.exists() and reachable and not prefix.is_relative_to("/tmp"):
        # Only the interpreter's own files: its prefix may be a home folder.
        libraries = [
            *prefix.glob(f"lib*/{own.name}"),
            *([] if prefix == Path("/usr") else prefix.glob("lib/*.so*")),
        ]
        files = [*own.parent.glob("python*"), *libraries]
        return own, [str(path) for path in files if not path.is_relative_to("/usr")]
    if system := shutil.which("python3", path=_PATH):
        return Path(system), []
    raise InfrastructureError("it needs a python3 in /usr/bin, as this Python is out of its user's reach")


def spawn(command: list[str], clean_up: Callable[[], None] = lambda: None, **options: Any) -> Connection:
    """Start a child process with `Popen`'s options. `clean_up` is called after it has exited."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            # In its own session, so that Ctrl-C reaches only this process, which then closes it.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        except OSError as error:
            ours.close()
            raise InfrastructureError(f"cannot start {command[0]}: {error}") from error

    def await_exit() -> None:
        try:
            process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        clean_up()

    return Connection(ours, await_exit)
