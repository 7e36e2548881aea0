"""`toolgym check --validate`: each row's status, and a file of the sound ones."""

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from pathlib import Path

from toolgym import ChatEnv, InputError, Task
from toolgym.checks.subject import Subject, chat_env
from toolgym.checks.validation import validate
from toolgym.data.load import load_rows
from toolgym_cli.options import new_jsonl_file
from toolgym_cli.row_files import row_line
from toolgym_cli.terminal import note, plain, progress_bars

GENERATED_ROWS = 100


def validate_rows(subject: Subject, runs: int, out: Path | None, jobs: int, as_json: bool) -> bool:
    """Return whether every row is sound. Each is written as soon as it is known to be."""
    results, printed = [], sys.stdout
    with new_jsonl_file(out, "--write") as file, redirect_stdout(sys.stderr), subject.env() as env:
        indices = range(chat_env(env).num_tasks or GENERATED_ROWS)
        row_at = _given_rows(subject, chat_env(env)) if file else chat_env(env).task_at
        with progress_bars() as bars, closing(validate(subject, indices, runs, jobs)) as validated:
            for result in bars.track(validated, len(indices), description="Validating"):
                results.append(result)
                if result.status == "sound" and file:
                    print(row_line(row_at(result.index)), end="", file=file, flush=True)
                elif result.status != "sound" and not as_json:
                    print(plain(f"{result.status:11}row {result.index}: {result.reason}"), file=printed)
    counts = Counter(result.status for result in results)
    summary = f"Of {len(results)}: {', '.join(f'{count} {status}' for status, count in counts.most_common())}"
    print(json.dumps([dataclasses.asdict(result) for result in results]) if as_json else summary)
    if out:
        note(f"The sound rows are in {out}." if counts["sound"] else "There is no row to write.")
    return counts["sound"] == len(results)


def _given_rows(subject: Subject, env: ChatEnv) -> Callable[[int], Task]:
    """Rows are written as the user has them, so that the same arguments load them."""
    if (data := subject.kwargs.get("data")) is None:
        return env.task_at
    if Path(str(data)).is_dir() or len(rows := load_rows(data, env.split)) != env.num_tasks:
        raise InputError(f"the tasks of {subject.id} are not one row each, so --write cannot write them")
    return rows.__getitem__
