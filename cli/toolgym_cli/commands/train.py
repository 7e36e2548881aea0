"""`toolgym train`"""

import json
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from rich.progress import Progress
from typer import Argument, Exit, Option

import toolgym_trainer
from toolgym import InputError
from toolgym_agent import Trajectory, score
from toolgym_cli.commands.dry_run import show_dry_run
from toolgym_cli.options import Json
from toolgym_cli.terminal import note, plain, progress_bars, show_episode, stderr, stdout
from toolgym_trainer.config.recipe import change_recipe
from toolgym_trainer.run.branching import find_branch_point
from toolgym_trainer.run.changes import HOUSEKEEPING, changes_between
from toolgym_trainer.run.folder import RunFolder

_MOST_GPU_GIB = 10_000  # a larger number was probably given in MiB or bytes


def train(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE] [KEY=VALUE]...",
            help="A shipped recipe or a YAML file, by default the quick start; then settings to change.",
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="A new folder for the run.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out from its last checkpoint.")
    ] = False,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Check the recipe, play one episode of each task, and estimate memory."),
    ] = False,
    as_json: Json = False,
    gpu_memory: Annotated[
        float | None,
        Option(metavar="GIB", help="With --dry-run: check for another machine, whose GPUs have this size."),
    ] = None,
    branch_from: Annotated[
        Path | None,
        Option(
            "--from", help="Branch off a run's checkpoint, with its recipe, optimizer and place in the data."
        ),
    ] = None,
) -> None:
    """Train a model on a task."""
    overrides = [argument for argument in arguments or () if "=" in argument]
    names = [argument for argument in arguments or () if "=" not in argument]
    if len(names) > 1:
        raise InputError(f"expected key=value, not {names[1]!r}")
    if gpu_memory is not None and not dry_run:
        raise InputError("--gpu-memory goes with --dry-run")
    if gpu_memory is not None and not 0 < gpu_memory < _MOST_GPU_GIB:
        raise InputError(f"--gpu-memory is one GPU's size in GiB, such as 80, not {gpu_memory:g}")
    source = names[0] if names else None
    folder = RunFolder(out.expanduser()) if out else None
    # Housekeeping settings do not describe a run, so the folder's name was probably mistyped.
    describes_a_run = any(re.split(r"[.=]", override)[0] not in HOUSEKEEPING for override in overrides)
    is_resumed = resume and folder and folder.config.exists()
    if branch_from and not is_resumed:
        parent, step = find_branch_point(branch_from)
        then = parent.recipe_after(step)
        recipe = toolgym_trainer.load_recipe(source, overrides) if source else change_recipe(then, overrides)
        changes_between(then, recipe, branching=True)
    elif resume and folder and source is None and (is_resumed or not describes_a_run):
        recipe = folder.recipe(overrides)
    else:
        recipe = toolgym_trainer.load_recipe(source, overrides)
    if dry_run:
        resumed = folder if is_resumed else None
        if folder and not resumed:
            folder.check_unused()
        if not show_dry_run(recipe, as_json, resumed, gpu_memory):
            raise Exit(1)
        return
    if out is None:
        raise InputError("name a folder for the run with --out, or try the recipe with --dry-run")
    with progress_bars() as bars:
        summary = toolgym_trainer.train(
            recipe, out, resume=resume, monitor=_Display(bars, out), branch_from=branch_from
        )
    if not summary:  # one of torchrun's other ranks
        return
    if as_json:
        print(json.dumps(summary))
        return
    _show_summary(summary, out)


