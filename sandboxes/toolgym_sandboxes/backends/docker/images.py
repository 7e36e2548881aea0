"""Pulling and building Docker images."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from docker.errors import ImageNotFound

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
            builder = _with_buildkit if _HEREDOC.search(text) or _BUILDKIT_SYNTAX.search(text) else _classic
            builder(context, name, tag, timeout, arguments, target)
    return tag


def _classic(
    context: Path, name: str, tag: str, timeout: float, arguments: Mapping[str, str], target: str | None
) -> None:
    deadline = time.monotonic() + timeout
    options = {"dockerfile": name, "buildargs": arguments, "target": target, "use_config_proxy": False}
    for event in engine().build(
        str(context), tag=tag, decode=True, timeout=timeout, rm=True, forcerm=True, **options
    ):
        if "error" in event:
            raise InfrastructureError(f"Docker failed to build {context}: {event['error'].strip()}")
        if time.monotonic() > deadline:
            raise InfrastructureError(f"building {context} took over {timeout:g} s")


def _with_buildkit(
    context: Path, name: str, tag: str, timeout: float, arguments: Mapping[str, str], target: str | None
) -> None:
    """The SDK cannot drive BuildKit, so this runs the docker command."""
    if not shutil.which("docker"):
        raise InfrastructureError(f"{context / name} needs BuildKit: install the docker command, with buildx")
    command = ["docker", "build", "--progress=plain", f"--tag={tag}", f"--file={name}"]
    command += [f"--target={target}"] if target else []
    if not engine().networks(names=["bridge"]):  # BuildKit would fail at the first RUN
        command.append("--network=none")
    # Empty values keep the command from passing on the user's proxy settings, passwords included.
    command += [
        f"--build-arg={key}={value}" for key, value in {**dict.fromkeys(_PROXIES, ""), **arguments}.items()
    ]
    # Another builder would keep the image to itself.
    environment = {**os.environ, "DOCKER_BUILDKIT": "1", "BUILDX_BUILDER": "", "DOCKER_HOST": address()}
    try:
        subprocess.run(
            [*command, "."],
            cwd=context,
            env=environment,
            input=b"",
            capture_output=True,
            timeout=timeout,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"building {context} took over {timeout:g} s") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()[-_SHOWN:]
        is_old = int(engine().version()["Version"].partition(".")[0]) < _FIRST_WITH_HEREDOCS
        if is_old and _HEREDOC.search((context / name).read_text("utf-8", "replace")):
            cause += "\nBefore Docker 23, a heredoc needs the first line `# syntax=docker/dockerfile:1`."
        raise InfrastructureError(f"Docker failed to build {context} with BuildKit: {cause}") from None
