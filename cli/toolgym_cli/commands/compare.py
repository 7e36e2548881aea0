"""`toolgym compare`"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from toolgym import InputError
from toolgym_agent.storage import load_without_images
from toolgym_cli.evaluation.pairing import (
    Attempts,
    Difference,
    Pair,
    attempts_of,
    change_of,
    difference_of,
    pair_up,
)
from toolgym_cli.evaluation.saved import eval_files, note_limits, read_record
from toolgym_cli.options import Json
from toolgym_cli.terminal import note, plain, show_table, stdout
from toolgym_trainer.run.folder import RunFolder

_QUESTION_WIDTH = 80
_UNREMARKABLE = ("model", "weights")


@dataclasses.dataclass
class _Result:
    """`settings` are by the name of their file, or by "" for the only one."""

    label: str
    tasks: list[Attempts] = dataclasses.field(default_factory=list)
    task_ids: set[str] = dataclasses.field(default_factory=set)
    settings: dict[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


def compare(
    first: Annotated[
        Path,
        Argument(metavar="A", help="A file of episodes, a model's folder in a suite's results, or a run."),
    ],
    second: Annotated[
        Path | None,
        Argument(metavar="[B]", help="The same. Without it, the run A before and after training."),
    ] = None,
    show: Annotated[int, Option(min=0, help="How many of the better, and of the worse, tasks to list.")] = 10,
    by_index: Annotated[
        bool, Option("--by-index", help="Pair tasks by their number, although their questions differ.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Give the paired difference of two results, with its interval, and the tasks that changed."""
    a, b = (_read(first), _read(second)) if second else _before_and_after(first.expanduser())
    if not (pairs := pair_up(a.tasks, b.tasks, by_index)):
        are_others = a.task_ids and b.task_ids and a.task_ids.isdisjoint(b.task_ids)
        advice = "" if by_index or are_others else ". If only their prompts differ, give --by-index"
        raise InputError(f"{a.label} and {b.label} have no scored task in common{advice}")
    _note_what_differs(a, b, len(pairs))
    if by_index:
        _note_other_questions(pairs)
    whole, names = difference_of(pairs), dict.fromkeys(task.task for task, _ in pairs)
    by_task = {}
    if len(names) > 1:
        by_task = {name: difference_of([own for own in pairs if own[0].task == name]) for name in names}
    changed = sorted(filter(change_of, pairs), key=lambda pair: -abs(change_of(pair)))
    if as_json:
        more = {
            "only_in_a": len(a.tasks) - len(pairs),
            "only_in_b": len(b.tasks) - len(pairs),
            "by_task": {name: dataclasses.asdict(own) for name, own in by_task.items()},
            "changed": [
                {
                    "task": own.task,
                    "index": own.index,
                    "a": own.mean,
                    "b": other.mean,
                    "question": own.question,
                }
                for own, other in changed
            ],
        }
        print(json.dumps(dataclasses.asdict(whole) | more))
        return
    stdout.print(plain(f"A is {a.label}\nB is {b.label}\n"))
    header = ["", "tasks", "A", "B", "B - A", "95% interval", "better", "worse"]
    show_table([header, *(_row(name, own) for name, own in [*by_task.items(), ("all", whole)])])
    stdout.print(plain(f"\n{_verdict(whole)}", "bold"))
    if second and all(RunFolder(own.expanduser()).config.is_file() for own in (first, second)):
        stdout.print(plain("The interval covers the choice of tasks, and not of training seeds."))
    for title, sign in (("Better", 1), ("Worse", -1)):
        _show_changes(title, [pair for pair in changed if sign * change_of(pair) > 0], show, bool(by_task))


def _read(path: Path) -> _Result:
    path = path.expanduser()
    if RunFolder(path).config.is_file():
        if not (step := _evaluated_steps(path)[-1]):
            note(f"{path} has no evaluation after training yet, so its score is from before.", "yellow")
        return _of_run(path, step)
    if not path.is_dir():
        return _of_files(str(path), {"": path})
    return _of_files(str(path), {file.stem: file for file in eval_files(path)})


