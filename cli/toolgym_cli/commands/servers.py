"""`toolgym proxy` and `toolgym serve`"""

import asyncio
import os
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, TextIO

from typer import Argument, Option

from toolgym.errors import require_extra
from toolgym_agent import Proxy
from toolgym_agent.storage import write_episodes
from toolgym_cli.options import Host, ImageSettings, Port, new_jsonl_file
from toolgym_cli.policies import local_policy
from toolgym_cli.terminal import note


def proxy(
    model: Annotated[str, Option(help="A hub id, a model's or adapter's folder, or a run folder.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    out: Annotated[
        Path | None, Option(help="A new .jsonl file. With it, clients may record episodes.")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="For a request that names none.")] = 1.0,
    max_tokens: Annotated[int, Option(min=1, help="For a request that names no limit.")] = 512,
    image_kwargs: ImageSettings = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, and print its address once it is ready."""
    require_extra("proxy,train", "toolgym proxy", ["fastapi", "uvicorn", "torch"])
    from toolgym_agent.serving.http import listen

    key = os.environ.get("TOOLGYM_API_KEY") or None
    listen(host, port, key)[0].close()  # so that a refusal comes before the weights load

    async def run(file: TextIO | None) -> None:
        stopped = asyncio.Event()
        with ExitStack() as ending:
            async with local_policy(model, temperature, image_kwargs=image_kwargs) as policy:
                server = Proxy(policy, host=host, port=port, key=key, max_tokens=max_tokens)
                if file:
                    ending.callback(server.offer_episodes(lambda episode: write_episodes(file, [episode])))
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, stopped.set)
                async with server:
                    print(server.base_url, flush=True)
                    shown = "<the key>" if key else "none"
                    note(f"Clients need OPENAI_BASE_URL={server.base_url} OPENAI_API_KEY={shown}", "bold")
                    await stopped.wait()

    with new_jsonl_file(out) as file:
        asyncio.run(run(file))


def serve(
    model: Annotated[str, Option(help="A hub id, a model's folder or a run folder.")],
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]...",
            help="A recipe's backend, sampler and image_kwargs, such as backend=fsdp.",
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model, and load its tokenizer by.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    state: Annotated[Path | None, Option(help="The folder for runs and checkpoints.")] = None,
    max_clients: Annotated[int, Option(min=1, help="The most training clients at once.")] = 32,
    max_rank: Annotated[int, Option(min=1, help="The highest rank of an adapter.")] = 256,
    stand_in: Annotated[bool, Option(help="Serve stable_reinforce with cispo, or refuse it.")] = True,
) -> None:
    """Serve the Tinker API, and print its address once it is ready."""
    require_extra(
        "tinker", "toolgym serve", ["tinker", "fastapi", "uvicorn", "pyrage", "torch", "transformers"]
    )
    from toolgym_tinker.server import service, serving

    def announce(address: str) -> None:
        print(address, flush=True)
        note(
            f"Clients need TINKER_BASE_URL={address} TINKER_API_KEY={'<the key>' if key else 'tml-local'}",
            "bold",
        )

    options = service.Options(
        model=model,
        name=name or model,
        host=host,
        port=port,
        state=state,
        key=(key := os.environ.get("TOOLGYM_API_KEY") or None),
        max_clients=max_clients,
        max_rank=max_rank,
        stand_in=stand_in,
    )
    serving.serve(options, settings or (), announce)
