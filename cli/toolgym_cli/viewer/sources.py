"""The two things that the viewer shows, a run and a file of episodes: their state, settings and numbers."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from toolgym.errors import InputError, describe
from toolgym_agent import score
from toolgym_agent.scoring.intervals import FULL_REWARD
from toolgym_cli.evaluation.pairing import attempts_of, difference_of, pair_up
from toolgym_cli.evaluation.saved import question_of, read_record
from toolgym_cli.viewer.episodes import BRIEF, why_unfinished
from toolgym_cli.viewer.parts import count_parts, read_part, read_rewards, stamp_of
from toolgym_cli.viewer.tokens import Vocabulary, load_vocabulary
from toolgym_trainer.reporting.metrics import eval_rewards
from toolgym_trainer.run.folder import RunFolder
from toolgym_trainer.run.records import salvage_records
from toolgym_trainer.run.status import is_locked, read_status

T = TypeVar("T")
_FAILURES_SHOWN = 5
_MAX_DEPTH = 8  # of nested settings and metrics; what lies deeper is one value
_SECRET_NAME = re.compile(r"(?i)(?:api.?key|token|secret|password|authorization)$")
_SECRET_IN_TEXT = re.compile(r"(?i)(://[^/@:\s]*+:|\b(?:api.?key|password)=)[^/@&\s]+")


@dataclasses.dataclass(frozen=True)
class Episodes:
    """One file of them. `kind` is step, eval or saved, and `set` is a name in `eval.sets`."""

    path: Path
    kind: str
    step: int = 0
    set: str = ""

    @property
    def name(self) -> str:
        return "saved" if self.kind == "saved" else ".".join(filter(None, [self.path.stem, self.set]))


class Faults(list[str]):
    """What cannot be read is left out of the page, and named on it."""

    def unless_damaged(self, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (InputError, OSError, ValueError) as error:
            self.append(describe(error))
            return None


class EvalFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self) -> None:
        if (part := read_part(self.path, 0)).faults and not part.episodes:
            raise InputError(part.faults[0])

    def files(self) -> list[Episodes]:
        return [Episodes(self.path, "saved")]

    def file(self, name: str) -> Path:
        return self.path

    def vocabulary(self) -> Vocabulary | None:
        return None

    def stamp(self) -> object:
        return stamp_of(self.path)

    def overview(self) -> dict[str, Any]:
        faults = Faults()
        record = faults.unless_damaged(functools.partial(read_record, self.path))
        settings = record.settings if record else {}
        return {
            "kind": "eval",
            "task": settings.get("task"),
            "model": settings.get("model"),
            "tasks": record and record.tasks,
            "settings": _shown_settings(settings),
            "files": _listed(self.files()),
            "faults": faults,
        }

    def outcome(self) -> dict[str, Any]:
        """Its score, and its first failures."""
        found = read_rewards(self.path)
        episodes = [*found.episodes.values()]
        failures = [
            (line, own)
            for line, own in found.episodes.items()
            if own.reward is None or own.reward < FULL_REWARD
        ]
        has_score = any(episode.reward is not None for episode in episodes)
        return {
            "scores": dataclasses.asdict(score(episodes)) if has_score else None,
            "task": ", ".join(sorted({episode.task_id for episode in episodes} - {""})),
            "model": ", ".join(sorted({episode.model for episode in episodes} - {""})),
            "failed": len(failures),
            "failures": [
                {
                    "line": line,
                    "index": own.index,
                    "question": question_of(own)[:BRIEF],
                    "reason": (own.reason or why_unfinished(own))[:BRIEF],
                }
                for line, own in failures[:_FAILURES_SHOWN]
            ],
            "faults": found.faults[:1],
        }


class Run:
    def __init__(self, path: Path) -> None:
        self.path, self._folder = path, RunFolder(path)

    def check(self) -> None:
        self._folder.settings()

    def files(self) -> list[Episodes]:
        """The newest are first, and a step's training comes before its evaluations."""
        folder = self._folder
        found = [Episodes(path, kind, step) for kind, step, path in folder.episode_files() if kind == "step"]
        found += (Episodes(path, "eval", step, name) for name, step, path in folder.eval_files())
        return sorted(found, key=lambda file: (-file.step, file.kind == "eval", file.set))

    def file(self, name: str) -> Path:
        if not (match := re.fullmatch(r"(step|eval)-(\d{1,18})(?:\.([\w-]+))?", name)):
            raise KeyError(name)
        return self._folder.episodes(match[1], int(match[2]), match[3] or "")

    def vocabulary(self) -> Vocabulary | None:
        stamp = stamp_of(self._folder.tokenizer)
        return load_vocabulary(self._folder.tokenizer, stamp) if stamp else None

    def stamp(self) -> object:
        paths = (
            *self.path.glob("*.*"),
            *self.path.glob("episodes/*.*"),
            *self.path.glob("episodes/sets/*/*"),
        )
        return is_locked(self._folder), [(path.name, stamp_of(path)) for path in sorted(paths, key=str)]

    def overview(self) -> dict[str, Any]:
        folder, faults = self._folder, Faults()

        def records(path: Path) -> list[dict[str, Any]]:
            found, damage = faults.unless_damaged(functools.partial(salvage_records, path)) or ([], [])
            faults.extend(damage)
            return found

        settings, lines = faults.unless_damaged(folder.settings) or {}, records(folder.metrics_file)
        step = max((line["step"] for line in lines), default=0)
        state, cause = read_status(folder, step)
        by_step = {line["step"]: line for line in lines}
        for number, scores in self._unlogged_evaluations(by_step, faults):
            by_step[number] = by_step.get(number, {}) | scores
        flat = _shown_settings(settings)
        tasks = [str(value) for key, value in flat.items() if re.fullmatch(r"(env|mix\.[^.]+)\.id", key)]
        return {
            "kind": "run",
            "task": ", ".join(tasks) or flat.get("algorithm.episodes"),
            "model": flat.get("model"),
            "state": state,
            "cause": _without_secrets(cause),
            "step": step,
            "settings": flat,
            "changes": [own | _shown_change(own) for own in records(folder.changes_file)],
            "series": _series(by_step),
            "warnings": records(folder.warnings_file),
            "files": _listed(self.files()),
            "faults": faults,
        }

    def outcome(self) -> dict[str, Any]:
        """The paired difference of its last evaluation from its first."""
        own = [path for name, _, path in self._folder.eval_files() if not name]
        if len(own) < 2:
            return {}
        first, last = (attempts_of(read_rewards(path).episodes.values(), {}) for path in (own[0], own[-1]))
        return {"change": dataclasses.asdict(difference_of(pairs))} if (pairs := pair_up(first, last)) else {}

    def _unlogged_evaluations(
        self, logged: Mapping[int, Mapping[str, Any]], faults: Faults
    ) -> list[tuple[int, dict[str, Any]]]:
        """Those before and after training are in no line of metrics."""
        found: dict[int, dict[str, Any]] = {}
        for name, step, path in self._folder.eval_files():
            if "eval_reward" not in logged.get(step, ()):
                scores, damage = _eval_scores(path, stamp_of(path))
                faults += damage
                own = found.setdefault(step, {})
                if name:
                    fields = {key.removeprefix("reward_"): value for key, value in scores.items()}
                    own.setdefault("eval_reward_sets", {})[name] = fields
                else:
                    own |= {f"eval_{key}": value for key, value in scores.items()}
        for step, path in self._folder.held_out_losses():
            with suppress(OSError, ValueError, TypeError):
                found.setdefault(step, {})["eval_loss"] = float(json.loads(path.read_bytes()))
        return [*found.items()]


