"""The episodes that `toolgym eval --out` saves, and going on from them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from toolgym import ChatEnv, InputError
from toolgym.errors import describe
from toolgym_agent import StopReason, Trajectory, load_episodes
from toolgym_agent.storage import write_episodes
from toolgym_cli.options import new_jsonl_file
from toolgym_cli.terminal import note
from toolgym_trainer.rollout.tasks import row_key
from toolgym_trainer.system import files

FORMAT = 1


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
    record = json.loads(json.dumps({"format": FORMAT, "settings": settings, "rows": rows}, default=str))
    beside = out.with_suffix(".settings.json")
    if resume and out.suffix == ".jsonl" and out.is_file():
        kept = _finished(out, _earlier_rows(beside, record), record, tasks)
        with files.atomically(out) as unfinished, unfinished.open("w", encoding="utf-8") as file:
            write_episodes(file, kept, out)
        files.write_text(beside, json.dumps(record))
        note(f"Going on from {len(kept)} saved episodes.")
        with out.open("a", encoding="utf-8") as file:
            yield kept, file
        return
    if out.suffix == ".jsonl" and out.exists():
        raise InputError(f"{out} exists already; go on with --resume, or name another file")
    try:
        with new_jsonl_file(out) as new:
            files.write_text(beside, json.dumps(record))
            yield [], new
    finally:
        if out.suffix == ".jsonl" and not out.exists():
            files.remove(beside)


def _earlier_rows(path: Path, record: Mapping[str, Any]) -> dict[str, int]:
    """Return the saved rows' hashes, once the saved settings are known to match."""
    if not path.exists():
        note(f"There is no {path}, so the settings cannot be compared with the saved episodes'.", "yellow")
        return dict(record["rows"])
    try:
        earlier = json.loads(path.read_bytes())
        if earlier["format"] != FORMAT:
            raise ValueError(f"it has format {earlier['format']!r}, and this toolgym reads {FORMAT}")
        changed = [key for key, now in record["settings"].items() if earlier["settings"].get(key, now) != now]
        rows = dict(earlier["rows"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error
    for key in changed:
        raise InputError(
            f"the saved episodes' {key} is {earlier['settings'][key]}, and not {record['settings'][key]}"
        )
    return rows


def _finished(
    out: Path, earlier_rows: Mapping[str, int], record: Mapping[str, Any], tasks: range
) -> list[Trajectory]:
    """Keep a task's episodes if all are there, none failed, and its row is as it was."""
    samples, by_task = record["settings"]["samples"], defaultdict(list)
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
        and earlier_rows.get(index) == record["rows"].get(index)
        for episode in group
    ]
