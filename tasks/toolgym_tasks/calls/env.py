"""The env of a function-calling task, and its rule for a right call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from toolgym import ChatEnv, InputError, Task, Verdict, tool_calls
from toolgym.chat.calls import Call, call_text
from toolgym.chat.messages import visible
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym.tools.rows import listed, read_right_calls, read_schema
from toolgym_tasks.calls.requests import LEVELS, make_request
from toolgym_tasks.levels import generated_unless

NO_TOOL_FITS = "None of these tools can do that."


class FunctionCallEnv(ChatEnv):
    """Choose tools and fill in their arguments, in four levels, or on rows of `question`, `tools`, `answer`.

    No call is run. The reward is 1 for the answer's calls, in any order, and for no others.

    Args:
        level: 1 to 4, for generated requests. By default, all levels.
    """

    def __init__(self, data: Data | None = None, *, level: int | None = None, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {"verifier": verify_calls, "solution": _solution, "max_turns": 1}
        super().__init__(generated_unless(data, level, LEVELS, make_request), **defaults | kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        if (schemas := listed(row["tools"])) is None:
            raise InputError(f"{row.origin}: 'tools' must be a list of schemas, not {row['tools']!r:.80}")
        tools = [read_schema(schema, f"{row.origin}: 'tools'") for schema in schemas]
        field = "answers" if "answers" in row and "answer" not in row else "answer"
        answer = read_right_calls(row[field], f"{row.origin}: {field!r}")
        known = parameters_by_tool(tools)
        for call in answer:
            if call["name"] not in known:
                raise InputError(f"{row.origin}: its answer calls {call['name']}, which is not in 'tools'")
            # Parquet gives each call the arguments of all.
            call["arguments"] = _without_nulls(call["arguments"])
            declared = known[call["name"]]["properties"]
            if declared and (unknown := call["arguments"].keys() - declared):
                raise InputError(
                    f"{row.origin}: its answer passes {min(unknown)}, which {call['name']} lacks"
                )
        asked = {} if own_prompt(row) else {"question": row.text("question", "query", "prompt")}
        return {**row, **asked, "tools": tools, "answer": answer}


def parameters_by_tool(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}


def _solution(task: Task) -> str:
    return "\n".join(call_text(**call) for call in task["answer"]) or NO_TOOL_FITS


def verify_calls(response: str, task: Task) -> Verdict:
    parameters = parameters_by_tool(task["tools"])

    def fault(call: Call, right: Call) -> str:
        properties = parameters[right["name"]]["properties"]
        defaults = {name: own["default"] for name, own in properties.items() if _has_default(own)}
        given, wanted = (_without_nulls(defaults) | _without_nulls(own["arguments"]) for own in (call, right))
        name = next(
            (name for name in (*wanted, *given) if not _same(given.get(name), wanted.get(name))), None
        )
        return "" if name is None else f"{name:.80} is {given.get(name)!r:.80}, not {wanted.get(name)!r:.80}"

    if not task["answer"] and not visible(response):
        return Verdict(0.0, "the reply is empty")
    return match_calls(tool_calls(response), task["answer"], fault)


def match_calls(calls: list[Call], wanted: Sequence[Call], fault: Callable[[Call, Call], str]) -> Verdict:
    """Pay 1 if calls and wanted ones pair off, in any order. `fault` compares two calls of one tool."""
    if malformed := next((call["error"] for call in calls if "error" in call), None):
        return Verdict(0.0, malformed)
    if len(calls) != len(wanted):
        return Verdict(0.0, f"expected {len(wanted)} call{'s' * (len(wanted) != 1)}, got {len(calls)}")

    def mismatch(call: Call, right: Call) -> str:
        if call["name"] != right["name"]:
            return f"{call['name']!r:.80} is called, and not {right['name']}"
        return fault(call, right)

    faults = [[mismatch(call, right) for call in calls] for right in wanted]
    taken: dict[int, int] = {}

    def place(right: int, tried: set[int]) -> bool:
        """Bipartite matching, since one call may fit several of the wanted ones."""
        for call in (call for call, why in enumerate(faults[right]) if not why and call not in tried):
            tried.add(call)
            if call not in taken or place(taken[call], tried):
                taken[call] = right
                return True
        return False

    for right in range(len(wanted)):
        if not place(right, set()):
            return Verdict(0.0, next(why for call, why in enumerate(faults[right]) if call not in taken))
    return Verdict(1.0, "the right calls" if wanted else "no call, as none fits")


def _has_default(schema: object) -> bool:
    return isinstance(schema, Mapping) and "default" in schema


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _same(given: Any, wanted: Any) -> bool:
    """JSON's equality: 2 is 2.0, but true is not 1."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_same(given[key], wanted[key]) for key in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)
