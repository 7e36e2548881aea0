"""The Docker engine's client, on this machine or through SSH."""

import functools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.errors import DockerException

from toolgym.errors import InfrastructureError, describe
from toolgym_sandboxes.interface import FilesError

LABEL = "toolgym.sandbox"
_NEVER_STARTED_SECONDS = 600
_REMOVAL_SECONDS = 30
_SSH = (
    "ssh",
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=30",
    "-oServerAliveInterval=15",
    "-oControlPath=none",
)
_FIND_SOCKET = "docker context inspect --format '{{.Endpoints.docker.Host}}'"
_HOLD = "echo ready; cat"  # cat ends when our end of its input closes

_tunnels: dict[tuple[int, str], "_Tunnel"] = {}


def engine() -> Any:
    """Return the low-level client for DOCKER_HOST, or for the default socket."""
    return _connect(os.getpid(), address())


def address() -> str:
    """Return DOCKER_HOST, or for an `ssh://` host the local end of a tunnel to it."""
    if not (host := os.environ.get("DOCKER_HOST", "")).startswith("ssh://"):
        return host
    with engine_errors(f"answer at {host}"):
        return _tunnels.setdefault((os.getpid(), host), _Tunnel(host)).address()


@functools.cache
def _connect(process: int, host: str) -> Any:
    with engine_errors("answer; start an engine, or set DOCKER_HOST"):
        client = docker.from_env(max_pool_size=256, environment={**os.environ, "DOCKER_HOST": host}).api
        # A process that was killed between creating a container and starting it could not remove it.
        for stale in client.containers(all=True, filters={"label": LABEL, "status": "created"}):
            if time.time() - stale["Created"] > _NEVER_STARTED_SECONDS:
                remove(client, stale["Id"])
    return client


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except FilesError:  # the agent's doing, not the engine's
        raise
    except (DockerException, OSError) as error:
        cause = getattr(error, "explanation", None) or describe(error, 200)
        raise InfrastructureError(f"Docker failed to {doing}: {cause}") from error


def remove(client: Any, container: str) -> None:
    try:
        client.remove_container(container, force=True, v=True)
    except (DockerException, OSError):  # the engine is already removing it
        with suppress(DockerException, OSError):
            client.wait(container, timeout=_REMOVAL_SECONDS, condition="removed")


class _Tunnel:
    """A local socket that `ssh` forwards to the engine's. It ends when this process does.

    The SDK's own transport takes an SSH session for each connection, and sshd allows ten by default.
    """

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="toolgym-ssh-")

    def address(self) -> str:
        """Connect, or connect again if the connection was lost."""
        with self._lock:
            local = Path(self._folder.name, "docker.sock")
            if self._process is None or self._process.poll() is not None:
                self._process = self._forward(local)
            return f"unix://{local}"

    def _forward(self, local: Path) -> subprocess.Popen[str]:
        destination = ["--", f"ssh://{self._url.netloc}"]
        if not (remote := self._url.path.rstrip("/")):
            found = subprocess.run(
                [*_SSH, *destination, _FIND_SOCKET], input="", capture_output=True, text=True, check=False
            )
            _, is_socket, remote = found.stdout.strip().rpartition("unix://")
            if not is_socket:
                raise DockerException(f"ssh found no socket there: {(found.stderr or found.stdout).strip()}")
        options = ["-oExitOnForwardFailure=yes", "-oStreamLocalBindUnlink=yes", f"-L{local}:{remote}"]
        with tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                [*_SSH, *options, *destination, _HOLD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # after Ctrl-C, the containers are still to be removed
            )
            if "ready\n" not in (process.stdout or ()):
                process.communicate()
                errors.seek(0)
                raise DockerException(errors.read().strip())
        return process
