"""`toolgym select`"""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Option

from toolgym import ChatEnv, InputError
from toolgym.chat.messages import Message
from toolgym.errors import describe, suggestion
from toolgym.registry import open_test_task
from toolgym_agent import Trajectory, load_episodes
from toolgym_agent.scoring.intervals import FULL_REWARD
from toolgym_agent.storage import load_without_images
from toolgym_cli import options
from toolgym_cli.evaluation.saved import eval_files, note_limits, read_record
from toolgym_cli.row_files import write_rows
from toolgym_cli.terminal import note, plain, stdout
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.rollout.conversations import demonstration
from toolgym_trainer.rollout.sft import whole_episodes
from toolgym_trainer.rollout.tasks import plan_tasks, row_key
from toolgym_trainer.run.folder import RunFolder

_ORDINARY_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
Opened = tuple[str, Mapping[str, Any], ChatEnv]  # a task's id, its arguments and its env


def select(
    source: Annotated[
        Path,
        Argument(metavar="EPISODES", help="A file of episodes, a folder of them, or a run for its training."),
    ],
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]...", help="Task arguments that differ from the saved ones, such as data=."
        ),
    ] = None,
    rows: Annotated[Path | None, Option(help="A new .jsonl file for the tasks' rows.")] = None,
    messages: Annotated[Path | None, Option(help="A new .jsonl file for the episodes that pass.")] = None,
    min_rate: Annotated[float | None, Option(min=0, max=1, help="A task's least pass rate.")] = None,
    max_rate: Annotated[float | None, Option(min=0, max=1, help="A task's highest pass rate.")] = None,
    min_reward: Annotated[float, Option(help="An episode passes with at least this reward.")] = FULL_REWARD,
    per_task: Annotated[
        int | None, Option(min=1, help="The most episodes of one task in --messages.")
    ] = None,
    task: Annotated[
        str | None, Option(help="One task's name in a mix or suite; or its id, if the episodes do not say.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """From saved episodes, write the rows with a pass rate in a range, or the good episodes as messages."""
    if bool(rows) == bool(messages):
        raise InputError("give either --rows FILE or --messages FILE")
    if (rows and per_task) or (messages and arguments):
        raise InputError("--per-task goes with --messages, and a task's arguments go with --rows")
    least, most = min_rate or 0.0, 1.0 if max_rate is None else max_rate
    if not least <= most:
        raise InputError(f"--min-rate is {least:g}, which is above --max-rate")
    files = _files(source := source.expanduser())
    rates, origins = _pass_rates(files, min_reward, task)
    is_mixed_only = bool(rows) and min_rate is None and max_rate is None
    chosen = {
        key for key, rate in rates.items() if (0 < rate < 1 if is_mixed_only else least <= rate <= most)
    }
    counts = Counter(rates.values())
    spread = f"{counts[0]} never pass, {len(rates) - counts[0] - counts[1]} sometimes, and {counts[1]} always"
    if not chosen:
        advice = "give --min-rate and --max-rate, or play each task more often"
        raise InputError(f"no task's pass rate is in the range. Of {len(rates)} tasks, {spread}; {advice}")
    if messages:
        result = _write_messages(files, chosen, min_reward, per_task, messages.expanduser())
        text = f"{messages}: {result['conversations']} conversations, of {result['tasks']} tasks"
    else:
        assert rows
        if len(found := sorted({name for name, _ in rates})) > 1:
            raise InputError(f"--rows writes one task's rows, so give --task: {', '.join(found)}")
        indices, changes = sorted(index for _, index in chosen), parse_overrides(arguments or ())
        with ExitStack() as stack:
            opened = _open_task(stack, *origins[found[0]], found[0], task, changes, indices)
            result = _write_rows(opened, indices, rows.expanduser())
        text = "{}: {rows} rows\nFor eval:  {load_with}\nFor train: {train_with}".format(rows, **result)
    note(f"Of {len(rates)} tasks, {spread}.", "dim")
    print(json.dumps(result)) if as_json else stdout.print(plain(text))


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if not (run := RunFolder(source)).config.is_file():
        return eval_files(source)
    if not (files := sorted(path for kind, _, path in run.episode_files() if kind == "step")):
        raise InputError(f"{source} holds no saved episodes")
    return files


def _name_of(file: Path, files: Sequence[Path]) -> str:
    """For episodes that name no task. Only one run's files are sure to number their rows alike."""
    return file.stem if len(files) > 1 and not _run_of(file) else ""


def _run_of(file: Path) -> RunFolder | None:
    above = (RunFolder(each.parent) for each in file.absolute().parents[:3] if each.name == "episodes")
    return next((run for run in above if run.config.is_file()), None)


def _is_of_a_test(file: Path) -> bool:
    if _run_of(file):
        return file.name.startswith("eval")
    record = read_record(file)
    return record is not None and record.settings.get("arguments", {}).get("split") != "train"


def _pass_rates(
    files: Sequence[Path], min_reward: float, task: str | None
) -> tuple[dict[tuple[str, int], float], dict[str, tuple[Path, str]]]:
    """Return each task's rate by its name and index, and for each name a file and the task's id."""
    passes, origins, stops = defaultdict(list), {}, []
    for file in files:
        unnamed = _name_of(file, files)
        for episode in load_without_images(file):
            origins[name := episode.task or unnamed] = file, episode.task_id
            if task and name not in ("", task):  # for episodes with no name, `task` is an id
                continue
            stops.append(episode.stop)
            if episode.reward is not None:
                passes[name, episode.index].append(episode.reward >= min_reward)
    if task and task not in origins and [*origins] != [""]:
        raise InputError(f"the episodes have no task {task}; {suggestion(task, origins)}")
    note_limits("The pass rates", stops)
    return {key: fmean(own) for key, own in passes.items()}, origins


def _open_task(
    stack: ExitStack,
    file: Path,
    saved_id: str,
    name: str,
    given_id: str | None,
    changes: Mapping[str, Any],
    indices: Sequence[int],
) -> Opened:
    """An index means the same row only while the rows are as they were."""
    if run := _run_of(file):
        return _open_runs_task(stack, run, file, name, changes)
    record = read_record(file)
    settings = record.settings if record else {}
    if not (task_id := (given_id if not name else None) or settings.get("task") or saved_id):
        raise InputError(f"{file} does not name its task, so give its id as --task, and its arguments")
    if not record:
        note(f"{file} has no settings beside it, so its rows cannot be checked against the task's.", "yellow")
    kwargs = {**settings.get("arguments", {}), **changes}
    env = stack.enter_context(closing(open_test_task(task_id, 1, kwargs))).task_env
    for index in indices:
        is_there = 0 <= index < (env.num_tasks or index + 1)
        then = record.rows.get(str(index)) if record else None
        if not is_there or then not in (None, row_key(env.task_at(index), env)):
            raise InputError(f"row {index} of {task_id} has changed since {file} was saved")
    return task_id, kwargs, env


def _open_runs_task(
    stack: ExitStack, run: RunFolder, file: Path, name: str, changes: Mapping[str, Any]
) -> Opened:
    if changes:
        raise InputError(f"a run's task arguments are those in {run.config}")
    if (recipe := run.recipe()).algorithm.episodes and file.name.startswith("step"):
        raise InputError(f"{run.path} is an SFT run, so its training episodes have no pass rates")
    plan = stack.enter_context(plan_tasks(recipe, None, run.skipped()))
    if plan.fingerprint != run.settings()["versions"].get("rows"):
        raise InputError(f"the task's rows have changed since {run.path} began")
    is_set = file.absolute().parent.parent.name == "sets"
    sources = {own.name: own for own in (plan.eval_sets if is_set else plan.sources)}
    if not (source := sources.get(file.absolute().parent.name if is_set else name)):
        raise InputError(f"{run.config} no longer has the task of {file}")
    if file.name.startswith("step"):
        return source.settings.id, source.settings.kwargs, source.train_envs.task_env
    return source.settings.id, source.settings.kwargs | source.settings.eval_kwargs, source.eval_envs.task_env


def _write_rows(opened: Opened, indices: Sequence[int], out: Path) -> dict[str, Any]:
    task_id, _, env = opened
    loading = write_rows(*opened, indices, out)
    if env.has_splits and env.split == "test":
        note("These are test rows. To choose rows for training, evaluate with split=train.", "yellow")
    return {
        "rows": len(indices),
        "load_with": shlex.join([task_id, *loading]),
        "train_with": shlex.join([f"env.id={task_id}", *(f"env.kwargs.{own}" for own in loading)]),
    }


def _write_messages(
    files: Sequence[Path], chosen: set[tuple[str, int]], min_reward: float, per_task: int | None, out: Path
) -> dict[str, Any]:
    """With `per_task`, a file's best episodes go first."""
    written: Counter[tuple[str, int]] = Counter()
    seen, repeats, faults, tests = set[int](), 0, [], []
    with options.new_jsonl_file(out, "--messages") as target:
        assert target
        for file in files:
            before = len(seen)
            good, unnamed = whole_episodes(load_episodes(file), str(file), min_reward), _name_of(file, files)
            for episode in sorted(good, key=lambda own: (own.index, -(own.reward or 0), own.member)):
                key = episode.task or unnamed, episode.index
                if key not in chosen or written[key] == per_task:
                    continue
                try:
                    text = "".join(json.dumps(own) + "\n" for own in _conversations(episode))
                except InputError as error:
                    faults.append(describe(error))
                    continue
                if hash(text) in seen:
                    repeats += 1
                else:
                    seen.add(hash(text))
                    written[key] += 1
                    target.write(text)
            if len(seen) > before and _is_of_a_test(file):
                tests.append(str(file))
    if tests:
        names = ", ".join(tests)
        note(
            f"{names}: evaluated without split=train, so a model that learns from it has seen that test.",
            "yellow",
        )
    if faults:
        note(f"{len(faults)} episodes are left out. The first: {faults[0]}", "yellow")
    if not written:
        raise InputError(f"no episode has a --min-reward of {min_reward:g}, with no reply that was cut off")
    if repeats:
        note(f"{repeats} episodes repeat another word for word, and are left out.", "dim")
    return {
        "conversations": written.total(),
        "tasks": len(written),
        "repeats": repeats,
        "left_out": len(faults),
    }


def _conversations(episode: Trajectory) -> Iterator[dict[str, Any]]:
    """A worked example in the prompt gets OpenAI's `weight` of 0, so that it is not trained on."""
    for history in episode.histories():
        said: list[Message] = [episode.messages[place] for place in history.places]
        replies = [place for place, own in enumerate(said) if own["role"] == "assistant"]
        if replies and replies[-1] >= history.opening:
            native = demonstration(
                0, said[: replies[-1] + 1], history.tools, f"task {episode.index}"
            ).messages
            ordinary = [
                {key: own[key] for key in _ORDINARY_KEYS if own.get(key) is not None}
                | ({"weight": 0} if own["role"] == "assistant" and place < history.opening else {})
                for place, own in enumerate(native)
            ]
            yield {"messages": ordinary} | ({"tools": history.tools} if history.tools else {})
