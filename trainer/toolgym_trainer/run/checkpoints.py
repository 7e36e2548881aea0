"""A run's checkpoints: which exist, and which are kept."""

import json
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from toolgym.errors import InputError, describe
from toolgym_trainer.config.sections import CheckpointSettings
from toolgym_trainer.system import files
from toolgym_trainer.system.process import require_train_extra

FORMAT = 1
OPTIMIZER_FILE = "optimizer.state"  # vLLM would read any file named .safetensors as part of the model
VALUE_HEAD_FILE = "value_head.pt"
STATE_FILE = "toolgym.json"
_PROGRESS_FILE = "progress.json"
_STEP_NAME = re.compile(r"(?:step|eval)-(\d+)(?:\.jsonl)?")


@dataclass(frozen=True)
class Position:
    """How many groups have been drawn, and which of those no finished step holds.

    `pass_rates` are the curriculum's.
    """

    drawn: int = 0
    pending: tuple[int, ...] = ()
    pass_rates: dict[str, float] = field(default_factory=dict)


class _DamagedError(InputError):
    pass


class Savable(Protocol):
    async def save(self, folder: Path) -> None: ...


class Checkpoints:
    """Every random stream follows from the run's seed and a group's draw, so a position restores them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.damaged: dict[int, str] = {}  # known after `check`, and from then on not among the steps

    @property
    def steps(self) -> list[int]:
        return sorted(step for step, _ in by_step(self._folder) if step not in self.damaged)

    @property
    def last(self) -> int:
        return max(self.steps, default=0)

    @property
    def best(self) -> int | None:
        """The step with the highest test reward, and of equals the latest."""
        rewards = {step: reward for step in self.steps if (reward := self.eval_reward(step)) is not None}
        return max(rewards, key=lambda step: (rewards[step], step), default=None)

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    def position(self, step: int) -> Position:
        progress = self._progress(step)
        return Position(progress["drawn"], tuple(progress["pending"]), progress.get("pass_rates", {}))

    def eval_reward(self, step: int) -> float | None:
        reward: float | None = self._progress(step)["test_reward"]
        return reward

    def check(self) -> None:
        """Pass over damaged checkpoints to the newest sound one. An unknown format is an error."""
        for step in reversed(self.steps):
            try:
                _check_files(self.path(step), self._progress(step).get("files", ()))
                break
            except _DamagedError as error:
                self.damaged[step] = str(error)
        for step in self.steps:  # choosing the best reads them all
            self._progress(step)
        if self.damaged and not self.steps:
            raise InputError(self.damaged[max(self.damaged)])

    def would_be_best(self, reward: float) -> bool:
        return (best := self.best) is None or reward >= (self.eval_reward(best) or 0.0)

    async def save(self, model: Savable, step: int, position: Position, eval_reward: float | None) -> None:
        progress = {"format": FORMAT, "step": step, **vars(position), "test_reward": eval_reward}
        with files.atomically(self.path(step)) as unfinished:
            await model.save(unfinished)
            saved = (path for path in sorted(unfinished.rglob("*")) if path.is_file())
            progress["files"] = [path.relative_to(unfinished).as_posix() for path in saved]
            (unfinished / _PROGRESS_FILE).write_text(json.dumps(progress))

    def note_eval_reward(self, step: int, reward: float | None) -> None:
        files.write_text(
            self.path(step) / _PROGRESS_FILE, json.dumps(self._progress(step) | {"test_reward": reward})
        )

    def prune(self, settings: CheckpointSettings) -> None:
        kept = {*self.steps[-settings.keep :], self.best if settings.best else None}
        for step in set(self.steps) - kept:
            files.discard(self.path(step))

    def _progress(self, step: int) -> dict[str, Any]:
        path = self.path(step) / _PROGRESS_FILE
        try:
            progress = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise _DamagedError(f"cannot read {path}: {describe(error)}") from error
        if progress.get("format", FORMAT) != FORMAT:
            raise InputError(f"{path} has format {progress.get('format')!r}, and this toolgym reads {FORMAT}")
        if missing := {"format", "drawn", "pending", "test_reward"} - progress.keys():
            raise _DamagedError(f"{path} lacks {min(missing)}")
        return progress


def _check_files(folder: Path, expected: Iterable[str]) -> None:
    """Read each file's own framing, which shows a cut or a lost file without loading any weights."""
    require_train_extra()
    from safetensors import SafetensorError, safe_open

    for path in sorted({*folder.rglob("*.*"), *map(folder.joinpath, expected)}):
        try:
            path.stat()
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors" or path.name.startswith(OPTIMIZER_FILE):
                safe_open(path, "numpy")
            elif path.name == VALUE_HEAD_FILE:
                zipfile.ZipFile(path).close()
        except (OSError, ValueError, SafetensorError, zipfile.BadZipFile) as error:
            raise _DamagedError(f"cannot read {path}: {describe(error)}") from error


def by_step(folder: Path) -> list[tuple[int, Path]]:
    return [(int(match[1]), path) for path in folder.glob("*") if (match := _STEP_NAME.fullmatch(path.name))]
