"""Sets up a program's process as a contest's judge would."""

import os
import shutil


def prepare() -> None:
    """Give it a folder of its own, and standard input as a file, whose size fast readers ask for."""
    folder = f"case-{os.getpid()}"
    os.mkdir(folder)  # noqa: PTH102
    os.chdir(folder)
    with open("input", "w+b") as file, open(0, "rb", closefd=False) as pipe:  # noqa: PTH123
        shutil.copyfileobj(pipe, file)
        file.seek(0)
        os.dup2(file.fileno(), 0)
