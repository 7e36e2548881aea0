"""Containers that are pods. Each ends when its connection does, or else at its deadline."""

import functools
import io
import logging
import secrets
import shlex
import tarfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from toolgym.errors import InfrastructureError, InputError
from toolgym_sandboxes.backends.kubernetes import manifests
from toolgym_sandboxes.backends.kubernetes.cluster import Cluster, Stream, cluster_errors
from toolgym_sandboxes.connection import Connection
from toolgym_sandboxes.interface import MIB, Backend, Container, FilesError, Spec

logger = logging.getLogger(__name__)

_COPY_SECONDS = 600
_DYING_SECONDS = 3.0
_KILLED, _NOT_STARTED = 137, 126
# An exec request cannot name a user, and its command is part of a URL. So a script is sent as its input.
_READ_SCRIPT = 'eval "$(head -c "$0")"'
_AS_USER = """home=$(getent passwd {name} | cut -d: -f6)
exec {chroot} --userspec={user} --skip-chdir / env HOME="${{home:-/}}" {command}"""
_FIND_TOOLS = """tar -cf - -T /dev/null >/dev/null && echo fine && PATH=$PATH:/usr/sbin:/sbin &&
chroot --skip-chdir / true 2>/dev/null && command -v chroot"""
_REACH_THE_API = """set -- "$KUBERNETES_SERVICE_HOST" "$KUBERNETES_SERVICE_PORT"
python3 -c 'import socket, sys; socket.create_connection(sys.argv[1:], 1)' "$@" ||
timeout 1 bash -c ': >"/dev/tcp/$0/$1"' "$@" """
_SO = {
    False: "So the model's code is refused all IP sockets, even on loopback.",
    True: "In a task's own image, the model can reach whatever a pod can.",
}

_open_namespaces: dict[tuple[str, bool], bool] = {}
_probing = threading.Lock()


class KubernetesBackend(Backend):
    has_images = is_remote = True

    def __init__(self) -> None:
        self._settings = manifests.Settings.load()
        self._cluster = Cluster(self._settings)
        self._cluster.require_policy()
        self._closed = threading.Event()

    def start(self, spec: Spec) -> Container:
        cluster, name, started = self._cluster, f"toolgym-{secrets.token_hex(8)}", time.monotonic()
        job = manifests.job(name, spec, self._settings)
        try:
            cluster.create(job)
            pod = cluster.running_pod(name, self._closed)
            stream = cluster.stream(pod.metadata.name)
        except BaseException:
            cluster.delete(name)
            raise
        first = pod.status.init_container_statuses
        container = _Pod(
            Connection(stream, functools.partial(cluster.delete, name)),
            folders=["/tmp", "/dev/shm", "/dev/mqueue"],
            image_user=first[0].state.terminated.message if first else "0",
            expires=started + self._settings.deadline_seconds / 2,
            cluster=cluster,
            name=pod.metadata.name,
        )
        try:
            cluster.extend(name, self._settings.deadline_seconds)
            if spec.writable:
                container.find_tools(spec.image)
            container.has_network = spec.network or self._is_open(container, spec)
        except BaseException:
            container.close()
            raise
        return container

    def close(self) -> None:
        self._closed.set()

    def _is_open(self, pod: "_Pod", spec: Spec) -> bool:
        """A cluster accepts a network policy even if nothing in it enforces one, so the first pod tries."""
        with _probing:
            if (key := (self._cluster.namespace, spec.writable)) not in _open_namespaces:
                _open_namespaces[key] = pod.reaches_the_api()
                if _open_namespaces[key]:
                    logger.warning("The cluster does not enforce network policies. %s", _SO[spec.writable])
            return _open_namespaces[key]


