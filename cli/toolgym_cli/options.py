"""Arguments that several commands take, and the file that --out names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

from typer import Argument, Option

from toolgym.errors import InputError, describe

TaskId = Annotated[str, Argument(metavar="ID", help="A task's id, or module:id.")]
TaskArguments = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="The task's arguments, such as data=rows.jsonl."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
BaseUrl = Annotated[
    str | None, Option(help="An OpenAI-compatible endpoint that serves the model. Its key is OPENAI_API_KEY.")
]
Timeout = Annotated[float, Option(min=0.001, help="Seconds for one request to the endpoint.")]
Body = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="A field for each request to the endpoint; null removes one."),
]
ImageSettings = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE", help="For a local model's image processor, such as do_image_splitting=false."
    ),
]
MaxTokens = Annotated[int, Option(min=1, help="The most tokens in one reply.")]
Seed = Annotated[int, Option(min=0)]
Host = Annotated[str, Option(help="Any but loopback needs a key in TOOLGYM_API_KEY.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
MODEL_HELP = "A hub id, a folder or a run folder; with --base-url, the endpoint's name for the model."


@contextmanager
def new_jsonl_file(path: Path | None, option: str = "--out") -> Iterator[TextIO | None]:
    if path is None:
        yield None
        return
    if path.suffix != ".jsonl":
        raise InputError(f"{option} must name a .jsonl file, not {path}")
    if path.exists():
        raise InputError(f"{path} exists already; name another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {describe(error)}") from error
    try:
        with file:
            yield file
    finally:
        if not path.stat().st_size:  # so that the corrected command can use the same name
            path.unlink()
