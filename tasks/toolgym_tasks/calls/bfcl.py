"""The single-turn Python sets of the Berkeley Function Calling Leaderboard (Patil et al., 2025)."""

import functools
import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolgym import ChatEnv, InputError, Task, Verdict, tool_calls
from toolgym.chat.calls import Call, call_text
from toolgym.data.load import load_rows
from toolgym.data.sources import Rows
from toolgym.errors import require_choice
from toolgym.tools.rows import read_schema
from toolgym_tasks.calls.env import NO_TOOL_FITS, match_calls, parameters_by_tool

_WITH_ANSWERS = (
    "simple_python", "multiple", "parallel", "parallel_multiple",
    "live_simple", "live_multiple", "live_parallel", "live_parallel_multiple",
)  # fmt: skip
CATEGORIES = (*_WITH_ANSWERS, "irrelevance", "live_irrelevance", "live_relevance")
_LEFT_OUT = ""  # among an argument's allowed values, it says that the argument is optional
_IGNORED_IN_TEXT = str.maketrans("'", '"', " ,./-_*^")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")

Allowed = Mapping[str, list[Any]]


class BFCLEnv(ChatEnv):
    """The Berkeley Function Calling Leaderboard's single-turn sets, for evaluation.

    Args:
        data: The folder of the `BFCL_v4_*.json` files. By default, that of the package `bfcl-eval`.
        category: One of the sets, or a list of them.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        category: str | list[str] = "simple_python",
        **kwargs: Any,
    ) -> None:
        names = [category] if isinstance(category, str) else category
        categories = tuple(require_choice("category", name, CATEGORIES) for name in names)
        defaults: dict[str, Any] = {"verifier": verify_bfcl, "solution": _solution, "max_turns": 1}
        super().__init__(_rows(_folder(data), categories), **defaults | kwargs)


def _folder(data: str | os.PathLike[str] | None) -> Path:
    if data is None:
        if not ((spec := importlib.util.find_spec("bfcl_eval")) and spec.submodule_search_locations):
            raise InputError(
                "BFCL's data is in its package: run `pip install --no-deps bfcl-eval`, "
                "or name the folder of its files in data="
            )
        return Path(spec.submodule_search_locations[0], "data")
    if not isinstance(data, str | os.PathLike) or not (folder := Path(data).expanduser().absolute()).is_dir():
        raise InputError(f"data must be the folder of BFCL's files, not {data!r:.80}")
    return folder


@functools.lru_cache(maxsize=16)
def _rows(folder: Path, categories: tuple[str, ...]) -> Rows:
    tasks = []
    for category in categories:
        name = f"BFCL_v4_{category}.json"
        listed = load_rows(folder / "possible_answer" / name) if category in _WITH_ANSWERS else ()
        answers = {row["id"]: row["ground_truth"] for row in listed}
        for row in load_rows(folder / name):
            if answers and row["id"] not in answers:
                raise InputError(f"{row.origin}: possible_answer/{name} has no row {row['id']}")
            tools = [read_schema(_renamed(tool), row.origin) for tool in row["function"]]
            allowed = [
                _renamed({"name": name, "arguments": own})
                for call in answers.get(row["id"], ())
                for name, own in call.items()
            ]
            fields = {"id": row["id"], "category": category, "prompt": row["question"][0], "tools": tools}
            tasks.append(Task(fields | {"answer": allowed}, row.origin))
    return Rows(tasks, f"BFCL's {', '.join(categories)}")


def _renamed(named: Mapping[str, Any]) -> dict[str, Any]:
    """Endpoints refuse a dot in a tool's name, so BFCL too writes `math.sum` as `math_sum` for them."""
    return {**named, "name": _NOT_IN_A_NAME.sub("_", named["name"])}


