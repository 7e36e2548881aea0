"""The episodes that `toolgym eval --out` saves, the settings beside them, and going on from them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pydantic

from toolgym import ChatEnv, InputError
from toolgym.chat.messages import message_text
from toolgym.errors import describe
from toolgym_agent import StopReason, Trajectory, load_episodes
from toolgym_agent.storage import holds_episodes, write_episodes
from toolgym_cli.options import new_jsonl_file
from toolgym_cli.terminal import note
from toolgym_trainer.rollout.tasks import row_key
from toolgym_trainer.system import files

FORMAT = 1
_LIMITS = StopReason.REPLY_LIMIT, StopReason.EPISODE_LIMIT, StopReason.CONTEXT_FULL, StopReason.TIME_LIMIT


class Record(pydantic.BaseModel):
    """What lies beside a file of episodes. `rows` has each row's hash by its index; `tasks` is a count."""

    format: int = FORMAT
    settings: dict[str, Any]
    rows: dict[str, int]
    tasks: int | None = None


def read_record(episodes: Path) -> Record | None:
    if not (path := _beside(episodes)).exists():
        return None
    try:
        found = json.loads(path.read_bytes())
        if found["format"] != FORMAT:
            raise ValueError(f"it has format {found['format']!r}, and this toolgym reads {FORMAT}")
        return Record.model_validate(found)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error


def is_eval_file(path: Path) -> bool:
    """Rows, and conversations for SFT, are JSON Lines too."""
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    return _beside(path).exists() or (path.stat().st_size > 0 and holds_episodes(path))


def eval_files(folder: Path) -> list[Path]:
    if files := sorted(filter(is_eval_file, folder.iterdir())):
        return files
    inside = [
        str(own) for own in sorted(folder.iterdir()) if own.is_dir() and any(map(is_eval_file, own.iterdir()))
    ]
    raise InputError(
        f"{folder} holds no files of episodes" + f"; name one of {', '.join(inside)}" * bool(inside)
    )


def question_place(episode: Trajectory) -> int:
    """The prompt's last message from the user. Instructions and worked examples come before it."""
    prompt = episode.messages[: episode.opening]
    return next((place for place in reversed(range(len(prompt))) if prompt[place].get("role") == "user"), 0)


def question_of(episode: Trajectory) -> str:
    return message_text(episode.messages[question_place(episode)]) if episode.messages else ""


def note_limits(label: str, stops: Sequence[StopReason | None]) -> None:
    """A tight limit looks like a bad model. Turns are left out, since using them all may be the game."""
    met = Counter({stop: stops.count(stop) for stop in _LIMITS})
    if met.total() > len(stops) / 10:
        share, ((stop, _),) = met.total() / len(stops), met.most_common(1)
        note(f"{label}: {share:.0%} of the episodes met a limit, most often {stop}.", "yellow")


@contextmanager
def saved_eval(
    out: Path | None, resume: bool, settings: Mapping[str, Any], env: ChatEnv, tasks: range
) -> Iterator[tuple[list[Trajectory], TextIO | None]]:
    """Yield the episodes that need not be played again, and the file for the others."""
    if out is None:
        if resume:
            raise InputError("--resume needs --out, the file of the evaluation to go on with")
        yield [], None
        return
    rows = (
        {}
        if env.num_tasks is None
        else {str(row): row_key(env.task_at(row), env) for row in env.usable_indices(tasks)}
    )
    text = json.dumps(
        {"format": FORMAT, "settings": settings, "rows": rows, "tasks": len(tasks)}, default=str
    )
    record, beside = Record(**json.loads(text)), _beside(out)
    if resume and out.suffix == ".jsonl" and out.is_file():
        kept = _finished(out, _earlier_rows(out, record), record, tasks)
        with files.atomically(out) as unfinished, unfinished.open("w", encoding="utf-8") as file:
            write_episodes(file, kept, out)
        files.write_text(beside, text)
        note(f"Going on from {len(kept)} saved episodes.")
        with out.open("a", encoding="utf-8") as file:
            yield kept, file
        return
    if out.suffix == ".jsonl" and out.exists():
        raise InputError(f"{out} exists already; go on with --resume, or name another file")
    try:
        with new_jsonl_file(out) as new:
            files.write_text(beside, text)
            yield [], new
    finally:
        if out.suffix == ".jsonl" and not out.exists():
            files.remove(beside)


def _beside(episodes: Path) -> Path:
    return episodes.with_suffix(".settings.json")


def _earlier_rows(out: Path, record: Record) -> dict[str, int]:
    """Return the saved rows' hashes, once the saved settings are known to match."""
    if not (earlier := read_record(out)):
        note(
            f"There is no {_beside(out)}, so the settings cannot be compared with the saved episodes'.",
            "yellow",
        )
        return record.rows
    for key, now in record.settings.items():
        if (then := earlier.settings.get(key, now)) != now:
            raise InputError(
                f"the saved episodes' {key} is {then}, and not {now}. Keep it, or name another --out"
            )
    return earlier.rows


def _finished(out: Path, earlier_rows: Mapping[str, int], record: Record, tasks: range) -> list[Trajectory]:
    """Keep a task's episodes if all are there, none failed, and its row is as it was."""
    samples, by_task = record.settings["samples"], defaultdict(list)
    for episode in load_episodes(out) if out.stat().st_size else ():
        if episode.index not in tasks or episode.group != episode.index or episode.member >= samples:
            raise InputError(
                f"{out} holds task {episode.index}, sample {episode.member}, which this evaluation does not. "
                "Keep --tasks as it was, and mend rows in place"
            )
        by_task[str(episode.index)].append(episode)
    return [
        episode
        for index, group in by_task.items()
        if len({episode.member for episode in group}) == samples
        and all(episode.stop not in (StopReason.ERROR, StopReason.SKIPPED) for episode in group)
        and earlier_rows.get(index) == record.rows.get(index)
        for episode in group
    ]
