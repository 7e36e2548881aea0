"""Pulling and building Docker images."""

import hashlib
import logging
import os
import re
import subprocess
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import APIError, ImageNotFound

from toolgym.errors import InfrastructureError
from toolgym_sandboxes.backends.docker.client import address, engine, engine_errors
from toolgym_sandboxes.interface import default_image

logger = logging.getLogger(__name__)

_BASE_ARGUMENT = "TOOLGYM_BASE"
_HEREDOC = re.compile(r"^\s*(?:RUN|COPY|ADD)\b(?:.*\\\n)*.*(?<!<)<<-?[\"']?[A-Za-z_]", re.I | re.M)
_BUILDKIT_SYNTAX = re.compile(
    r"^\s*(?:RUN|COPY|ADD)(?:[\s\\]+--(?:from|chown)=\S+)*[\s\\]+--(?!from=|chown=)"
    r"|\$\{?(?:TARGET|BUILD)(?:PLATFORM|ARCH|OS)\b",
    re.I | re.M,
)
_PROXIES = [
    case(f"{kind}_proxy") for kind in ("http", "https", "ftp", "no", "all") for case in (str, str.upper)
]
_FIRST_WITH_HEREDOCS = 23
_INSTALL = "install the docker command, with buildx"
_HELP_SECONDS = 60
_SHOWN = 600

_building: dict[str, threading.Lock] = {}


def inspect_or_pull(image: str) -> dict[str, Any]:
    client = engine()
    with engine_errors(f"get the image {image}"):
        try:
            found = client.inspect_image(image)
        except ImageNotFound:
            logger.info("Pulling the image %s.", image)
            for event in client.pull(image, stream=True, decode=True):
                if "error" in event:
                    raise InfrastructureError(f"Docker failed to pull {image}: {event['error']}") from None
            found = client.inspect_image(image)
    return dict(found["Config"] or {})


def build(
    dockerfile: Path, context: Path, timeout: float, arguments: Mapping[str, str], target: str | None
) -> str:
    """The tag is a hash of the inputs, so an unchanged folder is not built again."""
    text, name = dockerfile.read_text("utf-8", "replace"), os.path.relpath(dockerfile, context)
    arguments = {_BASE_ARGUMENT: default_image(), **arguments} if _BASE_ARGUMENT in text else dict(arguments)
    digest = hashlib.sha256(repr((text, arguments, target)).encode())
    for path in sorted(path for path in context.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        digest.update(repr((path.relative_to(context).as_posix(), path.stat().st_mode, content)).encode())
    tag = f"toolgym-task:{digest.hexdigest()[:24]}"
    with _building.setdefault(tag, threading.Lock()), engine_errors(f"build {context}"):
        if not engine().images(tag, quiet=True):
            logger.info("Building the image of %s.", context)
            job = _Build(context, name, tag, timeout, arguments, target)
            if _HEREDOC.search(text) or _BUILDKIT_SYNTAX.search(text):
                job.with_buildkit()
            else:
                job.classic()
    return tag


def has_buildkit() -> bool:
    """The SDK cannot drive BuildKit. The docker command can, and since version 23 it needs buildx to."""
    try:
        return "--progress" in _docker_build("--help", timeout=_HELP_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return False


def _docker_build(*words: str, timeout: float, folder: Path | None = None) -> str:
    # Another builder would keep the image to itself.
    environment = {**os.environ, "DOCKER_BUILDKIT": "1", "BUILDX_BUILDER": "", "DOCKER_HOST": address()}
    return subprocess.check_output(
        ["docker", "build", *words],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=timeout,
    )


@dataclass(frozen=True)
class _Build:
    context: Path
    dockerfile: str
    tag: str
    timeout: float
    arguments: Mapping[str, str]
    target: str | None

    def classic(self) -> None:
        """BuildKit accepts more Dockerfiles, so it gets those that fail other than in a command."""
        try:
            fault = self._classic_fault()
        except APIError as error:
            fault = {"message": str(error.explanation)}
        if fault is None:
            return
        if "code" in fault or not has_buildkit():
            hint = "" if "code" in fault else f". If it needs BuildKit, {_INSTALL}"
            raise InfrastructureError(
                f"Docker failed to build {self.context}: {fault['message'].strip()}{hint}"
            )
        self.with_buildkit()

    def with_buildkit(self) -> None:
        if not has_buildkit():
            raise InfrastructureError(f"{self.context / self.dockerfile} needs BuildKit: {_INSTALL}")
        # Empty values keep the command from passing on the user's proxy settings, passwords included.
        arguments = {**dict.fromkeys(_PROXIES, ""), **self.arguments}
        words = ["--progress=plain", f"--tag={self.tag}", f"--file={self.dockerfile}"]
        words += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        words += [f"--target={self.target}"] if self.target else []
        if not engine().networks(names=["bridge"]):  # BuildKit would fail at the first RUN
            words.append("--network=none")
        try:
            _docker_build(*words, ".", timeout=self.timeout, folder=self.context)
        except subprocess.TimeoutExpired:
            raise self._too_slow() from None
        except subprocess.CalledProcessError as error:
            cause = error.output.strip()[-_SHOWN:]
            is_old = int(engine().version()["Version"].partition(".")[0]) < _FIRST_WITH_HEREDOCS
            if is_old and _HEREDOC.search((self.context / self.dockerfile).read_text("utf-8", "replace")):
                cause += "\nBefore Docker 23, a heredoc needs the first line `# syntax=docker/dockerfile:1`."
            raise InfrastructureError(
                f"Docker failed to build {self.context} with BuildKit: {cause}"
            ) from None

    def _classic_fault(self) -> dict[str, Any] | None:
        """It has a `message`, and a `code` if a command failed."""
        deadline = time.monotonic() + self.timeout
        events = engine().build(
            str(self.context),
            dockerfile=self.dockerfile,
            tag=self.tag,
            buildargs=self.arguments,
            target=self.target,
            timeout=self.timeout,
            decode=True,
            rm=True,
            forcerm=True,
            use_config_proxy=False,
        )
        for event in events:
            if "error" in event:
                return {"message": event["error"], **event.get("errorDetail", {})}
            if time.monotonic() > deadline:
                raise self._too_slow()
        return None

    def _too_slow(self) -> InfrastructureError:
        return InfrastructureError(f"building {self.context} took over {self.timeout:g} s")
