"""`toolgym eval`"""

import asyncio
import json
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from toolgym import InputError, ToolgymError
from toolgym.errors import describe
from toolgym_agent import Scores
from toolgym_agent.budget import WhenFull
from toolgym_cli import options
from toolgym_cli.evaluation.job import Job, Policies, open_envs
from toolgym_cli.evaluation.saved import note_limits
from toolgym_cli.evaluation.suite import (
    ModelSettings,
    Suite,
    TaskSettings,
    is_suite,
    make_suite,
    naming,
    only_of,
    read_suite,
)
from toolgym_cli.policies import require_model
from toolgym_cli.terminal import note, plain, show_table, stdout
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.config.recipe import validated
from toolgym_trainer.config.sections import ENV_SECONDS
from toolgym_trainer.run.signals import Stop, StoppedError

Jobs = Mapping[str, Mapping[str, Job]]  # by model, and then by task


def evaluate(
    context: typer.Context,
    task_id: Annotated[
        str,
        Argument(metavar="ID | SUITE.yaml", help="A task's id or module:id, or a file of models and tasks."),
    ],
    arguments: options.TaskArguments = None,
    models: Annotated[
        list[str] | None, Option("--model", help=f"{options.MODEL_HELP} Repeat it for more.")
    ] = None,
    base_url: options.BaseUrl = None,
    timeout: options.Timeout = 300.0,
    body: options.Body = None,
    tasks: Annotated[int | None, Option(min=1, help="How many tasks. [default: all rows, or 64]")] = None,
    samples: Annotated[int, Option(min=1, max=65_536, help="Episodes for each task, for pass@k.")] = 1,
    temperature: Annotated[
        float | None, Option(min=0, help="[default: 0, or 1 with several samples]")
    ] = None,
    max_tokens: options.MaxTokens = 512,
    max_turns: Annotated[int | None, Option(min=1, help="A tighter limit than the task's own.")] = None,
    max_seconds: Annotated[float | None, Option(help="The time that an episode may take in its env.")] = None,
    max_context: Annotated[int | None, Option(min=1, help="A window of so many tokens.")] = None,
    when_full: Annotated[WhenFull, Option(help="What to do when the window is full.")] = "stop",
    concurrency: Annotated[int, Option(min=1, max=16_384, help="Episodes at a time.")] = 32,
    seed: options.Seed = 0,
    out: Annotated[
        Path | None,
        Option(help="A new .jsonl file for the episodes; for a suite or several models, a folder."),
    ] = None,
    as_json: options.Json = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the episodes that --out holds.")] = False,
    unfinished: Annotated[
        str,
        Option(help="For an episode that meets a limit before it answers: lowest, skip, grade or a reward."),
    ] = "lowest",
    env_timeout: Annotated[
        float, Option(min=0.001, help="Seconds after which a tool or verifier that hangs fails its episode.")
    ] = ENV_SECONDS,
    max_thinking: Annotated[int | None, Option(min=1, help="Close a thought after so many tokens.")] = None,
    notice_at: Annotated[
        float | None, Option(help="Tell the model to finish once this share of its budget is left.")
    ] = None,
    image_kwargs: options.ImageSettings = None,
) -> None:
    """Score a model on a task's test split, or several models on a suite of tasks."""
    values = context.params | parse_overrides([f"unfinished={unfinished}"])
    flags = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }
    out = out and out.expanduser()
    if is_suite(task_id):
        if arguments:
            raise InputError(
                f"in a suite, a task's arguments go under its kwargs, so {arguments[0]} is not used"
            )
        _score_suite(read_suite(task_id, models or (), flags), out, resume, as_json)
        return
    if not models:
        raise InputError("name the model with --model")
    task = {"id": task_id, "kwargs": parse_overrides(arguments or ())}
    if models[1:]:
        _score_suite(make_suite(models, [task], {}, flags), out, resume, as_json)
        return
    model = validated(ModelSettings, only_of(ModelSettings, flags) | {"model": models[0]})
    settings = validated(TaskSettings, only_of(TaskSettings, flags) | task)
    with open_envs(settings) as envs:
        _score_one(Job(model, settings, envs, out), resume, as_json)


def _score_one(job: Job, resume: bool, as_json: bool) -> None:
    async def play() -> None:
        async with Policies(job.model) as policies:
            await job.play(policies, resume, stop)

    def show() -> None:
        result = job.result()
        if as_json:
            print(json.dumps(result), flush=True)
        else:
            stdout.print(plain("partial result\n" * result["partial"] + _report(job.scores())))

    stop = Stop("Stopping.")
    try:
        asyncio.run(play())
    except (StoppedError, ToolgymError) as error:
        if job.has_score:
            show()
            note(f"A partial score favours quick episodes.{' Go on with --resume.' * bool(job.out)}")
        raise stop.as_exit() if isinstance(error, StoppedError) else error from None
    show()
    if job.has_failures:
        raise typer.Exit(1)


