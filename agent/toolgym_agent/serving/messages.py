"""Anthropic's Messages API, as Chat Completions."""

import json
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from toolgym.chat.messages import Content, Message, Part, content_of
from toolgym.errors import InputError
from toolgym_agent.rendering.conversation import prefill_of
from toolgym_agent.serving.wire import Answer, ChatRequest, CodedError, Said, named_events

_SIGNATURE = "unsigned"  # clients drop a thought that has none
_CHOICES: dict[str, Any] = {"auto": "auto", "any": "required", "none": "none"}
_AS_BLOCKS = pydantic.BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value or []
)


class _NoThreadsError(CodedError):
    """At this code, Anthropic's tool runner goes on by sending the whole history."""

    fields: ClassVar = {"details": {"error_code": "thread_unsupported_request"}}


class _Text(pydantic.BaseModel):
    type: Literal["text"]
    text: str


class _Source(pydantic.BaseModel):
    type: str
    media_type: Literal["image/png", "image/jpeg", "image/webp", "image/gif"] = "image/png"
    data: str = ""


class _Image(pydantic.BaseModel):
    type: Literal["image"]
    source: _Source

    def as_chat(self) -> Part:
        if (source := self.source).type != "base64":
            raise InputError(
                f"an image's source must be base64, not {source.type!r:.40}: "
                "no URL is fetched here, and no file is stored"
            )
        return {"type": "image_url", "image_url": {"url": f"data:{source.media_type};base64,{source.data}"}}


class _Thinking(pydantic.BaseModel):
    type: Literal["thinking"]
    thinking: str


class _Call(pydantic.BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Result(pydantic.BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Text | _Image, pydantic.Field(discriminator="type")]], _AS_BLOCKS] = []


_Block = Annotated[_Text | _Image | _Thinking | _Call | _Result, pydantic.Field(discriminator="type")]


class _Message(pydantic.BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], _AS_BLOCKS]

    def as_chat(self) -> Iterator[Message]:
        """A user's message holds the results of calls, which are messages of their own here."""
        message: Message = {"role": self.role, "content": _content(self.content)}
        for block in self.content:
            if isinstance(block, _Result):
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(block.content)}
            elif isinstance(block, _Thinking):
                message["reasoning"] = message.get("reasoning", "") + block.thinking
            elif isinstance(block, _Call):
                function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
                call = {"id": block.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
        if not (self.content and all(isinstance(block, _Result) for block in self.content)):
            yield message


class _Tool(pydantic.BaseModel):
    type: Literal["custom"] | None = None  # the others are defined on Anthropic's servers
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class _Choice(pydantic.BaseModel):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""


class _Output(pydantic.BaseModel):
    format: dict[str, Any] | None = None


class MessagesRequest(pydantic.BaseModel):
    model: str = ""
    messages: list[_Message] = pydantic.Field(min_length=1)
    system: Annotated[list[_Text], _AS_BLOCKS] = []
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    output_config: _Output | None = None
    max_tokens: int | None = pydantic.Field(None, ge=1)
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool | None = None
    thread: Any = None

    def as_chat(self) -> ChatRequest:
        if self.thread:
            raise _NoThreadsError("no thread is stored here, so send the whole history as messages")
        system = [{"role": "system", "content": _content(self.system)}] * bool(self.system)
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in self.tools or ()
        )
        form, choice = self.output_config and self.output_config.format, self.tool_choice
        return ChatRequest(
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}),
            stop=self.stop_sequences,
            messages=[*system, *(own for message in self.messages for own in message.as_chat())],
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice=_CHOICES.get(choice.type, {"function": {"name": choice.name}}) if choice else None,
            response_format={"type": "json_schema", "json_schema": form} if form else None,
        )


def _content(blocks: list[Any]) -> Content:
    parts: list[Part | str] = []
    for block in blocks:
        if isinstance(block, _Image):
            parts.append(block.as_chat())
        elif isinstance(block, _Text):
            parts.append(f"\n{block.text}" if parts and isinstance(parts[-1], str) else block.text)
    return content_of(parts)


def messages_reply(request: ChatRequest, answer: Answer) -> dict[str, Any] | str:
    """Return the message or, for a stream, all its server-sent events as one text."""
    said = Said.of(answer.messages[0], request.stops)
    blocks: list[dict[str, Any]] = []
    if said.thought:
        blocks.append({"type": "thinking", "thinking": said.thought, "signature": _SIGNATURE})
    if text := said.text.removeprefix(prefill_of(request.messages)):
        blocks.append({"type": "text", "text": text})
    for call in said.calls:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    ending = "tool_use" if said.calls else "stop_sequence" if said.stop else "end_turn"
    message = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": "max_tokens" if said.cut_off else ending,
        "stop_sequence": said.stop,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.sampled_tokens},
    }
    return named_events(_events(message)) if request.stream else message


def _events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    begun: dict[str, Any] = (
        message | dict.fromkeys(ending) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    )
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: dict[str, Any] = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {key: "" for key in block if key != "type"}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}
