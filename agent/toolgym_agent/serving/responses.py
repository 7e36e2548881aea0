"""OpenAI's Responses API, as Chat Completions. Nothing is stored, so each request has the whole history."""

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import pydantic

from toolgym.chat.messages import Content, Message, Part, content_of, parts_of
from toolgym.errors import InputError
from toolgym_agent.serving.wire import Answer, ChatRequest, Said, named_events

Event = dict[str, Any]


class _Part(pydantic.BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Image(pydantic.BaseModel):
    type: Literal["input_image"]
    image_url: str | None = None
    detail: str | None = None

    def as_chat(self) -> Part:
        if not self.image_url:
            raise InputError(
                "an image needs a data URL as its image_url: no file is stored here for a file_id"
            )
        return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}


_Parts = list[Annotated[_Part | _Image, pydantic.Field(discriminator="type")]]


class _Message(pydantic.BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Call(pydantic.BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(pydantic.BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


class _Reasoning(pydantic.BaseModel):
    type: Literal["reasoning"]
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


def _in_full(item: Any) -> Any:
    """A message may leave out its type, and a text may stand for a list of parts."""
    if not isinstance(item, dict):
        return item
    texts = (key for key in ("content", "output") if isinstance(item.get(key), str))
    return {"type": "message"} | item | {key: [{"type": "text", "text": item[key]}] for key in texts}


def _as_items(value: Any) -> Any:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    return [*map(_in_full, items)] if isinstance(items, list) else items


class _Tool(pydantic.BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Choice(pydantic.BaseModel):
    type: Literal["function"]
    name: str


class _Text(pydantic.BaseModel):
    format: dict[str, Any] | None = None


_Item = Annotated[_Message | _Call | _Result | _Reasoning, pydantic.Field(discriminator="type")]


class ResponsesRequest(pydantic.BaseModel):
    model: str = ""
    input: Annotated[list[_Item], pydantic.BeforeValidator(_as_items), pydantic.Field(min_length=1)]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice | None = None
    text: _Text | None = None
    max_output_tokens: int | None = pydantic.Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    top_logprobs: Literal[0] | None = None
    background: Literal[False] | None = None
    previous_response_id: Any = None
    conversation: Any = None

    def as_chat(self) -> ChatRequest:
        if self.previous_response_id or self.conversation:
            raise InputError("no response is stored here, so send the whole history as input")
        form, choice = self.text and self.text.format, self.tool_choice
        return ChatRequest(
            **self.model_dump(include={"model", "temperature", "top_p", "stream"}),
            max_tokens=self.max_output_tokens,
            messages=self._messages(),
            tools=[
                {"type": "function", "function": tool.model_dump(exclude={"type"}, exclude_none=True)}
                for tool in self.tools or ()
            ],
            tool_choice={"function": {"name": choice.name}} if isinstance(choice, _Choice) else choice,
            response_format={"type": form.get("type"), "json_schema": form} if form else None,
        )

    def _messages(self) -> list[Message]:
        """One reply is several items: its reasoning, its text and its calls."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        for item in self.input:
            if isinstance(item, _Result):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)}
                )
                continue
            if isinstance(item, _Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _content(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            if isinstance(item, _Call):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif isinstance(item, _Reasoning):
                messages[-1]["reasoning"] = _content(item.content or item.summary or [])
            else:
                messages[-1]["content"] = _content(item.content, after=parts_of(messages[-1]))
        return messages


def _content(parts: Iterable[_Part | _Image], after: Iterable[Part] = ()) -> Content:
    return content_of([*after, *(part.text if isinstance(part, _Part) else part.as_chat() for part in parts)])


def responses_reply(request: ResponsesRequest, answer: Answer) -> dict[str, Any] | str:
    """Return the response or, for a stream, all its server-sent events as one text."""
    said = Said.of(answer.messages[0])
    response = {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "incomplete" if said.cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if said.cut_off else None,
        "error": None,
        "output": [*_items(said)],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [tool.model_dump() for tool in request.tools or ()],
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "output_tokens": answer.sampled_tokens,
            "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
    if not request.stream:
        return response
    return named_events(
        event | {"type": f"response.{name}", "sequence_number": number}
        for number, (name, event) in enumerate(_events(response))
    )


def _items(said: Said) -> Iterator[dict[str, Any]]:
    done = {"status": "completed"}
    if said.thought:
        content = [{"type": "reasoning_text", "text": said.thought}]
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    if said.text or not said.calls:
        parts = [{"type": "output_text", "text": said.text, "annotations": [], "logprobs": []}]
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": parts, **done}
    for call in said.calls:
        yield {
            "type": "function_call",
            "id": _new_id("fc"),
            "call_id": call["id"],
            **call["function"],
            **done,
        }


def _events(response: dict[str, Any]) -> Iterator[tuple[str, Event]]:
    begun: Event = response | {
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        is_call = item["type"] == "function_call"
        empty: Event = {**item, "status": "in_progress"}
        empty["arguments" if is_call else "content"] = "" if is_call else []
        yield "output_item.added", {"output_index": index, "item": empty}
        if is_call:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {key: item[key] for key in ("name", "arguments")}
        else:
            (part,), place = item["content"], place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"
