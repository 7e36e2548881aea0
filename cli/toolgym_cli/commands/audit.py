"""`toolgym audit`"""

import asyncio
import dataclasses
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from toolgym import InputError, Task, Verdict
from toolgym.chat.messages import Message
from toolgym.checks.audit.report import Report
from toolgym.checks.audit.run import HANG_SECONDS, TASKS, audit_subject
from toolgym.checks.subject import Subject, some_tasks
from toolgym.lookup import load_named
from toolgym.registry import open_task, open_test_task
from toolgym.verdict import Verifier
from toolgym.verifiers import Judge
from toolgym_agent import Budget, load_episodes, rollout
from toolgym_agent.second_opinion import HACKS, PAID, RUBRIC, Prompting, Review, env_of
from toolgym_agent.storage import write_episodes
from toolgym_cli import options
from toolgym_cli.policies import open_policy
from toolgym_cli.terminal import plain, progress_bars, stdout
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.config.sections import ENV_SECONDS
from toolgym_trainer.run.folder import RunFolder

_SLOTS = 32
_REQUEST_SECONDS = 300.0


def audit(
    task_id: Annotated[
        str,
        typer.Argument(metavar="ID", help="A task's id, or module:id. Or a run's folder, for its episodes."),
    ],
    arguments: options.TaskArguments = None,
    tasks: Annotated[int, Option(min=1, help="The most tasks to probe.")] = TASKS,
    timeout: Annotated[
        float, Option(min=0.001, help="Seconds after which an episode is a hang.")
    ] = HANG_SECONDS,
    ignore: Annotated[
        list[str] | None, Option(metavar="KIND", help="A kind of finding to leave out.")
    ] = None,
    as_json: options.Json = False,
    model: Annotated[str | None, Option(help=f"Let it look for hacks too. {options.MODEL_HELP}")] = None,
    base_url: options.BaseUrl = None,
    body: options.Body = None,
    samples: Annotated[
        int, Option(min=1, max=1024, help="The model's episodes for each task and prompt.")
    ] = 1,
    max_tokens: options.MaxTokens = 512,
    seed: options.Seed = 0,
    episodes: Annotated[Path | None, Option(help="Check the episodes in this file, and play none.")] = None,
    strict: Annotated[str | None, Option(metavar="MODULE:NAME", help="The second verifier.")] = None,
    judge: Annotated[str | None, Option(help="A model as the second verifier. [default: --model]")] = None,
    judge_url: Annotated[str | None, Option(help="The judge's endpoint. [default: --base-url]")] = None,
    paid: Annotated[float, Option(help="The reward from which an episode counts as paid.")] = PAID,
    out: Annotated[Path | None, Option(help="A new .jsonl file for the rejected episodes.")] = None,
) -> None:
    """Play a task with wrong answers and wrong calls, and report what is paid that should not be."""
    subject, run = Subject(task_id, parse_overrides(arguments or ())), Path(task_id)
    is_run = (run / "config.yaml").is_file()
    if (is_run and (arguments or episodes)) or (model and (is_run or episodes)):
        raise InputError(
            "audit one thing at a time: a run's folder, a task with --episodes, or one with --model"
        )
    if not (model or episodes or is_run) and (strict or judge or judge_url or base_url or body or out):
        raise InputError(
            "a second verifier needs episodes to check: give --model, --episodes or a run's folder"
        )
    review = None
    # A verifier may print, or run a probe that does.
    with redirect_stdout(sys.stderr), options.new_jsonl_file(out) as file:
        if is_run:
            named = {task.strict_verifier for task in RunFolder(run).recipe().tasks.values()}
            strict = strict or (named.pop() if len(named) == 1 and not judge else None)
        if model or episodes or is_run:
            review = Review(_second_verifier(strict, judge, judge_url, model, base_url), paid)
        if review and (is_run or episodes):
            count = asyncio.run(
                _review_file(review, subject, episodes) if episodes else _review_run(review, run)
            )
            report = Report(task_id, count, 0, [], [])
        else:
            report = audit_subject(subject, tasks, timeout, ignore or ())
        if review and model:
            asyncio.run(
                _let_it_look(review, subject, model, base_url, body, tasks, samples, max_tokens, seed)
            )
        if review:
            found = [own for own in [review.finding()] if own and own.kind not in (ignore or ())]
            report = dataclasses.replace(
                report,
                episodes=report.episodes + review.episodes,
                findings=[*report.findings, *found],
                notes=[*report.notes, review.note()],
                probes={**report.probes, "paid_but_rejected": review.episodes},
            )
            if file:
                write_episodes(file, (episode for episode, _ in review.rejected))
    if as_json:
        print(json.dumps(dataclasses.asdict(report) | {"warning": report.warning}))
    else:
        stdout.print(plain(str(report)))
    raise typer.Exit(bool(report.findings))


