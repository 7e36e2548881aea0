"""A policy behind any OpenAI-compatible endpoint."""

import logging
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, Self

from toolgym.arguments import Natural, checked
from toolgym.chat.calls import read_calls
from toolgym.chat.client import (
    REASONING_FIELDS,
    ChatClient,
    Completion,
    ContextOverflowError,
    RequestRefusedError,
)
from toolgym.chat.messages import (
    Message,
    Part,
    content_of,
    content_text,
    image_urls,
    is_image,
    message_text,
    parts_of,
    without_images,
)
from toolgym.errors import BadRowError
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.policies.base import Reply
from toolgym_agent.rendering.conversation import answer_text_calls_in_text
from toolgym_agent.sampling import check_temperature
from toolgym_agent.trajectory import StopReason, Trajectory

logger = logging.getLogger(__name__)

_MAX_SEED = 2**31  # some servers read the seed as a 32-bit integer
_TEXT_ONLY = re.compile(  # the words of toolgym, vLLM, OpenAI and others
    "cannot be shown images|not a multimodal model|image_url is only supported by|not support image inputs?"
)


class EndpointPolicy:
    """Plays through `{base_url}/chat/completions`, with native tool calls. Use it in `async with`.

    Args:
        timeout: Seconds for one request.
        retries: Further tries after a timeout, a lost connection, 429 or 5xx.
        extra_body: More fields for each request. A value of None removes a field.
    """

    @checked
    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        temperature: float = 1.0,
        timeout: float = 300.0,
        retries: Natural = 4,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        check_temperature(temperature)
        self._client = ChatClient(base_url, api_key=api_key, timeout=timeout, retries=retries)
        self._settings = {"model": model, "temperature": temperature, **(extra_body or {})}
        self._is_text_only = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def reply(self, episode: Trajectory, *, max_tokens: int, seed: int) -> Reply:
        request = {
            "tools": episode.tools or None,
            "stop": episode.stop_strings or None,
            "max_tokens": max_tokens,
            "seed": seed % _MAX_SEED,
            **self._settings,
        }
        messages = [_sendable(message, bool(episode.tools)) for message in episode.messages]
        try:
            completion = await self._complete(messages, request)
        except ContextOverflowError as error:
            if not episode.rewards:
                raise BadRowError(f"the prompt of task {episode.index} is too long: {error}") from error
            return Reply(None, stop=StopReason.CONTEXT_FULL)
        stop = StopReason.REPLY_LIMIT if completion.cut_off else None
        return Reply(_with_call_ids(completion.message, episode.tool_calls), completion.tokens or 0, stop)

    async def _complete(self, messages: list[Message], settings: Mapping[str, Any]) -> Completion:
        """A text model may use a server's tools although one of them, such as a screenshot, gives images."""
        if self._is_text_only:
            messages = [without_images(each) if each["role"] == "tool" else each for each in messages]
        request = {"messages": _with_results_images_moved(answer_text_calls_in_text(messages)), **settings}
        try:
            return await self._client.complete({k: v for k, v in request.items() if v is not None})
        except RequestRefusedError as error:
            if not (image_urls(messages) and _TEXT_ONLY.search(str(error))):
                raise
            if image_urls(each for each in messages if each["role"] != "tool"):
                raise NoVisionError(f"the task has images, and the model takes none: {error}") from error
            if not self._is_text_only:
                logger.warning(
                    "A tool returned an image, and the model is told that it is not shown: %s", error
                )
            self._is_text_only = True
        return await self._complete(messages, settings)


def _with_results_images_moved(messages: list[Message]) -> list[Message]:
    """OpenAI takes images only from the user, and lets nothing come between the results of one turn."""
    moved: list[Message] = []
    images: list[Part | str] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        first, *rest = group = [*run]
        if are_results:
            moved += map(_pointing_to_images, group)
            if images := [part for result in group for part in _labelled_images(result)]:
                moved.append({"role": "user", "content": content_of(images)})
        elif images and first["role"] == "user":  # some templates refuse two of the user's messages in a row
            moved[-1:] = [first | {"content": content_of([*images, *parts_of(first)])}, *rest]
        else:
            moved += group
    return moved


def _pointing_to_images(result: Message) -> Message:
    return result | {"content": content_text(result, lambda url: "[image: see the user's next message]")}


def _labelled_images(result: Message) -> Iterator[Part | str]:
    if images := [*filter(is_image, parts_of(result))]:
        yield f"From the result of tool call {result.get('tool_call_id', '')}:"
        yield from images


def _with_call_ids(message: Message, first_call: int) -> Message:
    for number, call in enumerate(message.get("tool_calls") or (), first_call):
        if isinstance(call, dict) and not call.get("id"):
            call["id"] = f"call{number:05d}"
    return message


def _sendable(message: Message, has_tools: bool) -> Message:
    """Servers refuse broken calls, so those go back as text. Some need the reasoning between calls."""
    unsent = {"cut_off", "content_parts", *(() if has_tools else REASONING_FIELDS)}
    sent = {key: value for key, value in message.items() if key not in unsent}
    if message.get("tool_calls") and any(call.fault for call in read_calls(message)):
        del sent["tool_calls"]
        return sent | {"content": message_text(message)}
    return sent | {"content": message["content_parts"]} if has_tools and "content_parts" in message else sent
