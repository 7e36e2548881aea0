"""Sets up a program's process as a contest's judge would."""

import os
import shutil
import signal
from pathlib import Path

GIVEN = "given"  # the folder with the row's files, and with the program if it is not Python
_DEEP_STACK = "ulimit -s 262144 2>/dev/null || ulimit -s $(ulimit -H -s)\n"


def prepare(copies_given: bool) -> None:
    """Give it a folder of its own, and standard input as a file, whose size fast readers ask for."""
    folder = Path(f"case-{os.getpid()}")
    for earlier in Path().glob("case-*") if copies_given else ():  # the copies would fill the disk
        shutil.rmtree(earlier, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    with open("input", "w+b") as file, open(0, "rb", closefd=False) as pipe:  # noqa: PTH123
        shutil.copyfileobj(pipe, file)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    if copies_given:
        Path("input").unlink()  # the row may have a file of that name
        shutil.copytree(Path("..", GIVEN), ".", dirs_exist_ok=True)


def launch(command: str) -> None:
    """Become the program. Only a compiled one gets a deep stack: a runtime would take one per thread."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp("sh", ["sh", "-c", _DEEP_STACK * command.startswith("./") + command])
