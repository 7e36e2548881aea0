"""The entry point, and what each kind of failure looks like from a shell."""

import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from toolgym.errors import InputError, ToolgymError
from toolgym_cli.commands.audit import audit
from toolgym_cli.commands.check import check
from toolgym_cli.commands.compare import compare
from toolgym_cli.commands.doctor import doctor
from toolgym_cli.commands.evaluate import evaluate
from toolgym_cli.commands.host import host
from toolgym_cli.commands.play import play
from toolgym_cli.commands.runs import export, view
from toolgym_cli.commands.select import select
from toolgym_cli.commands.servers import proxy, serve
from toolgym_cli.commands.tasks import list_tasks, new
from toolgym_cli.commands.train import train
from toolgym_cli.terminal import LogHandler, note
from toolgym_trainer.system.process import keep_freed_memory

_INTERRUPTED = 130


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that is given twice, the last would win without a word."""
        given = [
            (word.partition("=")[0], word.partition("=")[2] or after) for word, after in pairwise([*args, ""])
        ]
        for option in self.params:
            values = {value for name, value in given if name.startswith("--") and name in option.opts}
            if len(values) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(
                    f"{option.opts[0]} takes one value, and was given {' and '.join(sorted(values))}"
                )
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Train language models on tool-use tasks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_tasks,
    "play": play,
    "eval": evaluate,
    "compare": compare,
    "select": select,
    "train": train,
    "view": view,
    "export": export,
    "serve": serve,
    "proxy": proxy,
    "host": host,
    "check": check,
    "audit": audit,
    "new": new,
    "doctor": doctor,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=_Command)(command)


def main() -> None:
    """Exit with 0 if all is well, 1 for a finding or a failed run, and 2 for wrong usage or input."""
    sys.path.append(str(Path.cwd()))  # for `module:id`; last, so that a user's file cannot hide a library
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, if the locale lacks a character
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would garble ours
    for package in ("", "_sandboxes", "_tasks", "_agent", "_trainer", "_tinker"):
        logging.getLogger(f"toolgym{package}").addHandler(LogHandler())
        logging.getLogger(f"toolgym{package}").setLevel(logging.INFO)
    keep_freed_memory()
    _guard_exit()
    try:
        app()
    except (ToolgymError, OSError) as error:
        note(f"error: {' '.join(str(error).split())}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as request:
        if request.code != _INTERRUPTED:
            raise
        sys.stdout.flush()
        os._exit(_INTERRUPTED)  # a normal exit would wait for any thread that a tool or verifier still blocks


def _guard_exit() -> None:
    """Make `os._exit` in a tool or verifier fail that call, as `sys.exit` does, and not end the command."""
    real_exit, process = os._exit, os.getpid()

    def guarded_exit(status: int) -> NoReturn:
        if os.getpid() == process and threading.current_thread().name.startswith("toolgym-"):
            raise SystemExit(f"it called os._exit({status})")
        real_exit(status)

    os._exit = guarded_exit
