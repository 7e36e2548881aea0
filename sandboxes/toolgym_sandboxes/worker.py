"""A container whose Python stays running, and serves one episode after another. `guest/` is its inside."""

import functools
import importlib.resources
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolgym import InfrastructureError
from toolgym.arguments import Count, checked
from toolgym_sandboxes.guest.frames import framed
from toolgym_sandboxes.interface import MIB, PACKAGES, Backend, Spec, default_image

_NOBODY = 65534
_SUPERVISORS = 2  # the init process and the supervisor come on top of the user's limits
_SUPERVISORS_MB = 64
_SHARED_MEMORY_MB = 8
_GRACE_SECONDS = 60.0  # added to each job's timeout, in case the machine is busy
_ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # the same code gets the same verdict
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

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
# Solutions import these so often that a job would otherwise spend most of its time on them.
_COMMON_MODULES = "bisect collections dataclasses heapq itertools math random re string"


@checked
@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one sandbox may use. Threads count as processes.

    `output_mb` applies separately to a command's stdout, its stderr, and a file that `get` reads.
    """

    memory_mb: Count = 1024
    processes: Count = 64
    disk_mb: Count = 128
    output_mb: Count = 16


class Worker:
    """Sends requests to the guest, and reads its replies, which are lines of JSON."""

    def __init__(
        self, backend: Backend, image: str | None, limits: Limits, packages: Iterable[str], site: Path | None
    ) -> None:
        """`packages` are ours, and are sent as source. `site` has others', which an image holds already."""
        spec = Spec(
            image=image or default_image(),
            command=("python3", "-s", "-c", _BOOTSTRAP),
            user=_NOBODY,
            memory_mb=limits.memory_mb + limits.disk_mb + _SUPERVISORS_MB,  # a tmpfs counts as memory
            shared_memory_mb=_SHARED_MEMORY_MB,
            disk_mb=limits.disk_mb,
            processes=limits.processes + _SUPERVISORS,
            environment=_ENVIRONMENT,
            workdir="/tmp",
            packages=None if backend.has_images else site,
        )
        self.container = backend.start(spec)
        self._connection = self.container.connection
        self._stray_output = ""
        self._cleaning_since: float | None = None
        self._standing_by: str | None = None  # the module whose `main` is waiting for a hand-over
        self._handed_to: str | None = None
        self._max_line = 16 * limits.output_mb * MIB  # two streams, each escaped to six times its size
        own = {name: source for package in packages for name, source in _sources(package).items()}
        settings = {
            "confined": self.container.confined,
            "has_cgroup": self.container.has_cgroup,
            "has_network": self.container.has_network,
            "folders": list(self.container.folders),
            "memory": limits.memory_mb * MIB,
            "disk": limits.disk_mb * MIB,
            "output": limits.output_mb * MIB,
            "processes": spec.processes,
            "packages": site and (PACKAGES if self.container.confined else str(site)),
            "preload": [*_COMMON_MODULES.split(), *own],
        }
        self._exchange(json.dumps([{**_sources(_GUEST), **own}, settings]).encode() + b"\n", 0)

    @property
    def alive(self) -> bool:
        return self._connection.close.alive

    def ask(self, verb: str, data: bytes = b"", **request: Any) -> dict[str, Any]:
        self._cancel_stand_by()
        return self._exchange(_request(verb, **request) + framed(data), request.get("timeout", 0))

    def hand_over(self, module: str, data: bytes, timeout: float) -> dict[str, Any]:
        if self._standing_by != module:
            self._cancel_stand_by()
        preparation = b"" if self._standing_by else _request("stand_by", module=module)
        self._standing_by, self._handed_to = None, module
        return self._exchange(preparation + _request("hand_over", timeout=timeout) + framed(data), timeout)

    def listen(self, timeout: float) -> dict[str, Any]:
        return self._exchange(b"", timeout)

    def start_cleaning(self) -> None:
        """End the episode without waiting. After a hand-over, prepare the same module for the next one."""
        request = _request("stand_by", module=self._handed_to) if self._handed_to else _request("close")
        with suppress(OSError):
            self._connection.send(request, time.monotonic() + _GRACE_SECONDS)
        self._standing_by, self._handed_to, self._cleaning_since = self._handed_to, None, time.monotonic()

    def await_clean(self, patience: float = _GRACE_SECONDS) -> bool:
        """Wait until `patience` seconds after the episode's end. Close a worker that died or is stuck."""
        try:
            while self._cleaning_since is not None:
                if "ready" in self._next_message(self._cleaning_since + patience):
                    self._cleaning_since = None
        except (EOFError, OSError, InfrastructureError) as error:
            if (
                not isinstance(error, TimeoutError)
                or time.monotonic() > (self._cleaning_since or 0) + _GRACE_SECONDS
            ):
                self.close()
        return self._cleaning_since is None

    def is_spent(self) -> bool:
        """Whether an idle worker has died, or is too near its deadline for another episode."""
        return time.monotonic() > self.container.expires or self._connection.has_ended()

    def close(self) -> None:
        self.container.close()

    def _cancel_stand_by(self) -> None:
        if self._standing_by:
            self.start_cleaning()
            if not self.await_clean():
                raise InfrastructureError("the sandbox died")

    def _exchange(self, request: bytes, timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout + _GRACE_SECONDS
        try:
            with suppress(ConnectionError):  # if it has died, its output may say why
                if request:
                    self._connection.send(request, deadline)
            reply = self._next_message(deadline)
            if "failed" in reply:
                raise InfrastructureError(f"the sandbox failed: {reply['failed']}")
        except (EOFError, OSError) as error:
            self.close()
            fault = "stopped answering" if isinstance(error, TimeoutError) else "died"
            cause = f": {self._stray_output}" if self._stray_output else ""
            raise InfrastructureError(f"the sandbox {fault}{cause}") from error
        except BaseException:  # after Ctrl-C, say, a late reply must not reach the next caller
            self.close()
            raise
        return reply

    def _next_message(self, deadline: float) -> dict[str, Any]:
        received, searched = self._connection.received, 0
        while True:
            while (end := received.find(b"\n", searched)) < 0:
                searched = len(received)
                self._connection.receive(deadline, self._max_line)
            line, searched = bytes(received[:end]), 0
            del received[: end + 1]
            if line.startswith(b"{"):
                with suppress(ValueError):
                    return dict(json.loads(line))
            self._stray_output = line[-300:].decode(errors="replace").strip() or self._stray_output


def _request(verb: str, **arguments: Any) -> bytes:
    return framed(json.dumps({"verb": verb, **arguments}).encode())


@functools.cache
def _sources(package: str) -> dict[str, str]:
    """Return each module's source. `__init__` files are left empty, since the sandbox lacks their imports."""
    parts = package.split(".")
    parents = {".".join(parts[:depth]): "" for depth in range(1, len(parts) + 1)}
    files = (file for file in importlib.resources.files(package).iterdir() if file.name.endswith(".py"))
    modules = {
        f"{package}.{file.name[:-3]}": file.read_text("utf-8") for file in files if file.name != "__init__.py"
    }
    return parents | modules
