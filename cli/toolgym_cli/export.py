"""`toolgym export`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import toolgym_trainer
from toolgym_cli.options import Json
from toolgym_cli.terminal import plain, stdout


def export(
    run: Annotated[Path, Argument(help="A run's folder, or one of its checkpoints.")],
    out: Annotated[Path, Option(help="A new folder for the model or adapter.")],
    best: Annotated[
        bool, Option("--best", help="Take the checkpoint with the highest test reward, not the last.")
    ] = False,
    merge: Annotated[bool, Option("--merge", help="Merge an adapter into its base.")] = False,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    as_json: Json = False,
) -> None:
    """Write a trained model or adapter that transformers, peft and vLLM load."""
    checkpoint = toolgym_trainer.export(run, out, best=best, merge=merge, dtype=dtype)
    if as_json:
        print(json.dumps({"checkpoint": str(checkpoint), "out": str(out)}))
    else:
        stdout.print(plain(f"{checkpoint} -> {out}"))
