import dataclasses
import enum
import functools
import json
import sys
import threading
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROWS, call, exact, reverse
from toolgym import ChatEnv, InfrastructureError, InputError
from toolgym.chat.calls import MAX_CALLS, split_calls


class Unit(enum.Enum):
    METRE = "m"


@dataclasses.dataclass
class Point:
    x: int


def measure(
    points: list[Point],
    unit: Unit,
    schema: Literal["a", "b"] = "a",
    scale: Annotated[int, pydantic.Field(gt=0)] = 1,
):
    """Measure points.

    Args:
        points: Where they are.
    """
    return {"total": scale * sum(point.x for point in points), "unit": unit, "schema": schema}


def add(a: int, b: int = 1) -> int:
    return a + b


def play(tools, action, **kwargs):
    env = ChatEnv(ROWS, verifier=exact, tools=tools, **kwargs)
    env.reset()
    messages, reward, terminated, _, info = env.step(action)
    assert (reward, terminated) == (0.0, False)
    return [message["content"] for message in messages], info


def schema_of(function):
    return ChatEnv(ROWS, verifier=exact, tools=[function]).reset()[1]["tools"][0]["function"]


def test_the_schema_comes_from_signature_and_docstring():
    assert schema_of(reverse) == {
        "name": "reverse",
        "description": "Reverse a string.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string"}},
            "required": ["text"],
            "additionalProperties": False,
        },
    }
    parameters = schema_of(measure)["parameters"]
    assert parameters["required"] == ["points", "unit"]
    assert parameters["properties"]["points"]["description"] == "Where they are."
    assert parameters["properties"]["schema"] == {"type": "string", "enum": ["a", "b"], "default": "a"}


def test_arguments_arrive_as_the_declared_types_and_results_leave_as_json():
    (result,), _ = play([measure], call("measure", points=[{"x": 2}, {"x": 3}], unit="m", scale=2))
    assert json.loads(result) == {"total": 10, "unit": "m", "schema": "a"}


def test_a_default_given_as_a_field_is_its_value():
    def double(x: int = pydantic.Field(5, description="A number.")) -> int:
        return 2 * x

    assert play([double], call("double"))[0] == ["10"]


def test_methods_partials_and_arrays_work():
    class Counter:
        def ones(self, count: int):
            return np.ones(count, int)

    assert play([Counter().ones], call("ones", count=2))[0] == ["[1, 1]"]
    preset = functools.partial(add, b=10)
    assert play([preset], call("add", a=1))[0] == ["11"]
    assert "Extra inputs" in play([preset], call("add", a=1, b=0))[0][0]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ('<tool_call>{"name": "add", "argum', "not valid JSON"),
        ("<tool_call></tool_call>", "not valid JSON"),
        ("<tool_call>[1, 2]</tool_call>", "must look like"),
        ('<tool_call>{"name": ["add"]}</tool_call>', "must look like"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "JSON object"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1}}}</tool_call>', "expected </tool_call>"),
        ("<tool_call>" + "[" * 100_000, "nested too deeply"),
        ("<tool_call>" + "9" * 100_000, "not valid JSON"),
        (call("x" * 100_000), "the tools are add"),
        (call("add"), "a: Field required"),
        (call("add", a="1"), "a: Input should be a valid integer"),
        (call("add", a=True), "a: Input should be a valid integer"),
        (call("add", a=1, **{"c" * 100_000: 2}), "bad arguments"),
        (call("add", a=1) * (MAX_CALLS + 1), f"at most {MAX_CALLS} calls"),
        ({"role": "assistant", "tool_calls": [None]}, "must look like"),
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]},
            "not valid JSON",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_call_is_a_short_error_observation(action, cause):
    (result,), info = play([add], action)
    assert result.startswith("Error: ")
    assert cause in result
    assert len(result) < 500
    assert info["tool_errors"] == 1


def test_one_bad_call_does_not_spoil_its_neighbours():
    results, info = play([add], call("add", a=1) + "<tool_call>{</tool_call>" + call("add", a=2))
    assert (results[0], results[2], info) == ("2", "3", {"tool_calls": 3, "tool_errors": 1})


@pytest.mark.parametrize("error", [ZeroDivisionError("no"), TimeoutError("slow"), SystemExit(3)])
def test_a_crash_is_an_observation(error):
    def crash() -> str:
        raise error

    assert play([crash], call("crash"))[0] == [f"Error: {type(error).__name__}: {error}"]


def test_an_async_tool_that_exits_leaves_the_background_loop_running():
    async def leave() -> str:
        sys.exit(3)

    async def stay() -> str:
        return "here"

    assert play([leave, stay], call("leave") + call("stay"))[0] == ["Error: SystemExit: 3", "here"]


def test_an_infrastructure_failure_is_not_an_observation():
    def search() -> str:
        raise InfrastructureError("the index is down")

    with pytest.raises(InfrastructureError, match="index is down"):
        play([search], call("search"))


def test_long_output_is_cut_and_says_so():
    assert play([reverse], call("reverse", text="x" * 25), max_tool_output=10)[0] == [
        "x" * 10 + "\n[15 more characters were cut]"
    ]


def test_a_call_in_reasoning_is_not_run():
    assert split_calls(f"<think>{call('add', a=1)}</think>2")[1] == []


def untyped(a): ...
def starred(*a: int): ...
def opaque(a: threading.Thread): ...


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([untyped], "needs a type annotation"),
        ([starred], "cannot be passed by name"),
        ([opaque], "no JSON schema"),
        ([lambda: 1], "<lambda>"),
        ([add, add], "two tools"),
        (["add"], "must be a function"),
    ],
)
def test_an_unusable_tool_is_refused_when_the_env_is_made(tools, cause):
    with pytest.raises(InputError, match=cause):
        ChatEnv(ROWS, verifier=exact, tools=tools)


FRAGMENTS = st.sampled_from(["<tool_call>", "</tool_call>", "{", "}", '"', "\\", '"name"', ":", '"add"', " "])
TEXT = st.lists(FRAGMENTS | st.text(max_size=3), max_size=12).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT, lambda inner: st.lists(inner, max_size=3), max_leaves=4
)


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), min_size=1, max_size=3))
def test_written_calls_are_read_back(argument_sets):
    text = "\n".join(
        f"<tool_call> {json.dumps({'name': 'f', 'arguments': each})}\n</tool_call>" for each in argument_sets
    )
    rest, calls = split_calls(f"Well. {text}")
    assert (rest, [each.arguments for each in calls]) == ("Well.", argument_sets)


@given(TEXT)
def test_any_text_with_an_opening_tag_gets_an_answer(text):
    results, info = play([add], "<tool_call>" + text)
    assert len(results) == info["tool_calls"] >= 1
