"""A throw-away PostgreSQL server, from installed binaries. It has no TCP port, and ends with this process."""

import atexit
import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil

from toolgym import InfrastructureError, InputError

OWNER = "task_owner"
_ADMIN = "toolgym"
_START_SECONDS = 120.0
_MEMORY_KIB = 2 * 2**20  # of address space, for each of its processes
_PLACES = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql*/bin")
_SETTINGS = {
    "listen_addresses": "",
    "fsync": "off",
    "synchronous_commit": "off",
    "full_page_writes": "off",
    "autovacuum": "off",
    "max_connections": "300",
    "max_wal_size": "128MB",
    "shared_buffers": "64MB",
    "temp_file_limit": "512MB",
    "max_parallel_workers": "0",
    "timezone": "UTC",
    "log_min_messages": "fatal",  # or the log would grow by every query that fails
}
# Standard input closes when our process ends, however it does.
_SUPERVISE = f"""
ulimit -v {_MEMORY_KIB} 2>/dev/null
folder=$1; shift
"$@" </dev/null & server=$!
read -r _
kill -QUIT $server; wait $server; rm -rf "$folder"
"""

_lock = threading.Lock()
_running: dict[int, "_Server"] = {}  # by process id, since a forked child does not own its parent's


def binaries() -> Path | None:
    """The folder of `initdb` and `postgres`: from PATH, or else the newest that is installed."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    folders = [
        folder for place in _PLACES for folder in Path("/").glob(place) if (folder / "initdb").exists()
    ]
    return max(folders, key=lambda folder: (len(str(folder)), str(folder)), default=None)


def server_url() -> str:
    """Start the server, unless it is running."""
    with _lock:
        if not ((server := _running.get(os.getpid())) and server.is_up()):
            if server:
                server.stop()
            server = _running[os.getpid()] = _Server()
            server.start()
        return server.url


class _Server:
    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="toolgym-pg-"))
        self._process: subprocess.Popen[Any] | None = None
        self._pid = os.getpid()
        self.url = f"postgresql://{_ADMIN}@/postgres?host={quote(str(self._folder), safe='')}&port=5432"

    def start(self) -> None:
        if not (found := binaries()):
            raise InputError("engine=postgres needs PostgreSQL's initdb on PATH: apt install postgresql")
        atexit.register(self.stop)
        data, log = self._folder / "data", self._folder / "log"
        user: dict[str, Any] = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self._folder, "nobody")
            user |= {"user": "nobody", "group": 65534, "extra_groups": []}
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        options = ["--username", _ADMIN, "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C.UTF-8"]
        with log.open("wb") as output:
            user |= {"stdout": output, "stderr": output, "start_new_session": True}
            try:
                subprocess.run([found / "initdb", *options, data], check=True, timeout=_START_SECONDS, **user)
                role = f"CREATE ROLE {OWNER} LOGIN".encode()
                subprocess.run(
                    [found / "postgres", "--single", "-D", data, "postgres"], input=role, check=True, **user
                )
                server = [found / "postgres", "-D", data, "-k", self._folder, "-p", "5432", *settings]
                command = ["/bin/sh", "-c", _SUPERVISE, "sh", self._folder, *server]
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, **user)  # type: ignore[arg-type]
            except (OSError, subprocess.SubprocessError) as error:
                raise InfrastructureError(
                    f"PostgreSQL did not start: {log.read_text()[-400:] or error}"
                ) from error
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_up():
            if time.monotonic() > deadline or "FATAL" in log.read_text():
                raise InfrastructureError(f"PostgreSQL did not start: {log.read_text()[-400:]}")
            time.sleep(0.02)

    def is_up(self) -> bool:
        """The lock file's first line is the server's process id, and its last the server's state."""
        with contextlib.suppress(OSError, IndexError, ValueError, psutil.Error):
            lines = (self._folder / "data" / "postmaster.pid").read_text().split()
            return lines[-1] == "ready" and psutil.Process(int(lines[0])).status() != psutil.STATUS_ZOMBIE
        return False

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a forked child may hold the pipe open
                self._process.wait(5)
        shutil.rmtree(self._folder, ignore_errors=True)
