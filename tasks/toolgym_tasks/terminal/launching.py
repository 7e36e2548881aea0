"""Starting a Harbor task's containers, with only the access that the user has granted."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from toolgym import InfrastructureError, InputError
from toolgym.errors import require_extra
from toolgym_sandboxes import Result
from toolgym_sandboxes.container import PRINT_INPUT, ContainerSandbox
from toolgym_sandboxes.interface import Backend, Container
from toolgym_tasks.terminal.compose import MAIN, Build, Service, read_services
from toolgym_tasks.terminal.config import Environment, Healthcheck
from toolgym_tasks.terminal.harbor import COMPOSE_FILE, HarborTask, Tests

CHORE_SECONDS = 60
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_LOOPBACK = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_POLL_SECONDS = 0.25
_SHOWN = 300
_LOG, _STATUS = "/dev/shm/.service-log", "/dev/shm/.service-status"
_SERVE = f'("$@"; echo $? >{_STATUS}) >{_LOG} 2>&1 &'
_ENDED = (
    f'[ -s {_STATUS} ] || exit 0; read -r status <{_STATUS}; {{ {PRINT_INPUT}; }} <{_LOG}; exit "$status"'
)
_AWAIT_END = f"until [ -s {_STATUS} ]; do sleep 0.1; done; {_ENDED}"


class NotReadyError(InfrastructureError):
    """A health check, a service or a step's setup failed."""


@dataclass
class Deployment:
    """The container that commands run in, and the Compose services beside it."""

    main: ContainerSandbox
    services: dict[str, ContainerSandbox] = field(default_factory=dict)

    def require_running(self) -> None:
        for sandbox in (self.main, *self.services.values()):
            sandbox.container.require_running()

    def close(self) -> None:
        for sandbox in (*self.services.values(), self.main):
            sandbox.close()


