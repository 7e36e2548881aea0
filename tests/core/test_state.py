"""A task that pays for the state that its tools leave."""

import asyncio
import itertools
import json

import pytest

from support import call
from toolgym import InputError, StateEnv
from toolgym.checks.subject import play, solving, total


def add(state: dict, name: str, amount: float) -> float:
    """Add to a jar."""
    state["jars"][name] += amount
    state["log"].append(name)
    return state["jars"][name]


def double(number: int) -> int:
    """It needs no state."""
    return 2 * number


def adding(name, amount):
    return {"name": "add", "arguments": {"name": name, "amount": amount}}


ROW = {
    "question": "q",
    "state": {"jars": {"a": 0.0, "b": 0.0}, "log": []},
    "calls": [adding("a", 0.1), adding("a", 0.1), adding("b", 1.0), adding("a", 0.1)],
}


def outcome(actions, row=ROW, **kwargs):
    env = StateEnv([row], **{"tools": [add, double]} | kwargs)
    for _ in range(2):  # the second episode must not see the first
        env.reset()
        steps = play(env, actions or solving(env))
    return total(steps), steps[-1][4]["reason"]


def test_the_solution_is_derived_from_rows_as_files_hold_them():
    as_text = {name: value if name == "question" else json.dumps(value) for name, value in ROW.items()}
    assert outcome(None) == outcome(None, as_text) == (1, "the state is right")
    schema = StateEnv([ROW], tools=[add]).reset()[1]["tools"][0]["function"]
    assert list(schema["parameters"]["properties"]) == ["name", "amount"]


def test_any_way_to_the_same_state_is_paid_and_a_difference_is_named():
    shorter = [
        call("double", number=1),
        call("add", name="b", amount=1),
        call("add", name="a", amount=0.3),
        "Done.",
    ]
    assert outcome(shorter, compare=lambda state: state["jars"])[0] == 1
    assert outcome(shorter)[1] == "state['log'] is ['b', 'a'], and should be ['a', 'a', 'b', 'a']"
    assert outcome(["Done."]) == (0, "state['jars']['a'] is 0.0, and should be 0.30000000000000004")


def test_the_words_count_only_once_the_state_is_right():
    refusal = ROW | {"calls": [], "answer": "No."}
    assert outcome(["<think>"], refusal) == (0, "the reply is empty")
    settings = {"verifier": lambda response, task: response == task["answer"]}
    actions = (None, ["Yes."], [call("add", name="a", amount=1), "No."])
    assert [outcome(own, refusal, **settings)[0] for own in actions] == [1, 0, 0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"calls": [adding("c", 1.0)]}, "its own call of add fails. Error: KeyError: 'c'"),
        ({"calls": [{"name": "add", "kwargs": {}}]}, "and no 'kwargs'"),
        ({"calls": "add"}, "must be a list"),
        ({"state": "{broken"}, "must be a dict"),
    ],
)
def test_a_bad_row_is_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        outcome(None, ROW | changes)


def test_a_state_that_no_episode_could_match_is_refused():
    ticks = itertools.count()

    def stamp(state: dict) -> str:
        """Note the time."""
        state["time"] = next(ticks)
        return "ok"

    with pytest.raises(InputError, match="another state each time"):
        outcome(None, ROW | {"calls": [{"name": "stamp"}]}, tools=[stamp])


def test_the_right_calls_have_the_tools_deadline():
    async def wait(state: dict) -> None:
        """Never end."""
        await asyncio.Event().wait()

    with pytest.raises(InputError, match=r"did not finish within 0\.05 s"):
        outcome(None, ROW | {"calls": [{"name": "wait"}]}, tools=[wait], tool_timeout=0.05)
