"""`train`: from a recipe to a run, and its end."""

import asyncio
import functools
import logging
import os
import signal
from collections.abc import Callable, Coroutine, Mapping
from concurrent import futures
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path
from typing import Any, cast

from toolgym.errors import InputError
from toolgym_trainer.config.recipe import Recipe, load_recipe, validate_recipe, with_default_loss
from toolgym_trainer.interface import make_backend
from toolgym_trainer.reporting.monitor import Monitor, Monitors
from toolgym_trainer.rollout.tasks import TaskPlan, plan_tasks
from toolgym_trainer.run.branching import branch, find_branch_point, undo_branch
from toolgym_trainer.run.folder import RunFolder, SkippedRow
from toolgym_trainer.run.signals import Stop, StoppedError
from toolgym_trainer.run.status import keeping_status
from toolgym_trainer.system.cluster import connected
from toolgym_trainer.system.process import require_train_extra, torchrun_rank

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    monitor: Monitor | None = None,
    branch_from: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train, fill the run folder `out`, and return what its summary.json holds.

    On Ctrl-C, SIGTERM or SIGHUP it saves, and raises `KeyboardInterrupt` or `SystemExit`. Under torchrun,
    every rank calls this, and all but the first return an empty dict.

    Args:
        recipe: The settings, a YAML file of them, or a shipped recipe's name.
        resume: Continue the run in `out`, if there is one. Otherwise `out` must be new or empty.
        branch_from: Another run's checkpoint, to go on from with its optimizer and its place in the data.
    """
    if not isinstance(recipe, Recipe):
        recipe = validate_recipe(recipe) if isinstance(recipe, Mapping) else load_recipe(recipe)
    if torchrun_rank():
        _serve_as_rank(recipe)
        return {}
    folder, stop = RunFolder(Path(out).expanduser()), Stop()
    monitors = cast(Monitor, Monitors(monitor or Monitor(), recipe.monitors))
    if resume and not folder.config.exists():
        if not branch_from:
            logger.warning("%s holds no run yet, so this one starts from the beginning.", folder.path)
        resume = False
    if not resume:
        folder.check_unused()
    recipe = with_default_loss(recipe, folder.recipe() if resume else None)
    with ExitStack() as stack:
        stack.callback(folder.unlock)
        source = None if resume or not branch_from else Path(branch_from)
        plan = _open_tasks(stack, recipe, (find_branch_point(source)[0] if source else folder).skipped())
        undo = None if resume else functools.partial(undo_branch, folder) if source else folder.undo_create
        if source:
            branch(source, folder, recipe, plan.fingerprint)
            resume = True
        (folder.check_resumable if resume else folder.create)(recipe, plan.fingerprint)
        try:
            return _run_to_end(_run(recipe, plan, folder, resume, monitors, stop, undo), stop)
        except StoppedError:
            raise stop.as_exit() from None


def _serve_as_rank(recipe: Recipe) -> None:
    require_train_extra()
    backend = make_backend(recipe.backend.name, recipe.model, recipe.backend.kwargs)
    if not hasattr(backend, "serve"):
        raise InputError(
            f"the backend {recipe.backend.name} has no use for torchrun's ranks: set backend.name=fsdp"
        )
    backend.serve()


def _open_tasks(stack: ExitStack, recipe: Recipe, skipped: list[SkippedRow]) -> TaskPlan:
    workers = recipe.rollout.workers
    if workers or recipe.ray_address or recipe.backend.kwargs.get("launcher") == "ray":
        stack.enter_context(connected(recipe.ray_address))
    if not workers:
        return stack.enter_context(plan_tasks(recipe, None, skipped))
    from toolgym_trainer.rollout.env_workers import EnvWorkers

    return stack.enter_context(
        plan_tasks(recipe, stack.enter_context(closing(EnvWorkers(workers))).slot_wrapper, skipped)
    )


def _run_to_end(work: Coroutine[Any, Any, dict[str, Any]], stop: Stop) -> dict[str, Any]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has a loop of its own on this thread
        with futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(lambda: asyncio.run(work))
            try:
                futures.wait([running])
            except KeyboardInterrupt:
                stop.request(signal.SIGINT)
            return running.result()
    return asyncio.run(work)


async def _run(
    recipe: Recipe,
    plan: TaskPlan,
    folder: RunFolder,
    resume: bool,
    monitor: Monitor,
    stop: Stop,
    undo: Callable[[], None] | None,
) -> dict[str, Any]:
    """`undo` frees a new folder, if the run cannot start."""
    async with AsyncExitStack() as stack:
        try:
            monitor.on_phase("loading", None)
            require_train_extra()
            from toolgym_trainer.assembly import assemble  # seconds of imports, so after the quick checks

            loop, description = await assemble(stack, recipe, plan, folder, monitor, stop)
        except Exception:
            if undo:
                undo()
            raise
        if resume:
            folder.rewind(recipe, plan.fingerprint)
        names = ", ".join(source.name or source.settings.id for source in plan.sources)
        names = names or str(recipe.algorithm.episodes)
        with stop.listening(), keeping_status(folder):
            monitor.on_start(f"{recipe.model} on {names} ({description})", loop.steps_done, recipe.steps)
            summary = await loop.run() | {"backend": description}
            folder.save_summary(summary)
        return summary