@dataclass(frozen=True)
class Launcher:
    backend_type: type[Backend]
    network: bool | None
    pass_env: frozenset[str]

    def check(self, task: HarborTask) -> None:
        """Refuse a task that needs more access. Its tests would fail, and look like the model's fault."""
        if self.network is None and any(environment.wants_network for environment in task.environments):
            raise InputError(
                f"{task.folder} asks for the network: allow it with network=true, or set network=false"
            )
        for variables in [own.env for own in task.environments] + [step.tests.env for step in task.steps]:
            self.expand(variables)
        services, environment = self._services(task), task.config.environment
        has_image = services[MAIN].image or services[MAIN].build or environment.docker_image
        if not (has_image or (task.folder / "environment/Dockerfile").is_file()):
            raise InputError(f"{task.folder} has neither environment/Dockerfile nor environment.docker_image")
        for server in environment.mcp_servers:
            require_extra("mcp", f"{task.folder}: environment.mcp_servers", ["mcp"])
            self.expand(server.headers)
            host = urlsplit(server.url).hostname if server.url else _LOOPBACK[0]
            if not self.has_network(environment) and host not in (*_LOOPBACK, *_host_names(services)):
                raise InputError(
                    f"{task.folder}: the MCP server {server.name} is at {host}, and needs network=true"
                )

    def has_network(self, environment: Environment) -> bool:
        return bool(self.network) and environment.wants_network is not False

    def withholds_network(self, environment: Environment) -> bool:
        """Whether it would have the network in Harbor, and has none here."""
        return not self.network and environment.wants_network is not False

    def expand(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Replace `${NAME}` and `${NAME:-default}`, reading only the variables in `pass_env`."""
        return {
            name: _HOST_VARIABLE.sub(lambda found: self._look_up(found[1], found[2]), value)
            for name, value in variables.items()
        }

    def for_agent(self, task: HarborTask) -> Deployment:
        return self._deploy(task, task.config.environment)

    def for_tests(self, task: HarborTask, tests: Tests, environment: Environment) -> Deployment:
        if not tests.image:
            return self._deploy(task, environment)
        image = tests.image
        if isinstance(image, Path):
            image = self.backend_type().build(image, environment.build_timeout_sec)
        return Deployment(self._start(image, environment, environment.workdir, self.expand(environment.env)))

    def _look_up(self, name: str, default: str | None) -> str:
        if name in self.pass_env and name in os.environ:
            return os.environ[name]
        if default is None:
            raise InputError(
                f"a task wants your variable {name}: set it, and allow it with pass_env=[{name}]"
            )
        return default

    def _services(self, task: HarborTask) -> dict[str, Service]:
        """They are read anew each time, so that no task holds the values of the user's variables."""
        folder = task.folder / "environment"
        own = {**self.expand(task.config.environment.env), "CONTEXT_DIR": str(folder)}
        return read_services(
            folder / COMPOSE_FILE,
            lambda name, default: own[name] if name in own else self._look_up(name, default),
        )

    def _image(self, task: HarborTask, service: Service) -> str:
        folder, environment = task.folder / "environment", task.config.environment
        if not service.build and (image := service.image or environment.docker_image):
            return image
        build, timeout = service.build or Build(), environment.build_timeout_sec
        context = folder / build.context
        if build == Build(context=build.context):
            return self.backend_type().build(context, timeout)
        return self.backend_type().build_with(
            context / build.dockerfile, context, timeout, build.args, build.target
        )

    def _start(
        self,
        image: str,
        environment: Environment,
        workdir: str | None,
        variables: Mapping[str, str],
        beside: Container | None = None,
    ) -> ContainerSandbox:
        return ContainerSandbox(
            self.backend_type(),
            image=image,
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            disk_mb=environment.storage_mb,
            network=self.has_network(environment),
            workdir=workdir,
            environment=variables,
            beside=beside,
        )

    def _deploy(self, task: HarborTask, environment: Environment) -> Deployment:
        services = self._services(task)
        images = {name: self._image(task, service) for name, service in services.items()}
        workdir = environment.workdir or services[MAIN].working_dir
        main = self._start(
            images[MAIN], environment, workdir, services[MAIN].environment | self.expand(environment.env)
        )
        with _closed_on_error(Deployment(main)) as deployment:
            for folder in ("/logs/agent", "/logs/artifacts", "/solution"):
                main.reset_folder(folder)
            for name, service in services.items():
                if name != MAIN:
                    deployment.services[name] = self._start(
                        images[name], environment, service.working_dir, service.environment, main.container
                    )
            _run_services(deployment, services, task)
            files = task.folder / "environment"
            if files.is_dir() and not any((files / name).exists() for name in ("Dockerfile", COMPOSE_FILE)):
                main.put_folder(working_folder(main), files)
            await_health(main, task.config.environment.healthcheck, f"{task.folder}: environment.healthcheck")
        return deployment


@contextmanager
def _closed_on_error(deployment: Deployment) -> Iterator[Deployment]:
    try:
        yield deployment
    except BaseException:
        deployment.close()
        raise


def _host_names(services: Mapping[str, Service]) -> list[str]:
    names = (
        own for name, service in services.items() for own in (name, service.hostname, service.container_name)
    )
    return [name.lower() for name in names if name]


def _run_services(deployment: Deployment, services: Mapping[str, Service], task: HarborTask) -> None:
    """Like `docker compose up --wait`. The containers share one network, so each name is the loopback."""
    sandboxes = {MAIN: deployment.main, **deployment.services}
    checks: dict[str, Healthcheck | None] = {}

    def wait_for(name: str, script: str = _ENDED) -> None:
        subject, sandbox = f"{task.folder}: the service {name}", sandboxes[name]

        def require_no_crash() -> None:
            ended = sandbox.run(script, timeout=task.config.environment.build_timeout_sec)
            require_success(ended, subject, NotReadyError)

        await_health(
            sandbox, checks.pop(name, None), f"{subject}: its healthcheck", on_failure=require_no_crash
        )
        require_no_crash()

    if has_compose := (task.folder / "environment" / COMPOSE_FILE).is_file():
        added = deployment.main.run(
            'echo 127.0.0.1 "$@" >>/etc/hosts',
            arguments=_host_names(services),
            timeout=CHORE_SECONDS,
            user="0",
        )
        require_success(added, f"{task.folder}: naming the services", NotReadyError)
    for name, service in services.items():
        for other, dependency in service.depends_on.items():
            if dependency.condition == "service_healthy":
                wait_for(other)
            elif dependency.condition == "service_completed_successfully":
                checks.pop(other, None)
                wait_for(other, _AWAIT_END)
        _run_service(sandboxes[name], service, name, task.folder)
        checks[name] = service.healthcheck.over(
            sandboxes[name].container.image_config.get("Healthcheck") or {}
        )
    for name in services if has_compose else ():
        wait_for(name)


def _run_service(sandbox: ContainerSandbox, service: Service, name: str, folder: Path) -> None:
    container = sandbox.container
    container.image_user = service.user or container.image_user
    entrypoint = container.entrypoint if service.entrypoint is None else service.entrypoint
    if name == MAIN and service.command is None and service.entrypoint is None:
        if entrypoint:  # it sets things up, and then runs its arguments
            result = sandbox.run([*entrypoint, "sh", "-c", ":"], timeout=CHORE_SECONDS)
            require_success(result, f"{folder}: the image's ENTRYPOINT")
        return
    command: Sequence[str] | None = service.command
    if command is None and name == MAIN:
        command = ["sh", "-c", "sleep infinity"]  # as in Harbor
    elif command is None and service.entrypoint is None:
        command = container.image_config.get("Cmd")
    if not (words := [*entrypoint, *(command or ())]):
        raise InputError(f"{folder}: the service {name} has no command")
    require_success(
        sandbox.run(_SERVE, arguments=words, timeout=CHORE_SECONDS), f"{folder}: the service {name}"
    )


def await_health(
    sandbox: ContainerSandbox,
    check: Healthcheck | None,
    subject: str,
    user: str | None = None,
    on_failure: Callable[[], None] = lambda: None,
) -> None:
    """Failures count on the check's own schedule. It also runs in between, so that no episode idles."""
    if check is None:
        return
    due, failures = time.monotonic(), 0
    grace_ends = due + check.start_period_sec
    while True:
        began = time.monotonic()
        if not (result := sandbox.run(check.command, timeout=check.timeout_sec, user=user)).exit_code:
            return
        on_failure()
        if began >= due:
            failures += (counts := began >= grace_ends)
            due = time.monotonic() + (check.interval_sec if counts else check.start_interval_sec)
        if failures >= max(check.retries, 1):
            require_success(result, subject, NotReadyError)
        time.sleep(_POLL_SECONDS)


def working_folder(sandbox: ContainerSandbox) -> str:
    return require_success(
        sandbox.run("pwd", timeout=CHORE_SECONDS), "finding the working folder", NotReadyError
    )


def require_success(result: Result, subject: str, error: type[Exception] = InputError) -> str:
    """Return a command's output."""
    if result.exit_code:
        how = (
            f"went over the {result.limit} limit"
            if result.limit
            else f"failed with status {result.exit_code}"
        )
        raise error(f"{subject} {how}: {result.stdout.strip()[-_SHOWN:]}")
    return result.stdout.strip()
