"""A warm, confined Python that serves one episode after another."""

import functools
import importlib.resources
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolgym import InfrastructureError
from toolgym_sandboxes.connection import Connection
from toolgym_sandboxes.limits import MIB, Limits

NOBODY = 65534
SUPERVISORS = 2
SHARED_MEMORY_MB = 8
GRACE_SECONDS = 60.0  # beyond a job's own timeout, for a machine that is busy

_GUEST = "toolgym_sandboxes.guest"
# Reads the sources that the host sends, and imports them from memory.
_BOOTSTRAP = """
import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.machinery, json
sources, settings = json.loads(sys.stdin.buffer.readline())
class Finder:
    def find_spec(name, path=None, target=None):
        if name in sources:
            return importlib.machinery.ModuleSpec(name, Finder, is_package=not sources[name])
    def create_module(spec):
        pass
    def exec_module(module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Finder)
from toolgym_sandboxes.guest.init import main
main(settings)
"""
GUEST_ARGUMENTS = ("-s", "-c", _BOOTSTRAP)
# Solutions import these so often that a job would otherwise spend most of its time on them.
_COMMON_MODULES = (
    "bisect",
    "collections",
    "dataclasses",
    "heapq",
    "itertools",
    "math",
    "random",
    "re",
    "string",
)


@dataclass(frozen=True)
class Launch:
    """A started guest. `folders` are those that it can write to, which are emptied after each episode."""

    connection: Connection
    folders: list[str]
    confined: bool = True
    has_cgroup: bool = False


class Worker:
    def __init__(self, launch: Launch, limits: Limits, packages: Iterable[str]) -> None:
        self._connection = launch.connection
        self._buffer = bytearray()
        self._noise = ""
        self._cleaning_since: float | None = None
        self._standing_by: str | None = None
        self._handed_to: str | None = None
        self._max_line = 16 * limits.output_mb * MIB  # two streams, each escaped to six times its size
        own = {name: source for package in packages for name, source in _sources(package).items()}
        settings = {
            "confined": launch.confined,
            "has_cgroup": launch.has_cgroup,
            "folders": launch.folders,
            "memory": limits.memory_mb * MIB,
            "disk": limits.disk_mb * MIB,
            "output": limits.output_mb * MIB,
            "processes": limits.processes + SUPERVISORS,
            "preload": [*_COMMON_MODULES, *own],
        }
        self._exchange(json.dumps([{**_sources(_GUEST), **own}, settings]).encode() + b"\n", 0)

    @property
    def alive(self) -> bool:
        return self._connection.close.alive

    def ask(self, verb: str, data: bytes = b"", **request: Any) -> dict[str, Any]:
        self._stand_down()
        return self._exchange(_request(verb, **request) + _framed(data), request.get("timeout", 0))

    def hand_over(self, module: str, data: bytes, timeout: float) -> dict[str, Any]:
        if self._standing_by != module:
            self._stand_down()
        preparation = b"" if self._standing_by else _request("stand_by", module=module)
        self._standing_by, self._handed_to = None, module
        return self._exchange(preparation + _request("hand_over", timeout=timeout) + _framed(data), timeout)

    def listen(self, timeout: float) -> dict[str, Any]:
        return self._exchange(b"", timeout)

    def start_cleaning(self) -> None:
        """End the episode, without waiting. One that was handed over ends by itself; the next prepares."""
        request = _request("stand_by", module=self._handed_to) if self._handed_to else _request("close")
        with suppress(OSError):
            self._connection.send(request, time.monotonic() + GRACE_SECONDS)
        self._standing_by, self._handed_to, self._cleaning_since = self._handed_to, None, time.monotonic()

    def await_clean(self, patience: float = GRACE_SECONDS) -> bool:
        """Return whether it is clean within `patience` of its episode's end. If never, close it."""
        try:
            while self._cleaning_since is not None:
                if "ready" in self._next_message(self._cleaning_since + patience):
                    self._cleaning_since = None
        except (EOFError, OSError, InfrastructureError) as error:
            if (
                not isinstance(error, TimeoutError)
                or time.monotonic() > (self._cleaning_since or 0) + GRACE_SECONDS
            ):
                self.close()
        return self._cleaning_since is None

    def close(self) -> None:
        self._connection.close()

    def _stand_down(self) -> None:
        if self._standing_by:
            self.start_cleaning()
            if not self.await_clean():
                raise InfrastructureError("the sandbox died")

    def _exchange(self, request: bytes, timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout + GRACE_SECONDS
        try:
            with suppress(ConnectionError):  # its last words may still say why
                if request:
                    self._connection.send(request, deadline)
            reply = self._next_message(deadline)
            if "failed" in reply:
                raise InfrastructureError(f"the sandbox failed: {reply['failed']}")
        except (EOFError, OSError) as error:
            self.close()
            fault = "stopped answering" if isinstance(error, TimeoutError) else "died"
            raise InfrastructureError(
                f"the sandbox {fault}{': ' if self._noise else ''}{self._noise}"
            ) from error
        except BaseException:  # after Ctrl-C, say, a late reply must not reach the next caller
            self.close()
            raise
        return reply

    def _next_message(self, deadline: float) -> dict[str, Any]:
        searched = 0
        while True:
            while (end := self._buffer.find(b"\n", searched)) < 0:
                if (searched := len(self._buffer)) > self._max_line:
                    raise InfrastructureError("the sandbox sent a reply that is over its limit")
                self._buffer += self._connection.receive(deadline)
            line, searched = bytes(self._buffer[:end]), 0
            del self._buffer[: end + 1]
            if line.startswith(b"{"):
                with suppress(ValueError):
                    return dict(json.loads(line))
            self._noise = line[-300:].decode(errors="replace").strip() or self._noise


def _request(verb: str, **arguments: Any) -> bytes:
    return _framed(json.dumps({"verb": verb, **arguments}).encode())


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8) + data


@functools.cache
def _sources(package: str) -> dict[str, str]:
    """The package's modules. It and its parents are empty there, since their own imports would be missing."""
    parts = package.split(".")
    parents = {".".join(parts[:depth]): "" for depth in range(1, len(parts) + 1)}
    files = (file for file in importlib.resources.files(package).iterdir() if file.name.endswith(".py"))
    modules = {
        f"{package}.{file.name[:-3]}": file.read_text("utf-8") for file in files if file.name != "__init__.py"
    }
    return parents | modules
