"""`toolgym eval`"""

import asyncio
import dataclasses
import json
from contextlib import closing
from pathlib import Path
from typing import Annotated, TextIO

import typer
from typer import Option

from toolgym import ToolgymError
from toolgym.data.sources import warn_of_bad_rows
from toolgym.registry import open_test_task
from toolgym_agent import Budget, Scores, StopReason, Trajectory, score
from toolgym_agent.budget import WhenFull
from toolgym_agent.rollouts import Player
from toolgym_agent.storage import write_episodes
from toolgym_cli import options
from toolgym_cli.policies import open_policy
from toolgym_cli.saved_eval import saved_eval
from toolgym_cli.terminal import note, plain, progress_bars, stdout
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.config.sections import ENV_SECONDS
from toolgym_trainer.run.signals import Stop, StoppedError

_GENERATED_TASKS = 64


def evaluate(
    task_id: options.TaskId,
    model: Annotated[str, Option(help=options.MODEL_HELP)],
    arguments: options.TaskArguments = None,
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
    out: Annotated[Path | None, Option(help="A new .jsonl file for the episodes.")] = None,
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
    """Score a model on a task's test split."""
    kwargs = parse_overrides(arguments or ())
    if temperature is None:
        temperature = 0.0 if samples == 1 else 1.0
    budget = Budget(
        max_reply_tokens=max_tokens,
        max_turns=max_turns,
        max_seconds=max_seconds,
        max_context_tokens=max_context,
        when_full=when_full,
        max_thinking_tokens=max_thinking,
        notice_at=notice_at,
        **parse_overrides([f"unfinished={unfinished}"]),
    )

    settings: dict[str, object] = {
        "task": task_id,
        "arguments": kwargs,
        "model": model,
        "body": body,
        "samples": samples,
        "image_kwargs": image_kwargs,
    }
    settings |= {"temperature": temperature, "seed": seed, **dataclasses.asdict(budget)}
    stop = Stop("Stopping.")

    async def play_the_rest(file: TextIO | None) -> None:
        def on_episode(episode: Trajectory) -> None:
            episodes.append(episode)
            bars.advance(bar)
            if file:
                write_episodes(file, [episode])

        done = {episode.index for episode in episodes}
        if not (left := {index: index for index in indices if index not in done}):
            return
        async with open_policy(
            model, base_url, temperature, timeout, body, envs, [*left], image_kwargs
        ) as policy:
            player = Player(envs, policy, budget, on_episode=on_episode)
            player.expect_only(indices)
            with progress_bars() as bars, stop.listening():
                bar = bars.add_task("episodes", total=len(indices) * samples, completed=len(episodes))
                await stop.unless_stopped(player.play_batch(left, samples, seed))
        player.check_whole_job(episodes)

    with closing(open_test_task(task_id, concurrency, {"slot_timeout": env_timeout} | kwargs)) as envs:
        rows = envs.task_env.num_tasks
        indices = range((tasks or _GENERATED_TASKS) if rows is None else min(tasks or rows, rows))
        with saved_eval(out, resume, settings, envs.task_env, indices) as (episodes, file):
            try:
                asyncio.run(play_the_rest(file))
            except (StoppedError, ToolgymError) as error:
                if any(episode.reward is not None for episode in episodes):
                    _show(episodes, len(indices), as_json, is_partial=True)
                    note(f"A partial score favours quick episodes.{' Go on with --resume.' * bool(out)}")
                raise stop.as_exit() if isinstance(error, StoppedError) else error from None
    _show(episodes, len(indices), as_json, is_partial=False)
    if any(episode.stop is StopReason.ERROR for episode in episodes):
        raise typer.Exit(1)


def _show(episodes: list[Trajectory], tasks: int, as_json: bool, is_partial: bool) -> None:
    scores = score(sorted(episodes, key=lambda episode: (episode.index, episode.member)))
    scores = dataclasses.replace(scores, missing_tasks=tasks - scores.tasks)
    skipped = {own.index: own.reason for own in episodes if own.stop is StopReason.SKIPPED}
    warn_of_bad_rows(skipped, "the evaluation")
    if as_json:
        print(
            json.dumps(dataclasses.asdict(scores) | {"skipped": sorted(skipped), "partial": is_partial}),
            flush=True,
        )
    else:
        stdout.print(plain("partial result\n" * is_partial + _report(scores)))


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
