"""What a run leaves on disk."""

import glob
import importlib.metadata
import itertools
import json
import logging
import math
import platform
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from toolgym.errors import InputError, describe
from toolgym.lookup import folders_of_modules
from toolgym_agent import Trajectory, score
from toolgym_agent.storage import load_without_images, write_episodes
from toolgym_agent.stored_images import copy_images
from toolgym_trainer.config.parsing import dump_yaml, parse_yaml
from toolgym_trainer.config.recipe import Recipe, load_recipe
from toolgym_trainer.run.changes import COURSE, SCORING, changes_between, is_within
from toolgym_trainer.run.checkpoints import Checkpoints, by_step
from toolgym_trainer.run.records import read_records, write_records
from toolgym_trainer.system import files

logger = logging.getLogger(__name__)

FORMAT = 1
_PACKAGES = ("toolgym", "gymnasium", "torch", "transformers", "peft", "ray", "vllm")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.:-]+(?<!\.jsonl)(?<!\.json)(?<!\.csv)(?<!\.parquet)")
_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class SkippedRow:
    """`split` is "train" or "eval". `key` is the row's hash from when the run began, or None if generated."""

    task: str
    split: str
    index: int
    reason: str
    key: int | None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.logs = path / "logs"
        self.tokenizer = path / "tokenizer.json"
        self.warnings_file = path / "warnings.jsonl"
        self.metrics_file = path / "metrics.jsonl"
        self._skipped = path / "skipped.jsonl"
        self.summary = path / "summary.json"
        self.status = path / "status.json"
        self._episodes = path / "episodes"
        self.lock_file = path / _LOCK_FILE
        self._lock = filelock.FileLock(self.lock_file, thread_local=False)
        self._made: list[Path] = []
        self.changes_file = path / "changes.jsonl"
        self._pending_changes: list[dict[str, Any]] = []
        self._loses_work = False

    def check_unused(self) -> None:
        """What a run left that never got to start does not count."""
        if self.config.exists():
            raise InputError(
                f"{self.path} holds a run already; continue it with --resume, or name another folder"
            )
        ours = {_LOCK_FILE, self.config.name + files.UNFINISHED}
        if (self.path / _LOCK_FILE).exists():
            ours.add(self.logs.name)
        if self.path.exists() and (
            not self.path.is_dir() or {each.name for each in self.path.iterdir()} - ours
        ):
            raise InputError(f"{self.path} exists and is not an empty folder; name another")

    def recipe(self, overrides: Iterable[str] = ()) -> Recipe:
        if not self.config.is_file():
            raise InputError(f"{self.path} holds no run to resume")
        return load_recipe(self.config, overrides)

    def recipe_after(self, step: int) -> Recipe:
        """The recipe under which the run took its next step, whatever later resumes have changed."""
        changes = read_records(self.changes_file)
        later = (own for own in reversed(changes) if own["step"] > step and is_within(own["key"], COURSE))
        return self.recipe(f"{own['key']}={json.dumps(own['from'])}" for own in later)

    def settings(self) -> dict[str, Any]:
        """As they are written, unchecked."""
        settings = parse_yaml(self.config.read_bytes(), str(self.config))
        if not isinstance(settings, dict) or "versions" not in settings:
            raise InputError(f"{self.config} is not a run's")
        if (found := settings.get("format")) != FORMAT:
            raise InputError(f"{self.config} has format {found!r}, and this toolgym reads {FORMAT}")
        return settings

    def metrics(self) -> list[dict[str, Any]]:
        return read_records(self.metrics_file)

    def warnings(self) -> list[dict[str, Any]]:
        return read_records(self.warnings_file)

    def skipped(self) -> list[SkippedRow]:
        try:
            return [SkippedRow(**record) for record in read_records(self._skipped, "index")]
        except TypeError as error:
            raise InputError(f"{self._skipped} is not a list of skipped rows: {describe(error)}") from error

    def add_skipped(self, rows: Iterable[SkippedRow]) -> None:
        by_place = {(row.task, row.split, row.index): row for row in (*rows, *self.skipped())}
        write_records(self._skipped, (asdict(by_place[place]) for place in sorted(by_place)))

    def episode_files(self) -> list[tuple[str, int, Path]]:
        return [(path.name.partition("-")[0], step, path) for step, path in by_step(self._episodes)]

    def eval_files(self) -> list[tuple[str, int, Path]]:
        """Each evaluation's set, step and episodes. The run's own tasks are the set with no name."""
        return [
            ("" if path.parent == self._episodes else path.parent.name, step, path)
            for step, path in sorted(self._evaluations())
            if path.suffix == ".jsonl"
        ]

    def held_out_losses(self) -> list[tuple[int, Path]]:
        return [(step, path) for step, path in self._evaluations() if path.suffix == ".json"]

    def lock(self) -> None:
        """Keep other processes out until `unlock`, or until this one dies."""
        try:
            self._lock.acquire(timeout=0.2)  # a viewer holds it for a moment, to see whether it is free
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}") from None

    def unlock(self) -> None:
        self._lock.release()

    def check_resumable(self, recipe: Recipe, rows: str) -> None:
        saved = self.recipe()
        self.lock()
        self._pending_changes = changes_between(saved, recipe, branching=False)
        self.check_sources(recipe, rows)
        self._check_progress(saved, recipe)

    def copy_history(self, step: int, target: Path) -> None:
        """Write the run as it was at a checkpoint, without its recipe and its training episodes."""
        evaluations = (path for number, path in self._evaluations() if number <= step)
        shutil.copytree(checkpoint := self.checkpoints.path(step), self._within(target, checkpoint))
        for path in filter(Path.exists, (self._skipped, *evaluations)):
            shutil.copy(path, copy := self._within(target, path))
            copy_images(path, copy)
        for path in filter(Path.exists, (self.metrics_file, self.warnings_file, self.changes_file)):
            write_records(target / path.name, [each for each in read_records(path) if each["step"] <= step])

    def check_sources(self, recipe: Recipe, rows: str, may_differ: str = "") -> None:
        versions = self.settings()["versions"]
        for key, source in _sources(recipe).items():
            if versions.get(key) != source and key != may_differ:
                raise InputError(f"{key} was {versions.get(key)} when the run began, and is now {source}")
        if versions.get("rows") != rows:
            raise InputError(
                "the task's rows have changed since the run began, so its test rows may not be unseen; "
                "only rows in skipped.jsonl may be mended"
            )

    def _check_progress(self, saved: Recipe, recipe: Recipe) -> None:
        self.checkpoints.check()
        if recipe.steps < (taken := self.checkpoints.last):
            raise InputError(f"{self.path} has taken {taken} steps already, more than {recipe.steps}")
        unsaved = max((line["step"] for line in self.metrics()), default=0) - taken
        self._loses_work = unsaved > (0 if self.summary.exists() else saved.checkpoint.every)
        if self._loses_work and not taken:
            raise InputError(
                f"{self.path} has {unsaved} steps past any checkpoint, and resuming would erase them"
            )

    def create(self, recipe: Recipe, rows: str) -> None:
        config = config_text(recipe, rows)
        self._made = [each for each in (self.path, *self.path.parents) if not each.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot start a run in {self.path}: {describe(error)}") from error
        self.lock()
        self.check_unused()  # of two runs started together, one loses here
        files.write_text(self.config, config)

    def undo_create(self) -> None:
        """For a run that could not start, so that the mended command can use the folder. Logs stay."""
        self.config.unlink(missing_ok=True)
        if not self.logs.exists():
            (self.path / _LOCK_FILE).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in self._made:
                    folder.rmdir()

    def rewind(self, recipe: Recipe, rows: str) -> None:
        """Go back to the last checkpoint, since the steps after it will be taken again."""
        step = self.checkpoints.last
        for path in list(self.path.rglob(f"*{files.UNFINISHED}")):
            files.remove(path)
        later = list(
            {path for number, path in (*by_step(self._episodes), *self._evaluations()) if number > step}
        )
        if self._loses_work or self.checkpoints.damaged:
            self._set_aside(later)
        for path in (*later, self.summary):
            path.unlink(missing_ok=True)
        for path in filter(Path.exists, (self.metrics_file, self.warnings_file)):
            write_records(path, [record for record in read_records(path) if record["step"] <= step])
        self.note_changes(self._pending_changes)
        files.write_text(self.config, config_text(recipe, rows))

    def note_changes(self, changes: list[dict[str, Any]]) -> None:
        """If the evaluation changes, the present weights get the new one, and earlier scores stay."""
        step = self.checkpoints.last
        if changes:
            write_records(
                self.changes_file,
                [*read_records(self.changes_file), *({"step": step} | each for each in changes)],
            )
        keys = [change["key"] for change in changes]
        if told := [key for key in keys if key not in ("steps", "run")]:
            logger.warning(
                "From step %d on, these differ (see changes.jsonl): %s.", step + 1, ", ".join(told)
            )
        sets = {key.split(".")[2] for key in keys if is_within(key, ("eval.sets",))}
        rescores = any(is_within(key, SCORING) for key in keys)
        if outdated := [
            path
            for number, path in self._evaluations()
            if (rescores and number == step) or (path.parent != self._episodes and path.parent.name in sets)
        ]:
            self._move_aside(outdated)
        if rescores:
            for number in self.checkpoints.steps:  # their scores cannot be compared with later ones
                self.checkpoints.note_eval_reward(number, None)

    def _evaluations(self) -> list[tuple[int, Path]]:
        """The files of every set, and those of held-out losses."""
        paths = (*self._episodes.glob("eval-*.json*"), *self._episodes.glob("sets/*/eval-*.jsonl"))
        return [
            (int(match[1]), path)
            for path in paths
            if (match := re.fullmatch(r"eval-(\d+)\.jsonl?", path.name))
        ]

    def _move_aside(self, paths: Iterable[Path]) -> Path:
        folders = (self.path / f"set-aside/{number}" for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        with files.writing(aside):
            aside.mkdir(parents=True)
            for path in paths:
                copy_images(path, path.rename(self._within(aside, path)))
        return aside

    def _within(self, other: Path, path: Path) -> Path:
        """Return the same place in another folder, and make its parents."""
        (place := other / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
        return place

    def _set_aside(self, episodes: list[Path]) -> None:
        """A newer checkpoint is damaged or gone. Keep it, and the records that resuming will replace."""
        damaged = self.checkpoints.damaged
        aside = self._move_aside((*episodes, *map(self.checkpoints.path, damaged)))
        with files.writing(aside):
            for path in filter(
                Path.exists, (self.config, self.metrics_file, self.warnings_file, self.summary)
            ):
                shutil.copy(path, aside)
        cause = damaged[max(damaged)] if damaged else "the newest checkpoint is gone"
        logger.warning(
            "Resuming from step %d: %s. What it replaces is in %s.", self.checkpoints.last, cause, aside
        )
        damaged.clear()

    def episodes(self, kind: str, step: int, eval_set: str = "") -> Path:
        folder = self._episodes / "sets" / eval_set if eval_set else self._episodes
        return folder / f"{kind}-{step:06d}.jsonl"

    def held_out_loss(self, step: int) -> Path:
        return self.episodes("eval", step).with_suffix(".json")

    def best_model(self) -> tuple[int, str] | None:
        """Return the best step and where its weights are. Step 0 is the model that the run started from."""
        if (step := self.checkpoints.best) is None:
            return None
        rescored = any(
            each["step"] and is_within(each["key"], SCORING) for each in read_records(self.changes_file)
        )
        start = -math.inf
        with suppress(InputError, OSError):  # old episodes may have been deleted, to save room
            loss = self.held_out_loss(0)
            start = (
                -json.loads(loss.read_bytes())
                if loss.exists()
                else score(load_without_images(self.episodes("eval", 0))).mean
            )
        if rescored or start <= (self.checkpoints.eval_reward(step) or 0.0):
            return step, str(self.checkpoints.path(step))
        model = self.settings()["versions"]["model"]
        return 0, str(Path(model).resolve()) if Path(model).is_dir() else model

    def save_episodes(self, kind: str, step: int, episodes: Iterable[Trajectory], eval_set: str = "") -> None:
        with (
            files.atomically(path := self.episodes(kind, step, eval_set)) as unfinished,
            unfinished.open("w", encoding="utf-8") as file,
        ):
            write_episodes(file, episodes, path)

    def log(self, metrics: Mapping[str, Any]) -> None:
        with files.writing(self.metrics_file):
            with self.metrics_file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")
            files.flush(self.metrics_file)

    def add_to_line(self, step: int, metrics: Mapping[str, Any]) -> None:
        lines = [{**line, **metrics} if line["step"] == step else line for line in self.metrics()]
        write_records(self.metrics_file, lines)

    def add_warning(self, warning: Mapping[str, Any]) -> None:
        write_records(self.warnings_file, [*self.warnings(), warning])

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.summary, json.dumps(summary, indent=2) + "\n")


def model_location(name: str) -> str:
    """A run folder stands for its newest checkpoint. Any other name stands for itself."""
    run = RunFolder(Path(name))
    if not run.config.is_file() or Path(name, "config.json").is_file():
        return name
    if not run.checkpoints.last:
        raise InputError(f"the run in {name} has no checkpoint yet")
    return str(run.checkpoints.path(run.checkpoints.last))


def episode_files(pattern: str) -> list[Path]:
    """A file, the files that a pattern matches, or a run's training episodes. A hub id gives none."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        found = [*path.glob("episodes/step-*.jsonl"), *path.glob("step-*.jsonl")]
    else:
        found = [path] if path.is_file() else [*map(Path, glob.glob(str(path)))]  # noqa: PTH207  it may be absolute
    if not found and (path.exists() or path.parent.is_dir() or not _HUB_ID.fullmatch(pattern)):
        raise InputError(f"algorithm.episodes: {pattern} holds no saved episodes")
    return sorted(found)


def _sources(recipe: Recipe) -> dict[str, str]:
    """What the recipe's names stand for now. Another run that it names may have gone on."""
    models = {"model": recipe.model, "algorithm.reference": recipe.algorithm.reference}
    sources = {key: model_location(name) for key, name in models.items() if name}
    if recipe.algorithm.episodes and not recipe.algorithm.trains_on_solutions:
        sizes = [file.stat().st_size for file in episode_files(recipe.algorithm.episodes)]
        sources["algorithm.episodes"] = f"{sum(sizes)} bytes in {len(sizes)} files"
    return sources


def config_text(recipe: Recipe, rows: str) -> str:
    versions: dict[str, Any] = {"rows": rows, **_sources(recipe), "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if folders := folders_of_modules(recipe.model_dump()):
        versions["module_folders"] = folders
    return dump_yaml({**recipe.model_dump(), "versions": versions})
