"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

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
MaxTokens = Annotated[int, Option(min=1, help="The most tokens in one reply.")]
Seed = Annotated[int, Option(min=0)]
Host = Annotated[str, Option(help="Any but loopback needs a key in TOOLGYM_API_KEY.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
MODEL_HELP = "A hub id, a folder or a run folder; with --base-url, the endpoint's name for the model."
