"""Docker's containers, which cannot outlive this process."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tenacity
from docker.errors import APIError

from toolgym.errors import InfrastructureError
from toolgym_sandboxes.backends.docker import images
from toolgym_sandboxes.backends.docker.client import LABEL, engine, engine_errors, remove
from toolgym_sandboxes.connection import Connection
from toolgym_sandboxes.interface import MIB, Backend, Container, FilesError, Spec

_HEADER = 8
_CPU_PERIOD = 100_000
_EXIT_CODE_SECONDS = 20


class DockerBackend(Backend):
    has_images = True

    def __init__(self) -> None:
        engine()  # so that a missing engine is reported before the first episode

    def start(self, spec: Spec) -> Container:
        return _start(spec, "default" if spec.network else "none")

    def build(self, context: Path, timeout: float) -> str:
        return self.build_with(context / "Dockerfile", context, timeout, {}, None)

    def build_with(
        self,
        dockerfile: Path,
        context: Path,
        timeout: float,
        arguments: Mapping[str, str],
        target: str | None,
    ) -> str:
        return images.build(dockerfile, context, timeout, arguments, target)


@dataclass(kw_only=True)
class _DockerContainer(Container):
    id: str

    def execute(
        self, command: Sequence[str], user: str, environment: Mapping[str, str]
    ) -> tuple[Connection, Callable[[], int]]:
        with engine_errors("reach the task's container"):
            process = engine().exec_create(self.id, command, user=user, environment=dict(environment))["Id"]
            return _connection(engine().exec_start(process, socket=True)), lambda: _exit_code(process)

    def upload(self, archive: bytes) -> None:
        with engine_errors("copy files into the task's container"):
            try:
                engine().put_archive(self.id, "/", archive)
            except APIError as error:
                self.require_running()
                raise FilesError(error.explanation) from error

    def download(self, path: str) -> Iterator[bytes]:
        with engine_errors("copy files out of the task's container"):
            try:
                chunks, _ = engine().get_archive(self.id, path, chunk_size=MIB)
            except APIError:
                self.require_running()
            else:
                yield from chunks

    def require_running(self) -> None:
        with engine_errors("reach the task's container"):
            if not engine().inspect_container(self.id)["State"]["Running"]:
                raise InfrastructureError("the task's container died")

    def connect(self, command: Sequence[str], user: str) -> Connection:
        with engine_errors("reach the task's container"):
            process = engine().exec_create(self.id, command, user=user, stdin=True, stderr=False)["Id"]
            return _connection(engine().exec_start(process, socket=True))

    def start_beside(self, spec: Spec) -> Container:
        return _start(spec, f"container:{self.id}")


def _start(spec: Spec, network_mode: str) -> Container:
    image, client = images.inspect_or_pull(spec.image), engine()
    with engine_errors(f"start a container of {spec.image}"):
        container = client.create_container(
            spec.image,
            entrypoint=list(spec.command),
            user=f"{spec.user}:{spec.user}",
            working_dir=spec.workdir or image.get("WorkingDir") or "/",
            environment=dict(spec.environment),
            hostname=None if spec.writable else "sandbox",
            stdin_open=True,
            host_config=client.create_host_config(network_mode=network_mode, **_host_settings(spec)),
            labels={LABEL: str(os.getpid())},
            healthcheck={"test": ["NONE"]},
            use_config_proxy=False,  # it would copy the user's proxy settings, passwords included
        )["Id"]
        try:
            stream = client.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            connection = _connection(stream, functools.partial(remove, client, container))
            client.start(container)
        except BaseException:
            remove(client, container)
            raise
    return _DockerContainer(
        connection,
        folders=["/tmp", "/dev/shm", "/dev/mqueue"],
        has_cgroup=True,
        image_user=image.get("User") or "0",
        entrypoint=image.get("Entrypoint") or [],
        image_config=image,
        id=container,
    )


def _host_settings(spec: Spec) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "auto_remove": True,
        "init": False,
        "log_config": {"type": "none"},
        "mem_limit": spec.memory_mb * MIB,
        "memswap_limit": spec.memory_mb * MIB,
        "shm_size": spec.shared_memory_mb * MIB,
        "pids_limit": spec.processes,
    }
    if spec.cpus:
        settings |= {"cpu_period": _CPU_PERIOD, "cpu_quota": round(spec.cpus * _CPU_PERIOD)}
    if spec.writable:
        return settings | {
            "cap_drop": ["NET_RAW", "MKNOD", "AUDIT_WRITE", "SETFCAP"],
            "ulimits": [{"Name": "fsize", "Soft": spec.disk_mb * MIB, "Hard": spec.disk_mb * MIB}],
        }
    return settings | {
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "tmpfs": {"/tmp": f"rw,exec,nosuid,size={spec.disk_mb}m,uid={spec.user},gid={spec.user}"},
    }


class _NoExitCodeError(InfrastructureError):
    """The engine records an exit code a moment after the output ends."""


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_NoExitCodeError),
    wait=tenacity.wait_fixed(0.01),
    stop=tenacity.stop_after_delay(_EXIT_CODE_SECONDS),
    reraise=True,
)
def _exit_code(process: str) -> int:
    with engine_errors("reach the task's container"):
        if (code := engine().exec_inspect(process)["ExitCode"]) is None:
            raise _NoExitCodeError("Docker did not say how a command ended")
    return int(code)


def _connection(stream: Any, clean_up: Callable[[], None] = lambda: None) -> Connection:
    """Wrap the raw socket of an attach or exec request."""

    def close() -> None:
        stream._response.close()
        clean_up()

    return Connection(getattr(stream, "_sock", stream), close, Demultiplexer())


class Demultiplexer:
    """Docker sends output in frames, each with a header whose last four bytes give its length."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def __call__(self, data: bytes) -> bytes:
        self._pending += data
        output = bytearray()
        while len(self._pending) >= (end := _HEADER + int.from_bytes(self._pending[4:_HEADER])):
            output += self._pending[_HEADER:end]
            del self._pending[:end]
        return bytes(output)
