"""`toolgym train --dry-run`"""

import json
from dataclasses import asdict

from toolgym_cli.terminal import note, plain, show_episode, stdout
from toolgym_trainer import Recipe
from toolgym_trainer.extra import require_train_extra
from toolgym_trainer.run_folder import RunFolder


def show_dry_run(recipe: Recipe, as_json: bool, resumed: RunFolder | None = None) -> None:
    require_train_extra()
    from toolgym_trainer.rehearsal import rehearse

    found = rehearse(recipe, resumed)
    memory, doubts = found.memory, list(found.unchecked)
    if memory and memory.available is not None and memory.total > memory.available:
        doubts.append(
            f"Only {_size(memory.available)} is free. To need less, set lora.rank=32 or "
            "backend.kwargs.activation_checkpointing=true, or lower backend.kwargs.micro_batch_tokens."
        )
    if as_json:
        keys = "task", "index", "reward", "stop", "reason"
        episodes = [{key: getattr(each, key) for key in keys} for each in found.episodes]
        estimate = memory and asdict(memory) | {"total": memory.total}
        print(json.dumps({"episodes": episodes, "memory": estimate, "notes": doubts}))
        return
    for episode in found.episodes:
        name = episode.task or recipe.tasks[""].id
        stdout.print(plain(f"{name}, task {episode.index} {episode.seat}".rstrip(), "bold"))
        show_episode(stdout, episode)
    if memory:
        where = memory.device + f", for each of {memory.ranks} ranks" * (memory.ranks > 1)
        stdout.print(plain(f"\nMemory: about {_size(memory.total)} on {where}", "bold"))
        for name, size in memory.parts.items():
            stdout.print(plain(f"{_size(size):>11}  {name}"))
    for doubt in doubts:
        note(doubt, "yellow")
    stdout.print(plain("The recipe is valid. Nothing was trained or written."))


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