@dataclass(kw_only=True)
class _Pod(Container):
    cluster: Cluster
    name: str
    chroot: str = ""

    def execute(
        self, command: Sequence[str], user: str, environment: Mapping[str, str]
    ) -> tuple[Connection, Callable[[], int]]:
        return self._start(f"exec </dev/null; {self._script(command, user, environment)}")

    def connect(self, command: Sequence[str], user: str) -> Connection:
        return self._start(f"exec 2>/dev/null; {self._script(command, user, {})}")[0]

    def upload(self, archive: bytes) -> None:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as entries:
            files = [shlex.quote(f"/{entry.name.lstrip('/')}") for entry in entries if not entry.isdir()]
        clear = f'for path in {" ".join(files)}; do [ -d "$path" ] && rm -rf "$path"; done'
        unpack = f"head -c {len(archive)} | tar -xpmf - --numeric-owner -C /"
        connection, exit_code = self._start(f"{clear}; {unpack}", archive)
        output = b"".join(_chunks(connection))
        if exit_code():
            raise FilesError(output[-300:].decode(errors="replace").strip())

    def download(self, path: str) -> Iterator[bytes]:
        pure = PurePosixPath(path)
        pack = shlex.join(["tar", "-cf", "-", "-C", str(pure.parent), "--", pure.name])
        connection, exit_code = self._start(f"[ -e {shlex.quote(path)} ] && exec {pack} 2>/dev/null")
        yield from _chunks(connection)
        exit_code()  # it raises if the pod died meanwhile

    def require_running(self) -> None:
        if self.connection.has_ended():
            raise InfrastructureError("the task's pod died")

    def find_tools(self, image: str) -> None:
        connection, exit_code = self._start(_FIND_TOOLS)
        output = b"".join(_chunks(connection)).decode(errors="replace")
        exit_code()
        if not output.startswith("fine\n"):
            raise InputError(f"on Kubernetes, {image} needs sh, head and tar: {output.strip():.200}")
        self.chroot = output.removeprefix("fine").strip()

    def reaches_the_api(self) -> bool:
        connection, exit_code = self._start(_REACH_THE_API)
        b"".join(_chunks(connection))
        return not exit_code()

    def _start(self, script: str, data: bytes = b"") -> tuple[Connection, Callable[[], int]]:
        text = script.encode(errors="replace")
        stream = self.cluster.stream(self.name, ["sh", "-c", _READ_SCRIPT, str(len(text))])
        connection = Connection(stream, lambda: None)
        with cluster_errors("reach a pod"), suppress(ConnectionError):  # its status says why it has ended
            connection.send(text + data, time.monotonic() + _COPY_SECONDS)
        return connection, functools.partial(self._exit_code, stream)

    def _script(self, command: Sequence[str], user: str, environment: Mapping[str, str]) -> str:
        words = shlex.join([*(f"{name}={value}" for name, value in environment.items()), *command])
        if user in ("0", "root", "0:0", "root:root"):
            return f"exec env {words}"
        if not self.chroot:
            raise InfrastructureError(f"on Kubernetes, an image needs GNU chroot to run as the user {user}")
        name, chroot = shlex.quote(user.partition(":")[0]), shlex.quote(self.chroot)
        return _AS_USER.format(name=name, chroot=chroot, user=shlex.quote(user), command=words)

    def _exit_code(self, stream: Stream) -> int:
        if stream.status is None:
            raise InfrastructureError("the connection to the task's pod was lost")
        causes = stream.status.get("details", {}).get("causes", ())
        codes = [int(cause["message"]) for cause in causes if cause.get("reason") == "ExitCode"]
        code = 0 if stream.status["status"] == "Success" else [*codes, _NOT_STARTED][0]
        if code == _KILLED or (code and not codes):  # the pod's own end may be heard a moment later
            with suppress(EOFError, OSError):
                self.connection.receive(time.monotonic() + _DYING_SECONDS, MIB)
            self.require_running()
        return code


def _chunks(connection: Connection) -> Iterator[bytes]:
    deadline = time.monotonic() + _COPY_SECONDS
    with closing(connection), cluster_errors("reach a pod"), suppress(EOFError, ConnectionError):
        while True:
            connection.receive(deadline, MIB)
            yield bytes(connection.received)
            connection.received.clear()
