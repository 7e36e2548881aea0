"""`toolgym export` and `toolgym view`"""

import gc
import json
import sys
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import toolgym_trainer
from toolgym import InputError
from toolgym.concurrency import start_thread
from toolgym_cli.options import Json, Port, TaskArguments
from toolgym_cli.terminal import note, plain, stdout
from toolgym_trainer.bridges import export_rows
from toolgym_trainer.config.parsing import parse_overrides


def export(
    source: Annotated[
        str,
        Argument(metavar="RUN | ID", help="A run's folder or one of its checkpoints; with --rows, a task."),
    ],
    out: Annotated[Path, Option(help="A new folder.")],
    arguments: TaskArguments = None,
    rows: Annotated[str | None, Option(help="Write a task's rows as Parquet, for verl or skyrl.")] = None,
    tasks: Annotated[
        int | None, Option(min=1, help="The most training rows. [default: all, or 4096]")
    ] = None,
    best: Annotated[
        bool, Option("--best", help="Take the checkpoint with the highest test reward, not the last.")
    ] = False,
    merge: Annotated[bool, Option("--merge", help="Merge an adapter into its base.")] = False,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    as_json: Json = False,
) -> None:
    """Write a trained model that transformers, peft and vLLM load, or a task's rows for another trainer."""
    if rows:
        counts = export_rows(source, out, rows, kwargs=parse_overrides(arguments or ()), tasks=tasks)
        lines = (f"{out / name}.parquet: {count} rows" for name, count in counts.items())
        stdout.print(plain(json.dumps(counts) if as_json else "\n".join(lines)))
        return
    if arguments or tasks:
        raise InputError("a task's arguments and --tasks need --rows")
    checkpoint = toolgym_trainer.export(source, out, best=best, merge=merge, dtype=dtype)
    if as_json:
        print(json.dumps({"checkpoint": str(checkpoint), "out": str(out)}))
    else:
        stdout.print(plain(f"{checkpoint} -> {out}"))


def view(
    paths: Annotated[
        list[Path], Argument(metavar="DIR...", help="Run folders, files of episodes, or folders of either.")
    ],
    html: Annotated[Path | None, Option(help="Write one file that holds everything, and exit.")] = None,
    port: Port = 0,
    browser: Annotated[bool, Option(help="In a terminal, open the page in a browser.")] = True,
) -> None:
    """See runs' curves, warnings and episodes, also while they train."""
    from toolgym_cli.viewer.page import make_server, write_page
    from toolgym_cli.viewer.runs import Runs

    gc.freeze()  # so that no collection walks the imported modules again
    runs = Runs(paths)
    if html:
        write_page(runs, html.expanduser())
        stdout.print(plain(str(html)))
        return
    with make_server(runs, port) as server, suppress(KeyboardInterrupt):
        print(address := f"http://127.0.0.1:{server.server_port}/", flush=True)
        note("The page follows the runs until Ctrl-C.", "dim")
        if browser and sys.stdout.isatty():
            start_thread(lambda: webbrowser.open(address))
        start_thread(runs.warm_up)
        server.serve_forever()
