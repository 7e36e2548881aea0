"""A new run that starts as a copy of another at one of its checkpoints, and is then resumed."""

from pathlib import Path

from toolgym.errors import InputError
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.run.changes import changes_between
from toolgym_trainer.run.folder import RunFolder, config_text
from toolgym_trainer.system import files


def find_branch_point(source: Path) -> tuple[RunFolder, int]:
    """`source` is one of a run's checkpoints, or a run, which stands for its last."""
    source = source.expanduser()
    run = RunFolder(source if (source / "config.yaml").is_file() else source.absolute().parent.parent)
    by_path = {run.checkpoints.path(step).absolute(): step for step in run.checkpoints.steps}
    step = run.checkpoints.last if run.path == source else by_path.get(source.absolute())
    if not run.config.is_file() or not step:
        kept = f"; the run has those of steps {', '.join(map(str, by_path.values()))}" * bool(by_path)
        raise InputError(f"{source} is neither a run with a checkpoint nor one of a run's checkpoints{kept}")
    return run, step


def branch(source: Path, folder: RunFolder, recipe: Recipe, rows: str) -> None:
    parent, step = find_branch_point(source)
    changes = changes_between(parent.recipe_after(step), recipe, branching=True)
    parent.check_sources(recipe, rows, may_differ="algorithm.reference")
    if recipe.steps <= step:
        raise InputError(f"{source} is at step {step} already, so set steps to more than that")
    if folder.logs.exists():  # of a start that failed
        files.remove(folder.path)
    with files.atomically(folder.path.absolute()) as unfinished:
        parent.copy_history(step, unfinished)
        copy = RunFolder(unfinished)
        copy.note_changes([{"key": "run", "from": str(parent.path), "to": str(folder.path)}, *changes])
        files.write_text(copy.config, config_text(recipe, rows))


def undo_branch(folder: RunFolder) -> None:
    """For a branch that could not start, so that the mended command can use the folder. Logs stay."""
    kept = (folder.logs, folder.lock_file) if folder.logs.exists() else ()
    for path in {*folder.path.iterdir()} - {*kept}:
        files.remove(path)
