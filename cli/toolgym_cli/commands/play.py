"""`toolgym play`"""

import asyncio
import json
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from toolgym import ChatVectorEnv, InputError
from toolgym.chat.calls import CALL_SHAPE, CLOSE, OPEN
from toolgym.chat.images import read_image
from toolgym.chat.messages import Message, image_mark, image_urls
from toolgym.registry import open_task
from toolgym.vector.slot import Env
from toolgym_agent import Budget, Trajectory, rollout
from toolgym_cli.options import (
    MODEL_HELP,
    BaseUrl,
    Body,
    ImageSettings,
    MaxTokens,
    Seed,
    TaskArguments,
    TaskId,
    Timeout,
)
from toolgym_cli.policies import open_policy
from toolgym_cli.terminal import note, plain, show_messages, show_outcome, show_seat, stderr, stdout
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.config.sections import ENV_SECONDS


def play(
    task_id: TaskId,
    arguments: TaskArguments = None,
    index: Annotated[
        int | None, Option(min=0, help="The task to play. [default: chosen by the seed]")
    ] = None,
    seed: Seed = 0,
    model: Annotated[str | None, Option(help=f"Watch a model play. {MODEL_HELP}")] = None,
    base_url: BaseUrl = None,
    timeout: Timeout = 300.0,
    body: Body = None,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    max_tokens: MaxTokens = 512,
    image_kwargs: ImageSettings = None,
) -> None:
    """Play one episode yourself, or watch a model play it."""
    if base_url and not model:
        raise InputError("--base-url needs --model")

    async def watch(envs: ChatVectorEnv, model: str, index: int) -> list[Trajectory]:
        async with open_policy(
            model, base_url, temperature, timeout, body, envs, [index], image_kwargs
        ) as policy:
            return await rollout(envs, policy, [index], budget=Budget(max_reply_tokens=max_tokens), seed=seed)

    with closing(
        open_task(task_id, 1, {"slot_timeout": ENV_SECONDS} | parse_overrides(arguments or ()))
    ) as envs:
        messages, info = envs.envs[0].reset(seed=seed, options=None if index is None else {"index": index})
        if model:
            for episode in asyncio.run(watch(envs, model, info["index"])):
                show_seat(stdout, episode.seat)
                _show_prompt(episode.messages[: episode.opening])
                show_messages(stdout, episode.messages[episode.opening :])
                show_outcome(stdout, episode)
            return
        for tool in info["tools"]:
            note(f"tool: {json.dumps(tool['function'], ensure_ascii=False)}", "dim")
        if info["tools"]:
            note(f"Call one with {OPEN}{CALL_SHAPE}{CLOSE}", "dim")
        note("Type a reply. End a line with \\ to go on to another.", "dim")
        with tempfile.TemporaryDirectory(prefix="toolgym-play-") as folder:
            _play_by_hand(envs.envs[0], messages, info.get("seat", ""), Path(folder))


def _play_by_hand(env: Env, messages: list[Message], seat: str, folder: Path) -> None:
    totals, prompted, over = defaultdict[str, float](float), set[str](), False
    while not over:
        show_seat(stdout, seat)
        if seat in prompted:
            show_messages(stdout, messages)
        else:
            _show_prompt(messages)
        prompted.add(seat)
        _save_images(messages, folder)
        messages, reward, terminated, truncated, info = env.step(_read_reply())
        for name, earned in (info.get("rewards", {}) | {seat: reward}).items():
            totals[name] += float(earned)
        seat, over = info.get("seat", seat), terminated or truncated
    show_messages(stdout, messages)
    rewards = ", ".join(f"{name} {total:g}".strip() for name, total in totals.items())
    stdout.print(plain(f"reward {rewards}" + (f" ({info['reason']})" if info.get("reason") else ""), "bold"))


def _show_prompt(messages: list[Message]) -> None:
    """Replies in a prompt, such as a worked example's, could pass for the player's."""
    end = max((place for place, own in enumerate(messages, 1) if own["role"] == "assistant"), default=0)
    show_messages(stdout, messages[:end])
    if end:
        stdout.print(plain("The replies above are part of the prompt, and earn nothing.", "dim"))
    show_messages(stdout, messages[end:])


def _save_images(messages: list[Message], folder: Path) -> None:
    """A terminal cannot show an image, so the player gets a file to open."""
    for url in dict.fromkeys(image_urls(messages)):
        image = read_image(url)
        path = folder / f"{image.digest[:12]}.{image.media_type.removeprefix('image/')}"
        path.write_bytes(image.data())
        note(f"{image_mark(url)} is {path.as_uri()}", "dim")


def _read_reply() -> str:
    lines = []
    while True:
        if sys.stdin.isatty():
            stderr.print(plain("assistant  ", "green"), end="")
        if not (line := sys.stdin.readline()):
            raise InputError("the input ended before the episode did")
        line = line.rstrip("\r\n")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)