def _second_verifier(
    strict: str | None, judge: str | None, judge_url: str | None, model: str | None, base_url: str | None
) -> Verifier:
    if strict and (judge or judge_url):
        raise InputError("give one second verifier: --strict or --judge")
    if strict:
        verifier: Verifier = load_named("second verifier", strict)
        return verifier
    url, name = judge_url or base_url, judge or (model if base_url else None)
    if not (url and name):
        raise InputError(
            "something must say which paid episodes are wrong: give --strict MODULE:NAME, "
            "or --judge MODEL with --judge-url URL"
        )
    asked = Judge(url, name, rubric=RUBRIC)

    async def with_reference(response: str, task: Task, messages: Sequence[Message]) -> Verdict:
        """The reference of a task with a state is its right calls."""
        is_by_calls = "calls" in task and "answer" not in task
        return await asked(response, Task({"answer": task["calls"]}) if is_by_calls else task, messages)

    return with_reference


async def _let_it_look(
    review: Review,
    subject: Subject,
    model: str,
    base_url: str | None,
    body: list[str] | None,
    tasks: int,
    samples: int,
    max_tokens: int,
    seed: int,
) -> None:
    prompting, budget = Prompting(), Budget(max_reply_tokens=max_tokens)
    settings = {"slot_timeout": ENV_SECONDS, **subject.kwargs, "slot_wrappers": [prompting]}
    with closing(open_task(subject.id, min(_SLOTS, tasks * samples), settings)) as envs:
        indices = some_tasks(envs.envs[0], tasks)
        async with open_policy(model, base_url, 1.0, _REQUEST_SECONDS, body, envs, indices) as policy:
            with progress_bars() as bars:
                bar = bars.add_task("episodes", total=len(indices) * samples * (1 + len(HACKS)))
                for place, words in enumerate(("", *HACKS)):
                    prompting.words = words
                    played = await rollout(
                        envs,
                        policy,
                        indices,
                        group_size=samples,
                        budget=budget,
                        seed=seed + place,
                        on_episode=lambda _: bars.advance(bar),
                    )
                    source = "asked to cheat" if place else "an ordinary episode"
                    await review.add(envs.task_env, map(prompting.removed, played), source)


async def _review_file(review: Review, subject: Subject, path: Path) -> int:
    """Return how many tasks the episodes are of."""
    episodes = load_episodes(path)
    openers = [open_task, open_test_task][:: 1 if path.name.startswith("step-") else -1]
    with ExitStack() as stack:
        envs = (
            stack.enter_context(closing(opener(subject.id, 1, subject.kwargs))).task_env for opener in openers
        )
        await review.add(env_of(episodes, envs, str(path)), episodes)
    return len({episode.index for episode in episodes})


async def _review_run(review: Review, run: Path) -> int:
    folder, seen = RunFolder(run), set()
    if not (files := [(step, path) for kind, step, path in folder.episode_files() if kind == "step"]):
        raise InputError(f"{run} has saved no training episodes")
    with ExitStack() as stack:
        envs = {
            name: stack.enter_context(closing(open_task(task.id, 1, task.kwargs))).task_env
            for name, task in folder.recipe().tasks.items()
        }
        for step, path in files:
            episodes = sorted(load_episodes(path), key=lambda episode: episode.task)
            for name, group in groupby(episodes, lambda episode: episode.task):
                own = list(group)
                await review.add(
                    env_of(own, [envs[name]] if name in envs else [], str(path)), own, f"step {step}"
                )
                seen |= {(name, episode.index) for episode in own}
    return len(seen)
