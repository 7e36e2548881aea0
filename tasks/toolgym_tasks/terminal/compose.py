"""Reading a task's Compose file. It can ask for no mount, device, privilege or network of the host's."""

import graphlib
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from toolgym import InputError
from toolgym_tasks.terminal.config import Healthcheck, Pause, Table, User, Variables, read_text, validated

MAIN = "main"  # the agent's container
_VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{(\w+)(?:(:?[-?])([^{}]*))?\}|(\{))")
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(us|ms|s|m|h)")
_UNIT_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NANOSECONDS = 1e9


def _seconds(duration: Any) -> Any:
    if not isinstance(duration, str) or _DURATION.sub("", duration):
        return duration
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION.findall(duration))


def _words(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


def _assignments(given: Any, context: pydantic.ValidationInfo) -> Any:
    """Read `[NAME=value]` or `{NAME: value}`. A name alone takes its value from outside."""
    if isinstance(given, list):
        parts = (str(item).partition("=") for item in given)
        given = {name: value if sign else None for name, sign, value in parts}
    if not isinstance(given, dict) or not context.context:
        return given
    values = {name: context.context(name, None) if value is None else value for name, value in given.items()}
    return {name: str(value).lower() if isinstance(value, bool) else value for name, value in values.items()}


Text = Annotated[str, Field(coerce_numbers_to_str=True)]
HostName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Duration = Annotated[Pause | None, BeforeValidator(_seconds)]
Command = Annotated[list[Text] | None, BeforeValidator(_words)]
Assignments = Annotated[Variables, BeforeValidator(_assignments)]


class _Section(pydantic.BaseModel):
    model_config = Table.model_config

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, section: Any) -> Any:
        """Such as `x-notes` or `privileged: false`."""
        if not isinstance(section, dict):
            return {} if section is None else section
        return {
            key: value
            for key, value in section.items()
            if key in cls.model_fields or not (str(key).startswith("x-") or value in (False, [], {}))
        }


class Build(_Section):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: Assignments = {}
    target: str | None = None


class Check(_Section):
    test: str | list[Text] = []
    interval: Duration = None
    timeout: Duration = None
    start_period: Duration = None
    start_interval: Duration = None
    retries: int | None = None
    disable: bool = False

    def over(self, image: Mapping[str, Any]) -> Healthcheck | None:
        """Fill in what is unset from an image's HEALTHCHECK, and then from Docker's defaults."""
        test = self.test or image.get("Test") or ["NONE"]
        kind, *words = ["CMD-SHELL", test] if isinstance(test, str) else test
        if self.disable or kind == "NONE":
            return None
        return Healthcheck(
            command=" ".join(words) if kind == "CMD-SHELL" else words,
            interval_sec=self.interval or image.get("Interval", 0) / _NANOSECONDS or 30,
            timeout_sec=self.timeout or image.get("Timeout", 0) / _NANOSECONDS or 30,
            start_period_sec=self.start_period or image.get("StartPeriod", 0) / _NANOSECONDS,
            start_interval_sec=self.start_interval or 5,
            retries=self.retries or image.get("Retries") or 3,
        )

    @pydantic.field_validator("test")
    @classmethod
    def _has_a_kind(cls, test: str | list[str]) -> str | list[str]:
        if isinstance(test, list) and test[:1] not in (["CMD"], ["CMD-SHELL"], ["NONE"]):
            raise ValueError("a list begins with CMD, CMD-SHELL or NONE")
        return test


class Dependency(_Section):
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = (
        "service_started"
    )


class Service(_Section):
    image: str | None = None
    build: Build | None = None
    entrypoint: Command = None
    command: Command = None
    environment: Assignments = {}
    working_dir: str | None = None
    user: User = None
    depends_on: dict[str, Dependency] = {}
    healthcheck: Check = Check()
    hostname: HostName | None = None
    container_name: HostName | None = None
    expose: list[Text] = []
    ports: list[Text] = []  # they are not published on the host

    @pydantic.field_validator("build", mode="before")
    @classmethod
    def _from_a_folder(cls, build: Any) -> Any:
        return {"context": build} if isinstance(build, str) else build

    @pydantic.field_validator("depends_on", mode="before")
    @classmethod
    def _from_names(cls, names: Any) -> Any:
        return {str(name): {} for name in names} if isinstance(names, list) else names


class _File(_Section):
    version: Any = None
    name: Any = None
    services: dict[HostName, Service] = {}


def read_services(path: Path, look_up: Callable[[str, str | None], str]) -> dict[str, Service]:
    """Return the services, with `main`, each after those it depends on.

    `look_up(name, default)` gives a variable's value.
    """
    if not path.is_file():
        return {MAIN: Service()}
    if path.with_name(".env").exists():
        raise InputError(f"{path.with_name('.env')} is not supported: put its variables in environment.env")
    try:
        content = _interpolated(YAML(typ="safe").load(read_text(path)), look_up, path)
    except (YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    services = {MAIN: Service(), **validated(_File, content, path, look_up).services}
    _check(services, path)
    try:
        order = graphlib.TopologicalSorter({name: service.depends_on for name, service in services.items()})
        return {name: services[name] for name in order.static_order()}
    except graphlib.CycleError as error:
        raise InputError(f"{path}: depends_on has a cycle: {', '.join(error.args[1])}") from None


def _check(services: Mapping[str, Service], path: Path) -> None:
    listeners: dict[str, str] = {}
    for name, service in services.items():
        place = f"{path}: services.{name}"
        if name != MAIN and not (service.image or service.build):
            raise InputError(f"{place} has neither image nor build")
        if unknown := service.depends_on.keys() - services.keys():
            raise InputError(f"{place} depends on {min(unknown)}, which is no service")
        for port in (text.rpartition(":")[2].removesuffix("/tcp") for text in service.expose + service.ports):
            if listeners.setdefault(port, name) != name:
                raise InputError(f"{place} and {listeners[port]} both use port {port}, and share one network")
        if service.build:
            context = path.parent / service.build.context
            dockerfile, task = context / service.build.dockerfile, path.parent.parent
            if not all(own.resolve().is_relative_to(task) for own in (context, dockerfile)):
                raise InputError(f"{place}.build reaches outside the task's folder")
            if not dockerfile.is_file():
                raise InputError(f"{place}.build: {dockerfile} is missing")


def _interpolated(value: Any, look_up: Callable[[str, str | None], str], path: Path) -> Any:
    def value_of(reference: re.Match[str]) -> str:
        bare, braced, operator, default, unknown = reference.groups()
        if unknown:
            raise InputError(f"{path}: the substitution in {value!r:.60} is not supported")
        if not (name := bare or braced):
            return "$"
        found = look_up(name, default if operator in ("-", ":-") else None)
        return found or (default if operator == ":-" else "")

    if isinstance(value, dict):
        return {key: _interpolated(item, look_up, path) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolated(item, look_up, path) for item in value]
    return _VARIABLE.sub(value_of, value) if isinstance(value, str) else value