Source = Run | EvalFile


@functools.lru_cache(4096)
def _eval_scores(path: Path, stamp: str) -> tuple[dict[str, Any], list[str]]:
    found, faults = read_rewards(path), Faults()
    scores = faults.unless_damaged(lambda: eval_rewards("reward", [*found.episodes.values()]))
    return scores or {}, (found.faults or [f"{path}: {fault}" for fault in faults])[:1]


def _listed(files: list[Episodes]) -> list[dict[str, Any]]:
    return [
        {
            "name": own.name,
            "kind": own.kind,
            "step": own.step,
            "set": own.set,
            "stamp": stamp,
            "parts": count_parts(own.path, stamp),
        }
        for own in files
        if (stamp := stamp_of(own.path))
    ]


def _series(by_step: Mapping[int, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Every number that is logged, by its path of keys. A stop reason that a step lacks had no episode."""
    found: dict[tuple[str, ...], dict[int, float]] = {}
    for step in sorted(by_step):
        for path, value in _leaves(by_step[step]):
            if isinstance(value, int | float) and path != ("step",):
                found.setdefault(path, {})[step] = value
    counted = dict.fromkeys(found.get(("episodes",), ()), 0.0)
    found |= {path: counted | own for path, own in found.items() if path[0] == "stops"}
    return [{"path": path, "steps": [*own], "values": [*own.values()]} for path, own in found.items()]


def _leaves(nested: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in nested.items():
        if isinstance(value, dict) and len(above) < _MAX_DEPTH:
            yield from _leaves(value, (*above, str(key)))
        else:
            yield (*above, str(key)), value


def _shown_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """A report is passed around, so it holds no password."""
    return {
        ".".join(path): _shown_value(path[-1], value)
        for path, value in _leaves(settings)
        if value is not None
    }


def _shown_change(change: Mapping[str, Any]) -> dict[str, str]:
    return {side: _shown_value(str(change.get("key")), change.get(side)) for side in ("from", "to")}


def _shown_value(name: str, value: object) -> str:
    if isinstance(value, str) and _SECRET_NAME.search(name):
        return "***"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # a resume writes 1800 as 1800.0
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return _without_secrets(text[: 4 * BRIEF])


def _without_secrets(text: str) -> str:
    return _SECRET_IN_TEXT.sub(r"\1***", text)
