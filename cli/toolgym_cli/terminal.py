"""Writing to the terminal. What a model or a row wrote is never markup or an escape sequence."""

import logging
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO, cast

from rich import progress
from rich.console import Console
from rich.text import Text

from toolgym.chat.messages import Message, message_text, well_formed
from toolgym_agent import Trajectory


class _Stderr:
    """Progress for a terminal that has closed is dropped, so that a run can still save."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()


stdout = Console(soft_wrap=True)
stderr = Console(file=cast(TextIO, _Stderr()), soft_wrap=True)

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MOST_MESSAGES = 8
_MOST_CHARACTERS = 800
_ROLE_STYLES = {"user": "cyan", "assistant": "green", "tool": "yellow"}


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], well_formed(text)), style)


def note(text: str, style: str = "") -> None:
    stderr.print(plain(text, style))


def show_table(rows: Iterable[Iterable[str]]) -> None:
    """The first row is the header. Nothing is wrapped or cut, so that a pipe gets whole lines."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(
            cell.plain + " " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True)
        )
        stdout.print(Text(line.rstrip(), "" if number else "dim"))


def show_messages(console: Console, messages: Iterable[Message]) -> None:
    for message in messages:
        label = plain(f"{message['role']:>9}  ", _ROLE_STYLES.get(message["role"], "dim"))
        console.print(
            Text.assemble(label, plain(message_text(message).replace("\n", "\n" + " " * len(label))))
        )


def show_seat(console: Console, seat: str) -> None:
    if seat:
        console.print(plain(seat, "bold"))


def show_outcome(console: Console, episode: Trajectory) -> None:
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    console.print(plain(f"{reward} ({episode.stop}{': ' if episode.reason else ''}{episode.reason})", "bold"))


def show_episode(console: Console, episode: Trajectory) -> None:
    """From its question on, with the middle of a long episode or message left out."""
    messages = episode.messages[max(episode.opening - 1, 0) :]
    if (hidden := len(messages) - _MOST_MESSAGES) > 1:
        gap = {"role": "", "content": f"[{hidden} more messages]"}
        messages = [*messages[: _MOST_MESSAGES // 2], gap, *messages[-_MOST_MESSAGES // 2 :]]
    show_messages(
        console, ({"role": each["role"], "content": _brief(message_text(each))} for each in messages)
    )
    show_outcome(console, episode)


def _brief(text: str) -> str:
    half, hidden = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return text if hidden < half else f"{text[:half]}\n[{hidden} more characters]\n{text[-half:]}"


def progress_bars() -> progress.Progress:
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    return progress.Progress(
        *columns, console=stderr, transient=True, redirect_stdout=False, disable=not stderr.is_terminal
    )


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")
