"""The ways in which model families write a tool call.

A reader returns a reply's remaining text and its calls. It finds no call where the text does not fit.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from toolgym.chat.calls import CLOSE, DECODER, MAX_CALLS, OPEN, ToolCall, call_from, split_calls
from toolgym.chat.messages import ToolSchema, split_reasoning

CallReader = Callable[[str, list[ToolSchema]], tuple[str, list[ToolCall]]]

_FUNCTION = re.compile(r"\s*<function=([^>\n]{1,200})>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]{1,200})>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>\s*")
_BARE_NAME = re.compile(r"\s*([\w.-]{1,200})")
_ARGUMENT = re.compile(r"\s*<arg_key>([^<]{1,200})</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_SPACE = re.compile(r"\s*")


def read_tagged_json(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Hermes, Qwen2.5, Qwen3, and the fallback."""
    return split_calls(text)


def read_function_tags(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`: Qwen3.5, Nemotron."""
    return _read_tags(text, tools, _FUNCTION, _PARAMETER, _FUNCTION_END)


def read_key_value_tags(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`: GLM."""
    return _read_tags(text, tools, _BARE_NAME, _ARGUMENT, _SPACE)


def read_bare_json(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`{"name": ..., "parameters": ...}` as the whole reply: Llama 3."""
    try:
        value = DECODER.decode(text.strip().removeprefix("<|python_tag|>").strip())
    except (ValueError, RecursionError):
        return text, []
    if not isinstance(value, dict) or not {"name", "parameters"} <= value.keys():
        return text, []
    return "", [call_from({"name": value["name"], "arguments": value["parameters"]})]


def read_bracket_markers(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`[TOOL_CALLS]f[ARGS]{...}`: Mistral."""
    reasoning, body = split_reasoning(text)
    content, *blocks = body.split("[TOOL_CALLS]", MAX_CALLS)
    halves = (block.partition("[ARGS]") for block in blocks)
    calls = [
        call_from({"name": name.strip(), "arguments": rest if marker else None})
        for name, marker, rest in halves
    ]
    return (reasoning + content).strip(), calls


READERS: tuple[CallReader, ...] = (
    read_tagged_json,
    read_function_tags,
    read_key_value_tags,
    read_bare_json,
    read_bracket_markers,
)


def _read_tags(
    text: str, tools: list[ToolSchema], head: re.Pattern[str], pair: re.Pattern[str], tail: re.Pattern[str]
) -> tuple[str, list[ToolCall]]:
    reasoning, body = split_reasoning(text)
    content, *blocks = body.split(OPEN, MAX_CALLS)
    calls = []
    for block in blocks:
        inside, _, after = block.partition(CLOSE)
        if OPEN in block or not (name := head.match(inside)):
            return text, []
        pairs, position = [], name.end()
        while match := pair.match(inside, position):
            pairs.append((match[1], match[2]))
            position = match.end()
        if not tail.fullmatch(inside, position):
            return text, []
        calls.append(ToolCall(name[1], _typed(name[1], pairs, tools)))
        content += after
    return (reasoning + content).strip(), calls


def _typed(name: str, pairs: Iterable[tuple[str, str]], tools: list[ToolSchema]) -> dict[str, Any]:
    """Tags carry no types, so the tool's schema says which values are text."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    properties = parameters.get(name, {}).get("properties", {})
    arguments: dict[str, Any] = {}
    for key, text in pairs:
        schema = properties.get(key, {})
        kinds = [option.get("type") for option in schema.get("anyOf", [schema])]
        arguments[key] = text
        spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
        if "string" not in kinds or (spelled == "null" and "null" in kinds):
            with contextlib.suppress(ValueError, RecursionError):  # the tool's own validation reports it
                arguments[key] = DECODER.decode(spelled)
    return arguments
