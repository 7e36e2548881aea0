"""What a run leaves on disk."""

import importlib.metadata
import json
import platform
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from toolgym.errors import InputError, describe
from toolgym_agent import Trajectory
from toolgym_agent.episodes import write_episodes
from toolgym_trainer.backend import Model
from toolgym_trainer.recipe import Recipe, load_recipe
from toolgym_trainer.settings_text import dump_yaml, parse_yaml

FORMAT = 1
_PACKAGES = ("toolgym", "gymnasium", "torch", "transformers", "peft")
_MAY_CHANGE_ON_RESUME = {"steps", "checkpoint", "backend"}
_STEP_NAME = re.compile(r"(?:step|eval)-(\d+)(?:\.jsonl)?")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self._metrics = path / "metrics.jsonl"
        self._summary = path / "summary.json"
        self._episodes = path / "episodes"
        self._checkpoints = path / "checkpoints"
        self._lock = filelock.FileLock(path / ".lock", thread_local=False)

    def check_unused(self) -> None:
        if self.config.exists():
            raise InputError(
                f"{self.path} holds a run already; continue it with --resume, or name another folder"
            )
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise InputError(f"{self.path} exists and is not an empty folder; name another")

    def recipe(self, overrides: Iterable[str] = ()) -> Recipe:
        if not self.config.is_file():
            raise InputError(f"{self.path} holds no run to resume")
        return load_recipe(self.config, overrides)

    def lock(self) -> None:
        """Keep other processes out until `unlock`, or until this one dies."""
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}") from None

    def unlock(self) -> None:
        self._lock.release()

    def check_resumable(self, recipe: Recipe, rows: str) -> None:
        saved = self.recipe()
        self.lock()
        for key in sorted(Recipe.model_fields.keys() - _MAY_CHANGE_ON_RESUME):
            if getattr(saved, key) != getattr(recipe, key):
                raise InputError(
                    f"{key} differs from {self.config}; only steps, checkpoint and backend may change"
                )
        if parse_yaml(self.config.read_bytes(), str(self.config)).get("versions", {}).get("rows") != rows:
            raise InputError(
                "the task's rows have changed since the run began, so its test rows may not be unseen"
            )
        if recipe.steps < self.saved_step:
            raise InputError(
                f"{self.path} has taken {self.saved_step} steps already, more than {recipe.steps}"
            )

    def create(self, recipe: Recipe, rows: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock()
            with self.config.open(
                "x", encoding="utf-8"
            ) as file:  # of two runs started together, one loses here
                file.write(_config_text(recipe, rows))
        except OSError as error:
            raise InputError(f"cannot start a run in {self.path}: {describe(error)}") from error

    def rewind(self, recipe: Recipe, rows: str) -> None:
        """Go back to the last checkpoint, since the steps after it will be taken again."""
        step = self.saved_step
        lines = (
            self._metrics.read_text(encoding="utf-8").splitlines(keepends=True)
            if self._metrics.exists()
            else []
        )
        _replace(self._metrics, "".join(lines[:step]))
        _replace(self.config, _config_text(recipe, rows))
        self._summary.unlink(missing_ok=True)
        for number, path in _by_step(self._episodes):
            if number > step:
                path.unlink()

    @property
    def saved_step(self) -> int:
        return max((step for step, _ in _by_step(self._checkpoints)), default=0)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    async def save_checkpoint(self, model: Model, step: int) -> None:
        """The older checkpoint goes only once the new one is whole."""
        unfinished = self._checkpoints / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        await model.save(unfinished)
        unfinished.rename(self.checkpoint(step))
        for number, path in _by_step(self._checkpoints):
            if number < step:
                shutil.rmtree(path)

    def episodes(self, kind: str, step: int) -> Path:
        return self._episodes / f"{kind}-{step:06d}.jsonl"

    def save_episodes(self, kind: str, step: int, episodes: Iterable[Trajectory]) -> None:
        self._episodes.mkdir(exist_ok=True)
        unfinished = self._episodes / "unfinished"
        with unfinished.open("w", encoding="utf-8") as file:
            write_episodes(file, episodes)
        unfinished.replace(self.episodes(kind, step))

    def log(self, metrics: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        _replace(self._summary, json.dumps(summary, indent=2) + "\n")


def model_location(name: str) -> str:
    """A run folder stands for its newest checkpoint. Any other name stands for itself."""
    run = RunFolder(Path(name))
    if not run.config.is_file() or Path(name, "config.json").is_file():
        return name
    if not run.saved_step:
        raise InputError(f"the run in {name} has no checkpoint yet")
    return str(run.checkpoint(run.saved_step))


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    return [(int(match[1]), path) for path in folder.glob("*") if (match := _STEP_NAME.fullmatch(path.name))]


def _config_text(recipe: Recipe, rows: str) -> str:
    versions = {"rows": rows, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return dump_yaml({**recipe.model_dump(), "versions": versions})


def _replace(path: Path, text: str) -> None:
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
