"""A row's own tools, calls that are the answer, and what a verifier may ask for."""

import functools
import json

import gymnasium as gym
import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolgym
from scripted import scripted_policy
from support import call, reverse
from toolgym import ChatEnv, InputError, tool_calls
from toolgym.chat.calls import calls_as_text
from toolgym.tools.rows import read_right_calls, read_schema
from toolgym.verifiers import Rubric
from toolgym_agent import rescore, rollout

WEATHER = {"name": "weather", "description": "Get it.", "parameters": {"type": "object", "properties": {}}}
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from(["", "object", "dict", "List[int], optional", "[", "é"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "properties", "items", "name", "function", "arguments", "required"]),
            inner,
        )
    ),
)
toolgym.register("test/ByRow-v0")


def shout(text: str) -> str:
    """Say it louder."""
    return text.upper()


def native(name, arguments, content=None):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": content, "tool_calls": [{"id": "a", "function": function}]}


def offered(column, tools=(reverse, shout)):
    env = ChatEnv([{"question": "q", "tools": column}], verifier=lambda response, task: 0, tools=tools)
    return [tool["function"]["name"] for tool in env.reset()[1]["tools"]]


@pytest.mark.parametrize(
    ("column", "names"),
    [
        (["shout"], ["shout"]),
        ('["shout"]', ["shout"]),
        ([{"name": "shout", "description": "Its own."}, WEATHER], ["shout", "weather"]),
        ([], []),
        (None, ["reverse", "shout"]),
        ("hammer, saw", ["reverse", "shout"]),
        ([{"name": "hammer", "price": 3}], ["reverse", "shout"]),
    ],
)
def test_a_row_chooses_among_the_task_s_tools(column, names):
    assert offered(column) == names


def test_a_row_whose_tools_are_all_unknown_gets_the_task_s_and_a_misspelt_one_is_refused():
    assert offered([WEATHER]) == offered(["hammer"]) == ["reverse", "shout"]
    with pytest.raises(InputError, match="names shuot, which the task lacks; did you mean shout"):
        offered(["reverse", "shuot"])


@pytest.mark.parametrize("column", [None, [WEATHER], json.dumps([{"type": "function", "function": WEATHER}])])
@pytest.mark.parametrize("action", [call("weather", city="Oslo"), native("weather", '{"city": "Oslo"}')])
def test_a_call_that_nothing_runs_is_the_answer(column, action):
    row = {"question": "q", "tools": column, "answer": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    env = ChatEnv([row], verifier=lambda response, task: tool_calls(response) == task["answer"])
    env.reset()
    assert env.step(action)[:3] == ([], 1, True)


def test_a_subclass_gives_each_episode_its_tools():
    class Vault(ChatEnv):
        def tools_for(self, task):
            def peek() -> str:
                """See the secret."""
                return task["answer"]

            return [peek, WEATHER]

    env = Vault([{"question": "q", "answer": word} for word in ("a", "b")], verifier=lambda response, task: 1)
    assert [env.reset() and env.step(call("peek"))[0][0]["content"] for _ in range(2)] == ["a", "b"]
    assert env.step(call("weather"))[2]


@given(
    st.text(),
    st.sampled_from(["", "<think>", call("other"), "</think>", "<tool_call>", "<tool_<think>call>"]),
    st.text(),
)
def test_native_calls_are_the_only_ones_in_their_text(words, mark, argument):
    message = native("f", json.dumps({"x": argument + mark}), words + mark)
    assert tool_calls(calls_as_text(message)) == tool_calls(message)


def test_a_malformed_call_has_an_error():
    assert "error" in tool_calls(calls_as_text(native("f", "{")))[0]
    assert "error" in tool_calls('<tool_call>{"name": 7}</tool_call>')[0]


def test_a_verifier_may_ask_for_the_calls_but_keeps_its_own_defaults():
    seen = []

    def verifier(response, task, calls, tokens):
        seen.append((calls, tokens))
        return 1

    for own in (Rubric({"all": verifier}), functools.partial(verifier, tokens="mine")):
        example = [
            {"role": "user", "content": "q"},
            native("shout", "{}", ""),
            {"role": "user", "content": "q"},
        ]
        env = ChatEnv([{"prompt": example}], verifier=own, tools=[shout])
        env.reset()
        env.step(call("shout", text="a") + call("shout"))
        env.step({"role": "assistant", "content": "Done.", "tokens": 7})
    (calls, tokens), (_, mine) = seen
    assert [(own["arguments"], "error" in own) for own in calls] == [({"text": "a"}, False), ({}, True)]
    assert (len(tokens), tokens[1], mine, "tokens" in env.messages[-1]) == (2, 7, "mine", False)


@pytest.mark.anyio
async def test_a_verifier_gets_the_sampled_tokens_in_a_rollout_and_a_rescoring():
    verifier = Rubric({"count": lambda response, task, tokens: 1000 * tokens[0] + tokens[1]})
    envs = gym.make_vec("test/ByRow-v0", 1, data=[{"question": "q"}], tools=[shout], verifier=verifier)
    policy = scripted_policy([call("shout", text="a"), "Done."])
    episodes = await rollout(envs, policy)
    first, second = map(len, policy.sampler.replies)
    assert episodes[0].reward == (await rescore(envs, episodes))[0].reward == 1000 * first + second
    envs.close()


def test_xlam_s_parameters_become_a_json_schema():
    parameters = {
        "type": {"type": "str", "description": "Its kind.", "default": "an example"},
        "ids": {"type": "List[int], optional", "default": ""},
        "pair": {"type": "Union[int, str]"},
    }
    schema = read_schema({"name": "f", "parameters": parameters}, "here")["function"]["parameters"]
    jsonschema.Draft202012Validator.check_schema(schema)
    assert schema["required"] == ["type", "pair"]
    assert schema["properties"] == {
        "type": {"type": "string", "description": "Its kind."},
        "ids": {"type": "array", "items": {"type": "integer"}, "default": ""},
        "pair": {},
    }


@given(JSON)
def test_any_value_is_read_or_refused(value):
    for read in (
        lambda: read_schema({"name": "f", "parameters": value}, ""),
        lambda: read_right_calls(value, ""),
    ):
        try:
            found = read()
        except InputError:
            continue
        assert json.loads(json.dumps(found)) == found
