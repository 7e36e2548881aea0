"""The bodies of OpenAI's Chat Completions, into which the other APIs' requests are turned."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import pydantic

from toolgym.chat.images import require_few_images, with_sound_content
from toolgym.chat.messages import (
    Message,
    ToolSchema,
    before_stops,
    content_text,
    is_message,
    is_text_part,
    with_text_added,
)
from toolgym.errors import InputError
from toolgym_agent.rendering.conversation import with_tagged_thought
from toolgym_agent.rendering.reasoning import split_thought

MAX_STOPS = 64
_REASONING = "reasoning_content", "reasoning"  # each client reads one or the other
MAX_CHARACTERS_PER_TOKEN = 32  # a longer prompt cannot fit, and is refused without tokenising it


class CodedError(InputError):
    """A refusal that clients act on. `fields` go into the error's body."""

    fields: ClassVar[dict[str, Any]]


class TooLongError(CodedError):
    """Its words are those that clients of both OpenAI and Anthropic look for."""

    fields: ClassVar = {"code": "context_length_exceeded"}

    def __init__(self, limit: int, tokens: int | None = None) -> None:
        size = f"{tokens} tokens > {limit} maximum" if tokens else f"over {limit} tokens"
        super().__init__(f"prompt is too long: {size}. This model's maximum context length is {limit} tokens")


class SamplingRequest(pydantic.BaseModel):
    """The fields of both chat and text completions. Unsupported ones accept only their neutral value."""

    model: str = ""
    max_tokens: int | None = pydantic.Field(None, ge=1)
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int | None = pydantic.Field(None, ge=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    logprobs: Literal[False] | None = None
    echo: Literal[False] | None = None
    logit_bias: dict[str, float] | None = pydantic.Field(None, max_length=0)
    frequency_penalty: float | None = pydantic.Field(None, ge=0, le=0)
    presence_penalty: float | None = pydantic.Field(None, ge=0, le=0)

    @property
    def reply_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> tuple[str, ...]:
        stops = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        if len(stops) > MAX_STOPS:
            raise InputError(f"a request may have at most {MAX_STOPS} stop strings")
        return stops

    def cut(self, text: str) -> str:
        return before_stops(text, self.stops)


class ChatRequest(SamplingRequest):
    """There is no constrained decoding: `tool_choice` and `response_format` only change the prompt."""

    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    _checked: list[Message] = pydantic.PrivateAttr([])

    @property
    def image_count(self) -> int:
        """Before they are checked, so any part that is not text counts."""
        return sum(not _is_text(part) for message in self.messages for part in _listed(message))

    def offered_tools(self) -> list[ToolSchema]:
        tools = self.tools or []
        if not all(
            isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)
            for tool in tools
        ):
            raise InputError("each tool must have a function with a name")
        if not isinstance(self.tool_choice, dict):
            return [] if self.tool_choice == "none" else tools
        named = self.tool_choice.get("function")
        if not (chosen := [tool for tool in tools if {"name": tool["function"]["name"]} == named]):
            raise InputError("tool_choice must name one of the tools")
        return chosen

    def require_room(self, context_length: int) -> None:
        """Refuse a prompt that cannot fit, without tokenising it. An image's bytes take no tokens."""
        texts = [
            message | {"content": [*filter(_is_text, parts)]} if (parts := _listed(message)) else message
            for message in self.messages
        ]
        characters = len(json.dumps([texts, self.tools], ensure_ascii=False))
        if characters > MAX_CHARACTERS_PER_TOKEN * context_length:
            raise TooLongError(context_length)

    def conversation(self) -> list[Message]:
        """The first call decodes every image, to check it."""
        if not self._checked:
            require_few_images(self.image_count)
            self._checked = [*map(_sound, self.messages)]
        messages = list(self._checked)
        if (form := self.response_format or {}).get("type", "text") == "text":
            return messages
        declared = form.get("json_schema")
        schema = declared.get("schema") if isinstance(declared, dict) else None
        rule = "Give your final answer as JSON alone" + (
            f", by this schema: {json.dumps(schema)}" if schema else "."
        )
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": rule}, *messages]
        return [with_text_added(messages[0], f"\n\n{rule}"), *messages[1:]]


@dataclass(frozen=True)
class Answer:
    """The choices for one request: assistant messages, with `cut_off` where a limit ended one."""

    messages: Sequence[Message]
    prompt_tokens: int = 0
    sampled_tokens: int = 0


@dataclass(frozen=True)
class Said:
    """A reply as a client gets it: its reasoning apart, and its text up to the stop string `stop`."""

    thought: str
    text: str
    calls: list[dict[str, Any]]
    cut_off: bool
    stop: str | None

    @classmethod
    def of(cls, message: Message, stops: tuple[str, ...] = ()) -> Self:
        whole = content_text(with_tagged_thought(message))
        thought, text = split_thought(kept := before_stops(whole, stops))
        return cls(
            (thought or "").strip("\n"),
            text if thought is None else text.lstrip("\n"),
            message.get("tool_calls") or [],
            bool(message.get("cut_off")),
            next((stop for stop in stops if whole.startswith(stop, len(kept))), None),
        )


def chat_reply(request: ChatRequest, answer: Answer) -> dict[str, Any] | str:
    """Return the completion or, for a stream, all its server-sent events as one text."""
    choices = []
    for said in (Said.of(message, request.stops) for message in answer.messages):
        message: Message = {"role": "assistant", "content": said.text}
        if said.thought:
            message |= dict.fromkeys(_REASONING, said.thought)
        if said.calls:
            message["tool_calls"] = [call | {"index": index} for index, call in enumerate(said.calls)]
        reason = "length" if said.cut_off else "tool_calls" if said.calls else "stop"
        choices.append({"message": message, "finish_reason": reason})
    reply = completion(request, "chat.completion", choices, answer.prompt_tokens, answer.sampled_tokens)
    return as_events(_chunks(request, reply)) if request.stream else reply


def completion(
    request: SamplingRequest,
    kind: str,
    choices: Iterable[dict[str, Any]],
    prompt_tokens: int,
    sampled_tokens: int,
) -> dict[str, Any]:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": sampled_tokens}
    return {
        "id": uuid.uuid4().hex,
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": usage | {"total_tokens": prompt_tokens + sampled_tokens},
    }


def as_events(chunks: Iterable[dict[str, Any]]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def named_events(events: Iterable[dict[str, Any]]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _chunks(request: ChatRequest, reply: dict[str, Any]) -> Iterator[dict[str, Any]]:
    head = reply | {"object": "chat.completion.chunk", "usage": None}
    for choice in reply["choices"]:
        for delta, reason in ((choice["message"], None), ({}, choice["finish_reason"])):
            yield head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": reason}]}
    if (request.stream_options or {}).get("include_usage"):
        yield head | {"choices": [], "usage": reply["usage"]}


def _listed(message: Message) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []


def _is_text(part: object) -> bool:
    return isinstance(part, str) or is_text_part(part)


def _sound(sent: dict[str, Any]) -> Message:
    """Keep only the fields that we read, with checked content. OpenAI's `developer` role becomes `system`."""
    fields = "role", "content", "tool_calls", "tool_call_id"
    message = with_sound_content({key: sent[key] for key in fields if sent.get(key) is not None})
    if not is_message(message):
        raise InputError(
            "each message must have a known role and content, and the assistant's may hold no image"
        )
    role = "system" if message["role"] == "developer" else message["role"]
    if role == "assistant" and (thought := {key: sent[key] for key in _REASONING if sent.get(key)}):
        message = with_sound_content(with_tagged_thought(message | thought))
    return message | {"role": role, "content": message.get("content", "")}