def _score_suite(suite: Suite, out: Path | None, resume: bool, as_json: bool) -> None:
    """A model or task that fails costs only its own cells."""
    stop = Stop("Stopping.")
    errors: dict[tuple[str, str], str] = {}

    async def play() -> None:
        for model, by_task in jobs.items():
            async with Policies(suite.models[model]) as policies:
                for task, job in by_task.items():
                    note(f"{model} on {task}", "dim")
                    try:
                        await job.play(policies, resume, stop)
                    except ToolgymError as error:
                        errors[model, task] = describe(error, 1000)
                        note(f"error: {model} on {task}: {errors[model, task]}", "red")

    with ExitStack() as stack:
        jobs = _open_jobs(stack, suite, out, resume)
        try:
            asyncio.run(play())
        except StoppedError:
            raise stop.as_exit() from None
        finally:
            _show_suite(jobs, errors, as_json)
            has_failures = any(job.has_failures for by_task in jobs.values() for job in by_task.values())
            if out and has_failures:
                note("Once the cause is mended, --resume plays what is missing.")
    if has_failures:
        raise typer.Exit(1)
    if out and len(jobs) > 1:
        note(f"To compare two: toolgym compare {shlex.join(str(out / name) for name in [*jobs][:2])}", "dim")


def _open_jobs(stack: ExitStack, suite: Suite, out: Path | None, resume: bool) -> Jobs:
    """All that can be checked is, before the first model loads."""
    if resume and not out:
        raise InputError("--resume needs --out, the folder of the evaluation to go on with")
    if out and (out.is_file() or out.suffix == ".jsonl"):
        raise InputError(f"with a suite or several models, --out names a folder, and not {out}")
    files = {
        (model, task): out and out / model / f"{task}.jsonl" for model in suite.models for task in suite.tasks
    }
    if not resume and (taken := next((file for file in files.values() if file and file.exists()), None)):
        raise InputError(f"{taken} exists already; go on with --resume, or name another folder")
    envs = {}
    for name, task in suite.tasks.items():
        with naming(f"tasks.{name}"):
            envs[name] = stack.enter_context(open_envs(task))
    for name, model in suite.models.items():
        if not model.base_url:
            with naming(f"models.{name}"):
                require_model(model.model)
    return {
        name: {task: Job(model, suite.tasks[task], envs[task], files[name, task], task) for task in envs}
        for name, model in suite.models.items()
    }


def _show_suite(jobs: Jobs, errors: Mapping[tuple[str, str], str], as_json: bool) -> None:
    results: dict[str, dict[str, Any]] = {model: {} for model in jobs}
    for model, by_task in jobs.items():
        for task, job in by_task.items():
            note_limits(f"{model} on {task}", [episode.stop for episode in job.episodes])
            error = {"error": errors[model, task]} if (model, task) in errors else {}
            results[model][task] = (
                job.result() if job.has_score else {"mean": None, "partial": True}
            ) | error
    if as_json:
        print(json.dumps(results), flush=True)
        return
    rows = [["", "tasks", *jobs]]
    for task, job in next(iter(jobs.values())).items():
        cells, samples = [by_task[task] for by_task in results.values()], job.task.samples
        rows.append([task, str(len(job.indices)), *map(_cell, cells)])
        if samples > 1:
            rates = (cell.get("pass_at", {}).get(samples) for cell in cells)
            rows.append([f"  pass@{samples}", "", *("" if rate is None else f"{rate:.3f}" for rate in rates)])
    show_table(rows)
    note("Each cell is the mean reward, with its 95% interval.", "dim")


def _cell(result: Mapping[str, Any]) -> str:
    if result["mean"] is None:
        return "failed" if "error" in result else "not run"
    interval = " ({:.3f} to {:.3f})".format(*result["interval"]) if result["interval"] else ""
    lacks = f", lacks {result['missing_tasks']} tasks" * bool(result["missing_tasks"])
    return f"{result['mean']:.3f}{interval}{lacks}{', partial' * result['partial']}"


def _report(scores: Scores) -> str:
    interval = "  (95% interval {:.3f} to {:.3f})".format(*scores.interval) if scores.interval else ""
    stops = ", ".join(f"{count} {stop}" for stop, count in scores.stops.items())
    lines = [
        f"reward   {scores.mean:.3f}{interval}",
        *(f"{f'pass@{k}':<8} {rate:.3f}" for k, rate in scores.pass_at.items()),
        *(f"{name:<8} {mean:.3f}" for name, mean in (scores.seats | scores.parts).items()),
        f"tasks    {scores.tasks}"
        + f"  ({scores.missing_tasks} more have no score)" * bool(scores.missing_tasks),
        f"episodes {scores.episodes}  ({stops})",
    ]
    return "\n".join(lines)
