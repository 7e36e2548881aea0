"""Tools and calls as data sets write them: OpenAI's shape, Anthropic's, BFCL's and xLAM's."""

import re
from collections.abc import Mapping
from typing import Any

from toolgym.chat.calls import Call, call_from, plain_json
from toolgym.chat.messages import ToolSchema
from toolgym.data.task import unpacked
from toolgym.errors import InputError

_PARAMETERS = ("parameters", "input_schema", "inputSchema")
_JSON_TYPES = {
    "str": "string", "string": "string", "int": "integer", "integer": "integer", "float": "number",
    "number": "number", "bool": "boolean", "boolean": "boolean", "list": "array", "tuple": "array",
    "set": "array", "array": "array", "dict": "object", "object": "object", "null": "null",
}  # fmt: skip
_PYTHON_TYPE = re.compile(r"\s*(\w+)(?:\[(.*)\])?")
_MAY_BE_LEFT_OUT = re.compile("optional|default", re.IGNORECASE)


def listed(value: object) -> list[Any] | None:
    """A list, in which Parquet and CSV may hold the whole or each item as text. None for anything else."""
    items = unpacked(value.strip() if isinstance(value, str) else value)
    return [*map(unpacked, items)] if isinstance(items, list | tuple) else None


def is_schema(value: object) -> bool:
    return isinstance(value, Mapping) and (
        isinstance(unpacked(value.get("function")), Mapping)
        or ("name" in value and any(key in value for key in ("description", *_PARAMETERS)))
    )


def read_schema(value: object, place: str) -> ToolSchema:
    """Return a tool in OpenAI's shape, with JSON Schema's names for its types."""
    function = unpacked(value.get("function")) or value if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
        raise InputError(f"{place}: a tool needs a name, a description and parameters, unlike {value!r:.80}")
    parameters: Any = next((unpacked(function[key]) for key in _PARAMETERS if function.get(key)), {})
    if not isinstance(parameters, Mapping):
        raise InputError(f"{place}: the parameters of {name} must be a JSON schema, not {parameters!r:.80}")
    try:
        schema = plain_json({"type": "object", "properties": {}} | _in_json_types(_as_object(parameters)))
    except (ValueError, RecursionError):
        raise InputError(f"{place}: the parameters of {name} are not JSON, or nest too deeply") from None
    declared = {"name": name, "description": function.get("description") or "", "parameters": schema}
    return {"type": "function", "function": declared}


def _as_object(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """xLAM lists the properties alone. Its `default` is only an example, unless the type says `optional`."""
    given = {name: value for name, value in parameters.items() if value is not None}
    is_flat = all(isinstance(value, Mapping) for value in given.values())
    inner = given.get("properties")
    if not is_flat or (inner is not None and not isinstance(inner.get("type"), str)):
        return given
    required = [
        name
        for name, own in given.items()
        if own.get("required") is not False and not _MAY_BE_LEFT_OUT.search(str(own.get("type")))
    ]
    properties = {
        name: {key: value for key, value in own.items() if name not in required or key != "default"}
        for name, own in given.items()
    }
    return {"properties": properties, "required": required}


def _in_json_types(schema: Any) -> Any:
    """Parquet gives each property the keys of all, so those that are None go."""
    if not isinstance(schema, Mapping):
        return schema
    plain = {key: value for key, value in schema.items() if value is not None or key == "default"}
    if isinstance(plain.get("required"), bool):
        del plain["required"]
    if isinstance(kind := plain.get("type"), str):
        del plain["type"]
        plain = _typed(kind) | plain
    if isinstance(properties := plain.get("properties"), Mapping):
        plain["properties"] = {key: _in_json_types(own) for key, own in properties.items() if own is not None}
    return plain | ({"items": _in_json_types(plain["items"])} if "items" in plain else {})


def _typed(kind: str) -> dict[str, Any]:
    """`List[int], optional` is an array of integers. A type that JSON lacks, such as `any`, is left open."""
    outer, inner = match.groups("") if (match := _PYTHON_TYPE.match(kind)) else ("", "")
    if outer == "Optional":
        return _typed(inner)
    if not (name := _JSON_TYPES.get(outer.lower())):
        return {}
    items = _typed(inner) if outer.lower() in ("list", "set") else {}
    return {"type": name} | ({"items": items} if items else {})


def read_right_calls(value: object, place: str) -> list[Call]:
    """Return a row's reference calls. One call may stand for a list of one."""
    items = listed(value)
    if items is None and isinstance(single := unpacked(value), Mapping):
        items = [single]
    if items is None:
        raise InputError(f'{place} must be a list of {{"name": ..., "arguments": ...}}, not {value!r:.80}')
    calls = []
    for item in items:
        function = item.get("function") or item if isinstance(item, Mapping) else {}
        if unknown := isinstance(function, Mapping) and function.keys() - {"name", "arguments", "id", "type"}:
            raise InputError(f"{place}: a call has a name and arguments, and no {min(unknown)!r}")
        is_bare = isinstance(function, Mapping) and function.get("arguments") is None
        if (call := call_from({**function, "arguments": {}} if is_bare else function)).fault:
            raise InputError(f"{place}: {call.fault}, unlike {item!r:.80}")
        calls.append(call.as_dict())
    return calls
