"""What a backend implements, and how one is found by name. Nothing outside `backends/` knows a runtime."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolgym.errors import InputError
from toolgym.lookup import load_entry_point
from toolgym_sandboxes.connection import Connection

MIB = 2**20
PACKAGES = "/opt/packages"


class FilesError(OSError):
    """The container is running, but its files are too large to copy out, or block those being copied in."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The container to start. Its first process, `command`, exits when its standard input closes.

    Attributes:
        user: The user and group id of the first process.
        writable: If false, only an empty `/tmp` and `/dev/shm` can be written, and no process has or can gain
            privileges. If true, the image can be written, and commands may run as its users, including root.
        disk_mb: The size of `/tmp` or, if `writable`, of any one file. Most runtimes cannot limit the total.
        workdir: By default, the image's.
        packages: A folder to show, read-only, at `PACKAGES`. Only a backend without images is given one.
    """

    image: str
    command: Sequence[str]
    user: int
    memory_mb: int
    shared_memory_mb: int
    disk_mb: int
    processes: int
    environment: Mapping[str, str]
    workdir: str | None = None
    cpus: float | None = None
    network: bool = False
    writable: bool = False
    packages: Path | None = None


@dataclass
class Container:
    """A running `Spec`. Only writable containers need the methods that are not implemented here.

    Attributes:
        connection: To the first process. Closing it removes the container.
        folders: Those that a container which is not `writable` can still write. Each episode empties them.
        confined: Whether it is isolated, with `command` as process 1. If not, the user is warned.
        has_cgroup: Whether the backend enforces the limits on memory and processes. If not, the worker does.
        has_network: Whether it can reach a network. If so, a worker refuses its jobs any IP socket.
        image_user: The image's `USER`.
        entrypoint: The image's `ENTRYPOINT`, which has not been run.
        expires: The `time.monotonic()` after which no new episode should begin in it.
        image_config: The image's OCI configuration, for a service's `Cmd` and `Healthcheck`.
    """

    connection: Connection
    folders: Sequence[str] = ()
    confined: bool = True
    has_cgroup: bool = False
    has_network: bool = field(default=False, kw_only=True)
    image_user: str = "0"
    entrypoint: Sequence[str] = ()
    expires: float = math.inf
    image_config: Mapping[str, Any] = field(default_factory=dict)

    def close(self) -> None:
        self.connection.close()

    def execute(
        self, command: Sequence[str], user: str, environment: Mapping[str, str]
    ) -> tuple[Connection, Callable[[], int]]:
        """Start a process in the working folder. Return its output, and a function to get its exit code."""
        raise NotImplementedError

    def upload(self, archive: bytes) -> None:
        """Unpack a tar archive at `/`, as root. An entry replaces a path of another type, even a folder."""
        raise NotImplementedError

    def download(self, path: str) -> Iterator[bytes]:
        """Yield a tar archive of `path` in chunks, or nothing if there is no such path."""
        raise NotImplementedError

    def require_running(self) -> None:
        """Raise `InfrastructureError` if the container has died."""
        raise NotImplementedError

    def connect(self, command: Sequence[str], user: str) -> Connection:
        """Start a process in the working folder. The connection is its standard input and its output."""
        raise InputError("this sandbox cannot talk to a process in a container, as an MCP server needs")

    def start_beside(self, spec: Spec) -> "Container":
        """Start a container that shares this one's network and `/etc/hosts`, and nothing else."""
        raise InputError("this sandbox cannot start one container beside another, as Compose services need")


class Backend(ABC):
    """Starts containers, from any thread. It raises `InfrastructureError` if its runtime is missing or fails.

    A backend without `has_images` ignores `Spec.image`. It serves only `SandboxPool`, whose specs are never
    `writable`, and whose commands begin with `python3`.
    One that `is_remote` uses none of this machine's cores.
    """

    has_images = is_remote = False

    @abstractmethod
    def start(self, spec: Spec) -> Container: ...

    def build(self, context: Path, timeout: float) -> str:
        """Build the Dockerfile in the folder `context`, and return the image's name."""
        raise InputError(f"{type(self).__name__} cannot build {context}: give the task a docker_image")

    def build_with(
        self,
        dockerfile: Path,
        context: Path,
        timeout: float,
        arguments: Mapping[str, str],
        target: str | None,
    ) -> str:
        """Like `build`, with any Dockerfile, values for its `ARG`s, and the stage to stop at."""
        raise InputError(f"{type(self).__name__} cannot build {dockerfile}: give the service an image")

    def close(self) -> None:  # noqa: B027  most starts are too short to need it
        """Make the calls of `start` that are still waiting give up."""


def is_public(folder: Path) -> bool:
    """Whether any user can reach it, as far as it exists."""
    return all(own.stat().st_mode & 0o001 for own in (folder, *folder.parents) if own.exists())


def default_image() -> str:
    return os.environ.get("TOOLGYM_SANDBOX_IMAGE") or "python:3.12-slim"


@functools.cache
def find_backend(name: str, *, needs_images: bool = False) -> type[Backend]:
    """Return the class that an entry point or a `module:attr` names."""
    if name == "auto":  # only a pool chooses for itself
        raise InputError("name a sandbox such as docker, not auto")
    found: type[Backend] = load_entry_point("sandbox", "toolgym.sandboxes", name, Backend, also=["auto"])
    if needs_images and not found.has_images:
        raise InputError(f"an image needs a sandbox such as docker, not {name}")
    return found