def _before_and_after(path: Path) -> tuple[_Result, _Result]:
    if not RunFolder(path).config.is_file():
        raise InputError(f"{path} is not a run's folder, so name a second result to compare it with")
    if len(steps := _evaluated_steps(path)) < 2:
        raise InputError(f"{path} has only one evaluation so far")
    return _of_run(path, steps[0]), _of_run(path, steps[-1])


def _evaluated_steps(run: Path) -> list[int]:
    if not (steps := sorted({step for _, step, _ in RunFolder(run).eval_files()})):
        advice = "; it has no task, so `toolgym view` shows its held-out loss" * bool(
            RunFolder(run).held_out_losses()
        )
        raise InputError(f"{run} holds no evaluation's episodes{advice}")
    return steps


def _of_run(run: Path, step: int) -> _Result:
    files = {name: path for name, number, path in RunFolder(run).eval_files() if number == step}
    return _of_files(f"{run} at step {step}", files)


def _of_files(label: str, files: Mapping[str, Path]) -> _Result:
    result, models = _Result(label), set()
    for name, path in files.items():
        episodes, record = load_without_images(path), read_record(path)
        note_limits(f"{label}, {name}".removesuffix(", "), [episode.stop for episode in episodes])
        result.task_ids |= {episode.task_id for episode in episodes} - {""}
        models |= {episode.model for episode in episodes} - {""}
        result.tasks += attempts_of(episodes, record.rows if record else {}, name)
        if record:
            result.settings[name] = record.settings
    if len(models) > 1:
        raise InputError(f"{label} holds the episodes of several models: {', '.join(sorted(models))}")
    result.label += "".join(f" ({model})" for model in models if model not in label)
    return result


def _note_what_differs(a: _Result, b: _Result, paired: int) -> None:
    for side, result in (("A", a), ("B", b)):
        if alone := len(result.tasks) - paired:
            note(
                f"{alone} of {side}'s {len(result.tasks)} tasks lack a score in the other, and are left out.",
                "yellow",
            )
    for name in (name for name in a.settings if name in b.settings):
        for key, then in a.settings[name].items():
            if key not in _UNREMARKABLE and (now := b.settings[name].get(key, then)) != then:
                note(f"{name}{': ' * bool(name)}{key} is {then} in A, and {now} in B.", "yellow")


def _note_other_questions(pairs: Sequence[Pair]) -> None:
    """Only the user can tell another wording from another task."""
    if others := [(a, b) for a, b in pairs if a.question != b.question]:
        a, b = others[0]
        note(
            f"{len(others)} of the {len(pairs)} pairs have different questions. The result holds only if "
            f"they are the same tasks. The first pair:\n  A: {_brief(a)}\n  B: {_brief(b)}",
            "yellow",
        )


def _brief(task: Attempts) -> str:
    question = " ".join(task.question.split())
    return question[:_QUESTION_WIDTH] + "…" * (len(question) > _QUESTION_WIDTH)


def _row(name: str, found: Difference) -> list[str]:
    interval = "{:+.3f} to {:+.3f}".format(*found.interval) if found.interval else ""
    scores = f"{found.a:.3f}", f"{found.b:.3f}", f"{found.difference:+.3f}"
    return [name, str(found.tasks), *scores, interval, str(found.better), str(found.worse)]


def _verdict(found: Difference) -> str:
    if not found.better and not found.worse:
        return "No task's reward changed."
    if not found.interval or found.interval[0] <= 0 <= found.interval[1]:
        return "The difference could be noise."
    return f"B is {'better' if found.difference > 0 else 'worse'} than A, by more than noise explains."


def _show_changes(title: str, pairs: Sequence[Pair], most: int, has_names: bool) -> None:
    if not pairs[:most]:
        return
    stdout.print(plain(f"\n{title} in B" + f", the first {most} of {len(pairs)}" * (len(pairs) > most) + ":"))
    rows = [["task", "A", "B", "question"]]
    for a, b in pairs[:most]:
        rows.append([f"{a.task * has_names} {a.index}".strip(), f"{a.mean:.3f}", f"{b.mean:.3f}", _brief(a)])
    show_table(rows)