def _show_summary(summary: Mapping[str, Any], out: Path) -> None:
    if summary["eval_after"] is None:
        change = f"{summary['eval_loss_before']:.3f} -> {summary['eval_loss_after']:.3f}"
        stdout.print(plain(f"held-out loss {change}", "bold"))
    else:
        change = f"{summary['eval_before']:.3f} -> {summary['eval_after']:.3f}"
        pass_at = _pass_at(summary.get("eval_after_pass_at"))
        stdout.print(
            plain(
                f"test reward {change} on {summary['eval_tasks']} unseen tasks{pass_at}",
                "bold",
            )
        )
    for when in ("before", "after"):
        if missing := summary.get(f"eval_{when}_missing_tasks"):
            stdout.print(plain(f"  the reward {when} training lacks {missing} of them"))
    if skipped := summary.get("skipped_rows"):
        stdout.print(plain(f"{skipped} rows were left out at some point: see {out / 'skipped.jsonl'}"))
    for name, after in summary.get("eval_after_by_task", {}).items():
        stdout.print(plain(f"  {name} {summary['eval_before_by_task'][name]:.3f} -> {after:.3f}"))
    for name, after in summary.get("eval_after_sets", {}).items():
        before = summary.get("eval_before_sets", {}).get(name)
        change = (f"{before['reward']:.3f} -> " if before else "") + f"{after['reward']:.3f}"
        stdout.print(plain(f"  set {name} {change}{_pass_at(after.get('pass_at'))}"))
    if summary["best_step"] == 0:
        stdout.print(plain("No checkpoint beat the starting weights.", "yellow"))
    stdout.print(plain(f"model: {out / summary['checkpoint']}"))


def _pass_at(rates: Mapping[str, float] | None) -> str:
    return "".join(f", pass@{k} {rate:.3f}" for k, rate in list((rates or {}).items())[-1:])


def _reward(metrics: Mapping[str, Any]) -> str:
    return "unscored" if metrics["reward"] is None else f"{metrics['reward']:.2f}"


class _Display(toolgym_trainer.Monitor):
    """A line for each step, above bars that show only on a terminal."""

    def __init__(self, bars: Progress, out: Path) -> None:
        self._out = out
        self._bars = bars
        self._steps_bar = bars.add_task("steps", visible=False)
        self._phase_bar = bars.add_task("starting", total=None)
        self._steps = 0
        self._started = time.monotonic()

    def on_start(self, description: str, steps_done: int, steps: int) -> None:
        note(f"Training {description}" + (f", after step {steps_done}" if steps_done else ""), "bold")
        note(f"To watch it: toolgym view {shlex.quote(str(self._out))}", "dim")
        self._steps = steps
        self._bars.update(self._steps_bar, completed=steps_done, total=steps, visible=True)

    def on_phase(self, name: str, episodes: int | None) -> None:
        self._bars.remove_task(self._phase_bar)
        self._phase_bar = self._bars.add_task(name, total=episodes)

    def on_episode(self, episode: Trajectory) -> None:
        self._bars.advance(self._phase_bar)

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        self._bars.advance(self._steps_bar)
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        is_played = metrics["entropy"] is not None or not metrics["groups_trained"]
        tasks = metrics.get("by_task", {}) if is_played else {}
        by_task = (f"  {name} {_reward(each)}" for name, each in tasks.items())
        by_seat = (f"  {seat} {reward:.2f}" for seat, reward in metrics.get("by_seat", {}).items())
        gap = "" if metrics["logprob_gap"] is None else f"gap {metrics['logprob_gap']:.0e}  "
        stale = f"stale {metrics['staleness']:.1f}  " if metrics["staleness"] else ""
        kl = f"kl {metrics['kl']:.3f}  " if "kl" in metrics else ""
        loss = f"loss {metrics['loss']:.3f}  " if metrics["entropy"] is None else ""  # nothing was sampled
        loss += f"held out {metrics['eval_loss']:.3f}  " if "eval_loss" in metrics else ""
        played = f"reward {_reward(metrics)}  groups {metrics['groups_trained']}/{metrics['groups']}  "
        note(
            f"step {metrics['step']:>{len(str(self._steps))}}/{self._steps}  "
            f"{played * is_played}"
            f"grad {metrics['grad_norm']:5.2f}  "
            f"{loss}{gap}{stale}{kl}{minutes}:{seconds:02d}{''.join([*by_task, *by_seat])}"
        )

    def on_eval(self, step: int, episodes: Sequence[Trajectory]) -> None:
        when = f"after step {step}" if step else "before training"
        scores = score(episodes)
        missing = f", without {scores.missing_tasks} of its tasks" * bool(scores.missing_tasks)
        note(f"Test reward {when}: {scores.mean:.3f}{missing}", "bold")
        if step in (0, self._steps):
            show_episode(stderr, episodes[0])

    def on_warning(self, warning: Mapping[str, Any], examples: Sequence[Trajectory]) -> None:
        note(f"Warning: {warning['text']}", "bold yellow")
        show_episode(stderr, examples[0])