def verify_bfcl(response: str, task: Task) -> Verdict:
    calls = tool_calls(response)
    if task["category"] not in _WITH_ANSWERS:
        has_called = bool(calls) and not any("error" in call for call in calls)
        is_right = has_called == (task["category"] == "live_relevance")
        return Verdict(float(is_right), "it calls a tool" if has_called else "it calls no tool")
    parameters = parameters_by_tool(task["tools"])
    return match_calls(calls, task["answer"], functools.partial(_fault, parameters))


def _fault(parameters: Mapping[str, Any], call: Call, right: Call) -> str:
    schema, given, allowed = parameters[right["name"]], call["arguments"], right["arguments"]
    needed = (name for name, values in allowed.items() if _LEFT_OUT not in values)
    if missing := [name for name in (*schema.get("required", ()), *needed) if name not in given]:
        return f"{missing[0]} is missing"
    for name, value in given.items():
        if name not in schema["properties"] or name not in allowed:
            return f"{name!r:.80} is not expected"
        if not _is_allowed(value, allowed[name], schema["properties"][name]):
            return f"{name} is {value!r:.80}, and not one of {allowed[name]!r:.200}"
    return ""


def _is_allowed(value: Any, allowed: list[Any], schema: Mapping[str, Any]) -> bool:
    """A whole number may stand for a float. An answer of another type than declared names a variable."""
    declared = _python_type(schema)
    value = float(value) if declared is float and type(value) is int and abs(value) < 1e300 else value
    shown = _type_of(allowed)
    if type(value) not in (declared, shown):
        return False
    if shown not in (None, declared):
        return value in allowed
    if isinstance(value, dict):
        return any(_fits(value, option) for option in allowed)
    if not isinstance(value, list):
        return _loosely(value) in map(_loosely, allowed)
    item = _python_type(schema.get("items", {}))
    options: list[Any] = [[] if option == _LEFT_OUT else option for option in allowed]
    if item is dict:
        return any(len(value) == len(option) and all(map(_fits, value, option)) for option in options)
    is_typed = _LEFT_OUT in allowed or any(
        all(type(own) in (item, _type_of(option)) for own in value) for option in options
    )
    return is_typed and [*map(_loosely, value)] in ([*map(_loosely, option)] for option in options)


def _fits(value: object, allowed: Allowed | str) -> bool:
    if not isinstance(value, dict) or isinstance(allowed, str):
        return False
    return all(key in value or _LEFT_OUT in own for key, own in allowed.items()) and all(
        _loosely(own) in map(_loosely, allowed.get(key, ())) for key, own in value.items()
    )


def _python_type(schema: Mapping[str, Any]) -> type:
    types = {"integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
    return types.get(schema.get("type", ""), str)


def _type_of(allowed: list[Any]) -> type | None:
    return next((_json_type(value) for value in allowed if value != _LEFT_OUT), None)


def _json_type(value: object) -> type:
    return float if isinstance(value, float) else type(value)  # the loader's floats remember their spelling


def _loosely(value: object) -> object:
    return value.translate(_IGNORED_IN_TEXT).lower() if isinstance(value, str) else value


def _solution(task: Task) -> str:
    parameters = parameters_by_tool(task["tools"])
    if task["category"] == "live_relevance":  # any call counts
        return call_text(next(iter(parameters)), {})
    calls = (
        call_text(call["name"], _example(call["arguments"], parameters[call["name"]]))
        for call in task["answer"]
    )
    return "\n".join(calls) or NO_TOOL_FITS


def _example(allowed: Allowed, schema: Mapping[str, Any]) -> dict[str, Any]:
    """The first allowed value of each argument that must be given."""
    example = {}
    for name, values in allowed.items():
        if _LEFT_OUT in values and name not in schema.get("required", ()):
            continue
        value = next((value for value in values if value != _LEFT_OUT), _LEFT_OUT)
        own = schema.get("properties", {}).get(name, {})
        if isinstance(value, dict) and own.get("type") == "object":
            value = _example(value, {})
        elif isinstance(value, list) and own.get("items", {}).get("type") == "object":
            value = [_example(item, {}) for item in value]
        example[name] = value
    return example
