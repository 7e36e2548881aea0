"""Reading Harbor task folders."""

import logging
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from toolgym import InputError, Task
from toolgym.data.sources import Rows
from toolgym.data.task import unless_bad
from toolgym_tasks.terminal.config import Config, Environment, Healthcheck, StepTable, read_text, validated

logger = logging.getLogger(__name__)

COMPOSE_FILE = "docker-compose.yaml"
_CANARY = re.compile(r"\A(?:\s*(?:<!--|#)[^\n]*canary[^\n]*(?:\n|\Z))+", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Tests:
    """How a step is graded.

    Attributes:
        folders: Copied to `/tests`, each over the one before. There are none if the image has the tests.
        environment: That of the separate container in which they run. None means the agent's container.
        image: The separate container's image, or the folder that builds it. None means the task's own.
        artifacts: The paths that a separate container receives.
    """

    folders: list[Path]
    timeout_sec: float
    user: str | None
    env: Mapping[str, str]
    environment: Environment | None
    image: str | Path | None
    artifacts: list[str]


@dataclass(frozen=True, kw_only=True)
class Step:
    """An instruction with its tests, and with the task's settings filled in. Most tasks have one, unnamed."""

    name: str
    instruction: str
    user: str | None
    timeout_sec: float | None
    workdir: Path | None
    healthcheck: Healthcheck | None
    solution: Path
    tests: Tests
    min_rewards: Mapping[str, float]


@dataclass(frozen=True)
class HarborTask:
    folder: Path
    config: Config
    steps: list[Step]

    @property
    def environments(self) -> list[Environment]:
        return [self.config.environment, *filter(None, (step.tests.environment for step in self.steps))]


def load_tasks(root: Path, check: Callable[[HarborTask], None]) -> Rows:
    """Read one task's folder, or every task folder under `root`. `check` raises for one that may not run."""
    if not root.is_dir():
        raise InputError(f"there is no folder {root}")
    files = [root / "task.toml"] if (root / "task.toml").is_file() else sorted(root.rglob("task.toml"))
    folders = {file.parent for file in files}
    outermost = [file.parent for file in files if folders.isdisjoint(file.parent.parents)]
    if not outermost:
        raise InputError(f"{root} holds no Harbor task: there is no task.toml in or under it")
    return Rows(
        (unless_bad(partial(_read_task, folder, check), str(folder)) for folder in outermost), str(root)
    )


def _read_task(folder: Path, check: Callable[[HarborTask], None]) -> Task:
    path, root = folder / "task.toml", folder.resolve()
    try:
        config = validated(Config, tomllib.loads(read_text(path)), path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    for kind, tables in (("steps", config.steps), ("MCP servers", config.environment.mcp_servers)):
        if len({table.name for table in tables}) < len(tables):
            raise InputError(f"{path}: two {kind} have the same name")
    steps = [
        _read_step(root, config, table) for table in config.steps or [StepTable.model_construct(name="")]
    ]
    check(task := HarborTask(root, config, steps))
    return Task({"question": steps[0].instruction, "harbor": task}, str(folder))


def _read_step(root: Path, config: Config, table: StepTable) -> Step:
    own = root / "steps" / table.name if table.name else root
    for folder in (root, own):
        for name in (f"tests/{COMPOSE_FILE}", "trajectory.json"):
            if (folder / name).exists():
                raise InputError(f"{folder}: {name} is not supported")
        if any((folder / name / ".harborignore").exists() for name in ("tests", "solution")):
            _warn_of_ignore_files()
    tests = _read_tests(root, own, config, table)
    if not (instruction := _CANARY.sub("", read_text(own / "instruction.md")).strip()):
        raise InputError(f"{own / 'instruction.md'} is empty")
    return Step(
        name=table.name,
        instruction=instruction,
        user=table.agent.user or config.agent.user,
        timeout_sec=table.agent.timeout_sec or config.agent.timeout_sec,
        workdir=own / "workdir" if table.name and (own / "workdir").is_dir() else None,
        healthcheck=table.healthcheck,
        solution=(own if (own / "solution").is_dir() else root) / "solution",
        tests=tests,
        min_rewards=table.min_reward if isinstance(table.min_reward, dict) else {"reward": table.min_reward},
    )


def _read_tests(root: Path, own: Path, config: Config, table: StepTable) -> Tests:
    inner, outer = table.verifier, config.verifier
    is_separate = (inner.mode or outer.mode) == "separate"
    images = (
        (verifier.environment and verifier.environment.docker_image) or _with_dockerfile(folder / "tests")
        for verifier, folder in ([(inner, own)] if table.name else []) + [(outer, root)]
    )
    image = next(filter(None, images), None) if is_separate else None
    folders = [folder / "tests" for folder in dict.fromkeys([root, own]) if (folder / "tests").is_dir()]
    scripts = [folder / "test.sh" for folder in folders if (folder / "test.sh").exists()]
    if scripts or not image:
        read_text(script := (scripts or [own / "tests/test.sh"])[-1])
        if b"\r\n" in script.read_bytes():
            raise InputError(f"{script} has Windows line endings, which a shell cannot run")
    is_bundled = image and (not scripts or any(map(_with_dockerfile, folders)))
    artifacts = [*config.artifacts, *table.artifacts]
    return Tests(
        folders=[] if is_bundled else folders,
        timeout_sec=(inner if table.name else outer).timeout_sec,  # as in Harbor, a step does not inherit it
        user=inner.user or outer.user,
        env=outer.env | inner.env,
        environment=(inner.environment or outer.environment or config.environment) if is_separate else None,
        image=image,
        artifacts=[(entry if isinstance(entry, str) else entry.source).rstrip("/") for entry in artifacts],
    )


@cache
def _warn_of_ignore_files() -> None:
    logger.warning("A task has a .harborignore, which is not read: all of tests/ and solution/ is copied.")


def _with_dockerfile(folder: Path) -> Path | None:
    return folder if (folder / "Dockerfile").is_file() else None
