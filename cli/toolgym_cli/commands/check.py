"""`toolgym check`"""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from toolgym.checks.contract import CHECKS, CheckFailedError, CheckSkippedError
from toolgym.checks.running import CHECK_SECONDS, run_check
from toolgym.checks.subject import Subject
from toolgym.errors import InputError, require_choice
from toolgym_cli.options import Json, TaskArguments, TaskId
from toolgym_cli.terminal import plain, stdout
from toolgym_cli.validating import validate_rows
from toolgym_trainer.config.parsing import parse_overrides

_STYLES = {"passed": "green", "skipped": "yellow", "failed": "red"}


def check(
    task_id: TaskId,
    arguments: TaskArguments = None,
    only: Annotated[list[str] | None, Option(metavar="CHECK", help="Run just this check.")] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds for one check.")] = CHECK_SECONDS,
    validate: Annotated[
        int | None,
        Option(
            min=1, metavar="RUNS", help="Instead, play each row's solution, and nothing, this many times."
        ),
    ] = None,
    write: Annotated[
        Path | None, Option(help="With --validate, a new .jsonl file for the sound rows.")
    ] = None,
    jobs: Annotated[int | None, Option(min=1, help="With --validate, the rows played at once.")] = None,
    as_json: Json = False,
) -> None:
    """Check that a task keeps the contract that training counts on."""
    for name in only or ():
        require_choice("check", name, CHECKS)
    subject = Subject(task_id, parse_overrides(arguments or ()))
    if validate and only:
        raise InputError("--validate runs no check, so it takes no --only")
    if validate:
        raise typer.Exit(not validate_rows(subject, validate, write, jobs or os.cpu_count() or 1, as_json))
    if write or jobs:
        raise InputError("--write and --jobs need --validate, such as --validate 3")
    with redirect_stdout(sys.stderr), subject.env():  # a wrong id or argument is an input error
        pass
    results = []
    causes: dict[str, str] = {}
    for name in only or CHECKS:
        status, message = "passed", ""
        try:
            with redirect_stdout(sys.stderr):
                run_check(name, subject, timeout)
        except (CheckFailedError, CheckSkippedError) as error:
            status, message = "failed" if isinstance(error, CheckFailedError) else "skipped", str(error)
        results.append({"check": name, "status": status, "message": message})
        if status == "failed" and (first := causes.setdefault(message.rpartition("\n")[0], name)) != name:
            message = f"for the same reason as {first}"
        if not as_json:
            stdout.print(plain(f"{status:8}{name}{': ' * bool(message)}{message}", _STYLES[status]))
    if as_json:
        print(json.dumps(results))
    raise typer.Exit(any(result["status"] == "failed" for result in results))
