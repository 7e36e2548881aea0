"""Compiling a program once, and running it on one input after another."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from toolgym import InputError
from toolgym_sandboxes import Result, Sandbox, SandboxPool
from toolgym_tasks.code.harness.case import GIVEN
from toolgym_tasks.code.languages import PYTHON, Language
from toolgym_tasks.row_files import Files, put_files

COMPILE_SECONDS = 30.0
_CASE = "__import__('sys').modules['toolgym_tasks.code.harness.case']"
_SHOWN = 300


@dataclass(frozen=True)
class Program:
    """`sources` are the preludes, and then the model's code."""

    sources: Sequence[str]
    language: Language
    files: Files

    def build(self, sandbox: Sandbox) -> Result | None:
        """Put it in the sandbox with its files. Return the compiler's result if that failed."""
        put_files(sandbox, self.files, GIVEN)
        if self.language == PYTHON:
            return None
        code = "\n".join(filter(None, self.sources)).encode(errors="replace")
        put_files(sandbox, {self.language.file: code}, GIVEN)
        if not self.language.compile:
            return None
        result = sandbox.run(f"cd {GIVEN} || exit\n{self.language.compile}", timeout=COMPILE_SECONDS)
        return result if result.exit_code or result.limit else None

    def run(self, sandbox: Sandbox, stdin: str, timeout: float) -> Result:
        prepare = f"{_CASE}.prepare({bool(self.files) or self.language != PYTHON})"
        launch = f"{_CASE}.launch({self.language.run!r})"
        *preludes, code = self.sources if self.language == PYTHON else [launch]
        return sandbox.run_python(code, stdin=stdin, timeout=timeout, prelude="\n".join([prepare, *preludes]))


def require_toolchain(pool: SandboxPool, language: Language) -> None:
    """Without this, every answer would score 0 where a compiler is missing or cannot work."""
    place = f"the {pool.backend} sandbox cannot run {language.name}"
    with pool.open_timed() as sandbox:
        for command in (language.compile, language.run):
            tool = next((word for word in command.split() if "=" not in word), "")
            is_installed = re.fullmatch(r"[\w/][\w./+-]*", tool)  # and not what the compiler makes
            if is_installed and sandbox.run(f"command -v {shlex.quote(tool)}").exit_code:
                raise InputError(
                    f"{place}: it has no {tool}; install it in /usr, or name an image that has it"
                )
        if language.example:
            example = Program([language.example], language, {})
            result = example.build(sandbox) or example.run(sandbox, "", COMPILE_SECONDS)
            if result.exit_code or result.limit:
                raise InputError(f"{place}, perhaps for its limits: {first_error(result)}")


def first_error(result: Result) -> str:
    """A compiler or Node.js says what went wrong somewhere among its lines, and not in the last."""
    if result.limit:
        return f"over {COMPILE_SECONDS:g} s" if result.limit == "time" else "too much output"
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    errors = (
        line for line in lines if re.search(r"(?i)error\b[^()]{0,30}:|undefined reference", line[:_SHOWN])
    )
    return next(errors, lines[-1] if lines else f"exit status {result.exit_code}").strip()[:_SHOWN]
