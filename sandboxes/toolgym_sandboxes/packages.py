"""Python packages for a sandbox, gathered in a folder: copies of your installed ones, or else pip's."""

import compileall
import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from toolgym import InfrastructureError, InputError
from toolgym.cache import built_once, cache_home
from toolgym_sandboxes.interface import is_public
from toolgym_sandboxes.sandbox import Sandbox

logger = logging.getLogger(__name__)

_PIP_SECONDS = 900
_ROOTS_CACHE = Path("/var/cache/toolgym")
_DESCRIBE = """
import importlib.metadata, json, platform, sysconfig
installed = {own.metadata["Name"] or "": own.version for own in importlib.metadata.distributions()}
abi = sysconfig.get_config_var("EXT_SUFFIX")
print(json.dumps([platform.python_version(), abi, platform.machine(), installed]))
"""
_SCRIPT = """#!/usr/bin/env python3
import sys
from importlib.metadata import EntryPoint
sys.exit(EntryPoint({0.name!r}, {0.value!r}, {0.group!r}).load()())
"""


@dataclass(frozen=True)
class Interpreter:
    """A sandbox's Python. `abi` is the ending of its compiled modules' names."""

    version: str
    abi: str
    machine: str
    installed: Mapping[str, str]

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Interpreter":
        if (result := sandbox.run_python(_DESCRIBE, timeout=60)).exit_code:
            raise InfrastructureError(
                f"the sandbox's Python cannot list its packages: {result.stderr[-200:]}"
            )
        version, abi, machine, installed = json.loads(result.stdout)
        return cls(version, abi, machine, {canonicalize_name(name): own for name, own in installed.items()})

    @property
    def short_version(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def is_like_ours(self) -> bool:
        return bool(self.abi == sysconfig.get_config_var("EXT_SUFFIX"))

    def needs(self, requirement: Requirement, extra: str = "") -> bool:
        markers = {"python_version": self.short_version, "python_full_version": self.version, "extra": extra}
        return not requirement.marker or requirement.marker.evaluate(markers)

    def lacks(self, requirements: Iterable[Requirement]) -> list[Requirement]:
        def has(wanted: Requirement) -> bool:
            version = self.installed.get(canonicalize_name(wanted.name))
            return version is not None and wanted.specifier.contains(version, prereleases=True)

        return [wanted for wanted in requirements if self.needs(wanted) and not has(wanted)]


def read_requirements(texts: Iterable[str]) -> list[Requirement]:
    try:
        return [Requirement(text) for text in texts]
    except InvalidRequirement as error:
        raise InputError(f"a package is named as for pip, such as numpy>=2: {error}") from None


def gather(requirements: list[Requirement], python: Interpreter) -> Path:
    """Return a folder with the packages, all that they need, and their commands in `bin`. It is cached."""
    own = _installed_here(requirements, python)
    wanted = (
        sorted(map(str, requirements)) if own is None else [(key, own[key].version) for key in sorted(own)]
    )
    home = cache_home().absolute()
    home = home if os.geteuid() or is_public(home) else _ROOTS_CACHE  # root's sandboxes run as nobody
    folder = home / "packages-1" / hashlib.sha256(repr((wanted, python.abi)).encode()).hexdigest()[:24]

    def build(site: Path) -> None:
        if own is None:
            _install(requirements, python, site)
        else:
            _copy(own.values(), site)
        _finish(site, python)

    return built_once(folder, build, "packages")


def _installed_here(
    requirements: list[Requirement], python: Interpreter
) -> dict[str, metadata.Distribution] | None:
    """The distributions that the requirements come to, if all are installed and would run in the sandbox."""
    found: dict[str, metadata.Distribution] = {}
    waiting, seen = [wanted for wanted in requirements if python.needs(wanted)], set(requirements)
    while waiting:
        wanted = waiting.pop()
        own = next(iter(metadata.distributions(name=wanted.name)), None)
        if wanted.url or not own or not wanted.specifier.contains(own.version, prereleases=True):
            return None
        is_editable = '"editable": true' in (own.read_text("direct_url.json") or "")
        is_pure = "-none-any" in (own.read_text("WHEEL") or "")
        takes_it = SpecifierSet(str(own.metadata.json.get("requires_python", ""))).contains(
            python.version, True
        )
        if is_editable or not own.read_text("RECORD") or not (python.is_like_ours or (is_pure and takes_it)):
            return None
        found[canonicalize_name(wanted.name)] = own
        for needed in set(map(Requirement, own.requires or ())) - seen:
            if any(python.needs(needed, extra) for extra in ("", *wanted.extras)):
                seen.add(needed)
                waiting.append(needed)
    return found


def _copy(distributions: Iterable[metadata.Distribution], site: Path) -> None:
    for own in distributions:
        for file in own.files or ():
            if ".." not in file.parts and (source := Path(file.locate())).is_file():
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, site / file)


def _install(requirements: list[Requirement], python: Interpreter, site: Path) -> None:
    """pip reads markers for the Python that runs it, so it leaves out what only the sandbox's needs."""
    _pip_install(requirements, python, site)
    installed = list(metadata.distributions(path=[str(site)]))
    versions: dict[str, str] = {canonicalize_name(own.name): own.version for own in installed}
    needed = {Requirement(text) for own in installed for text in own.requires or ()}
    if lacking := set(replace(python, installed=versions).lacks(needed)) - set(requirements):
        shutil.rmtree(site)
        site.mkdir()
        _install([*requirements, *lacking], python, site)


def _pip_install(requirements: list[Requirement], python: Interpreter, site: Path) -> None:
    names = [re.split(r";\s", str(wanted))[0] for wanted in requirements if python.needs(wanted)]
    logger.info("Installing %s for the sandbox.", ", ".join(names))
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={site}"]
    if not python.is_like_ours:
        systems = ["musllinux_1_2"] if "musl" in python.abi else [f"manylinux_2_{n}" for n in range(17, 29)]
        command += [f"--platform={system}_{python.machine}" for system in (*systems, "manylinux2014")]
        command += [f"--python-version={python.version}", "--only-binary=:all:"]
    try:
        done = subprocess.run([*command, "--", *names], capture_output=True, text=True, timeout=_PIP_SECONDS)
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"pip did not install {', '.join(names)} in {_PIP_SECONDS} s") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"pip cannot install {', '.join(names)} for Python {python.version}: {cause}")


def _finish(site: Path, python: Interpreter) -> None:
    """The folder is read-only in a sandbox, where compiling would be done again for each import."""
    if python.is_like_ours:
        compileall.compile_dir(site, quiet=2)
    (site / "bin").mkdir(exist_ok=True)
    points = (
        own.entry_points.select(group="console_scripts") for own in metadata.distributions(path=[str(site)])
    )
    scripts = {Path(point.name).name: _SCRIPT.format(point) for own in points for point in own}
    for name, script in (scripts | {"python": '#!/bin/sh\nexec python3 "$@"\n'}).items():
        (site / "bin" / name).write_text(script, "utf-8")
    for path in (site, *site.rglob("*")):
        runs = path.is_dir() or path.parent.name == "bin" or path.stat().st_mode & 0o100
        path.chmod(0o755 if runs else 0o644)
