"""`Remote-v0` against small imitations of OpenEnv and NeMo Gym, for failures that real ones seldom show."""

import uuid
from contextlib import ExitStack, closing, suppress

import gymnasium as gym
import pytest
from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse

from hosting import REMOTE, port_of, rewards_of, serving
from pictures import png, spelled, url_of
from support import call
from toolgym import InfrastructureError, InputError
from toolgym.errors import BadRowError
from toolgym_agent.serving.http import quiet_server
from toolgym_tasks.remote.responses import opening_of

TEXT = {"properties": {"message": {"type": "string"}, "metadata": {"type": "object"}}}
MOVE = {"properties": {"x": {"type": "integer"}, "metadata": {"type": "object"}}, "required": ["x"]}
TOOLS = {"properties": {"metadata": {"type": "object"}}}
ADD = {"type": "function", "name": "add", "description": "Add.", "parameters": {"type": "object"}}
ROW = {"responses_create_params": {"input": "Reach 3.", "tools": [ADD]}, "goal": 3}


def seen(reward=None, done=False, **fields):
    return {"type": "observation", "data": {"observation": fields, "reward": reward, "done": done}}


def error(code, **fields):
    return {"type": "error", "data": {"code": code, "message": "it says why", **fields}}


OPENING = seen(text="Begin.", metadata={"answer": "hidden"})


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def openenv(stack):
    """Makes an env whose server gives these answers in turn, and the list of the frames that it gets."""

    def make(action, *answers, **kwargs):
        app, frames, left = FastAPI(), [], list(answers)
        app.get("/schema")(lambda: {"action": action})

        @app.websocket("/ws")
        async def converse(socket: WebSocket):
            await socket.accept()
            with suppress(WebSocketDisconnect):
                while True:
                    frames.append((await socket.receive_json())["data"])
                    if not left:
                        return await socket.close()
                    await socket.send_json(left.pop(0))

        url = stack.enter_context(serving(quiet_server(app)))
        return stack.enter_context(closing(gym.make(REMOTE, url=url, **kwargs))), frames

    return make


def test_a_lone_text_field_gets_the_reply_without_its_reasoning(openenv):
    rows = [{"question": "Play well.", "reset": {"level": 2}}]
    env, frames = openenv(TEXT, OPENING, seen(None, text="More."), seen(True, True, text="Won."), data=rows)
    opening = [{"role": "user", "content": "Play well.\n\nBegin."}]
    assert env.reset(seed=5) == (opening, {"index": 0, "tools": []})
    assert env.step("<think>hm</think> up")[:3] == ([{"role": "user", "content": "More."}], 0.0, False)
    assert env.step("<think>never closed")[1:3] == (1.0, True)
    assert frames == [{"seed": 5, "level": 2}, {"message": "up"}, {"message": ""}]


def test_calls_after_the_end_are_not_sent(openenv):
    env, frames = openenv(MOVE, OPENING, seen(0.25, at=1, left=2), seen(1, True, at=2), seen(1, True))
    (tool,) = env.reset(seed=0)[1]["tools"]
    assert tool["function"]["parameters"] == {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    assert env.step("words")[:3] == (
        [{"role": "user", "content": "Call the tool act to take an action."}],
        0,
        False,
    )
    results, reward, done, _, info = env.step(call("act", x=1) * 3)
    assert (results[0]["content"], reward, done, info["tool_errors"]) == (
        '{"at": 1, "left": 2}',
        1.25,
        True,
        1,
    )
    with pytest.raises(gym.error.ResetNeeded):
        env.step(call("act", x=1))
    assert frames[1:] == [{"x": 1}] * 2


def test_an_invalid_action_is_the_models_mistake(openenv):
    env, _ = openenv(
        MOVE, OPENING, error("VALIDATION_ERROR", errors=[{"loc": ["x"], "msg": "Field required"}])
    )
    env.reset()
    (result,), reward, done, *_ = env.step(call("act"))
    assert (result["content"], reward, done) == (
        "Error: the action is not valid. x: Field required",
        0,
        False,
    )


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([], "no connection"),
        ([error("EXECUTION_ERROR")], "EXECUTION_ERROR: it says why"),
        ([error("SESSION_ERROR")], "SESSION_ERROR"),
        ([error("CAPACITY_REACHED")], "is full"),
        ([error("VALIDATION_ERROR", errors=[{"loc": ["board"], "msg": "missing"}])], "board"),
        ([seen("much")], "broke its protocol: reward"),
        ([seen(1e300)], "finite"),
        ([[1]], "broke its protocol"),
    ],
)
def test_an_openenv_servers_failure_is_never_a_reward(answers, words, openenv):
    with pytest.raises(InfrastructureError, match=words):
        rewards_of(openenv(MOVE, OPENING, *answers)[0], [call("act", x=1)])


def test_an_exception_can_be_put_down_to_the_model(openenv):
    env = openenv(MOVE, OPENING, error("EXECUTION_ERROR"), model_errors=["says why"])[0]
    env.reset()
    observation, reward, terminated, *_ = env.step(call("act", x=1))
    assert (observation[0]["content"], reward, terminated) == ("Error: it says why", 0, False)


def test_a_tool_servers_tools_and_their_errors(openenv):
    listed = seen(tools=[{"name": "look", "description": "Look.", "input_schema": {"type": "object"}}])
    found = seen(0.5, result={"content": [{"type": "text", "text": "a door"}]})
    faults = [
        seen(error={"error_type": kind, "message": "no"}) for kind in ("invalid_args", "transport_error")
    ]
    env, frames = openenv(TOOLS, error("CAPACITY_REACHED"), OPENING, listed, found, *faults)
    assert env.reset()[1]["tools"][0]["function"]["name"] == "look"
    results, reward, *_ = env.step(call("look", far=True) + call("look"))
    assert ([result["content"] for result in results], reward) == (["a door", "Error: no"], 0.5)
    assert frames[3] == {"type": "call_tool", "tool_name": "look", "arguments": {"far": True}}
    with pytest.raises(InfrastructureError, match="lost its tool"):
        env.step(call("look"))


def test_show_chooses_what_the_model_sees(openenv):
    assert (
        openenv(TEXT, OPENING, show="metadata")[0].reset()[0][0]["content"]
        == '{"metadata": {"answer": "hidden"}}'
    )
    with pytest.raises(InputError, match="has no txt; did you mean text"):
        openenv(TEXT, OPENING, show=["txt"])[0].reset()
    with pytest.raises(InputError, match="opens with no text"):
        openenv(TEXT, seen(metadata={"a": 1}))[0].reset()


def counter_server(requests):
    """Like NeMo Gym's, it takes any cookie, and scores a session that it does not know as wrong."""
    app, counts = FastAPI(), {}

    @app.post("/{route:path}")
    async def answer(route: str, request: Request):
        body, session = await request.json(), request.cookies.get("own") or uuid.uuid4().hex
        requests.append((route, body))
        status, content = body.get(f"{route}_gives") or (200, None)
        if route == "add":
            counts[session] = counts.get(session, 0) + body.get("n", 0)
        usual = {"reward": counts.get(session) == body["goal"]} if route == "verify" else counts.get(session)
        (reply := JSONResponse(content or usual, status)).set_cookie("own", session)
        return reply

    return quiet_server(app)


@pytest.fixture
def nemo(stack):
    url = stack.enter_context(serving(counter_server(requests := [])))

    def make(*rows, **kwargs):
        return stack.enter_context(closing(gym.make(REMOTE, url=url, protocol="nemo", data=rows, **kwargs)))

    make.requests = requests
    return make


def test_each_nemo_episode_has_its_own_cookie(nemo):
    first, second = nemo(ROW), nemo(ROW)
    first.reset(), second.reset()
    assert [env.step(call("add", n=n))[0][0]["content"] for env, n in ((first, 3), (second, 1))] == ["3", "1"]
    assert [env.step("Done.")[1] for env in (first, second)] == [1.0, 0.0]
    assert rewards_of(first, ["Done."]) == [0.0]


def test_the_verifier_gets_the_episode_as_items_even_at_the_turn_limit(nemo):
    actions = [f"<think>why</think>First.{call('add', n=1)}<tool_call>{{</tool_call>", call("add", n=2)]
    assert rewards_of(nemo(ROW, max_turns=2), actions) == [0.0, 1.0]
    route, body = nemo.requests[-1]
    thought, words, *calls = body["response"]["output"]
    assert (route, thought["summary"][0]["text"], words["content"][0]["text"]) == ("verify", "why", "First.")
    assert [item.get("arguments") or item["output"] for item in calls] == ['{"n": 1}', "1", '{"n": 2}', "3"]
    assert calls[0]["call_id"] == calls[1]["call_id"] != calls[2]["call_id"]


def test_a_model_reaches_only_its_rows_tools(nemo):
    (env := nemo(ROW)).reset()
    info = env.step("".join(map(call, ["verify", "seed_session", "../verify", "add/../verify", "add?x=1"])))[
        4
    ]
    assert (info["tool_errors"], [route for route, _ in nemo.requests]) == (5, ["seed_session"])


@pytest.mark.parametrize("status", [404, 422, 500])
def test_a_call_that_its_tool_refuses_is_an_observation(status, nemo):
    (env := nemo(ROW)).reset()
    assert env.step(call("add", add_gives=[status, "why"]))[0][0]["content"] == 'Error: "why"'


@pytest.mark.parametrize(
    ("route", "answer", "kind", "words"),
    [
        ("add", [503, "down"], InfrastructureError, "busy or down"),
        ("add", [500, "Hit an exception in A___b calling an inner server: x"], InfrastructureError, "inner"),
        ("verify", [500, "bug"], InfrastructureError, "answered 500"),
        (
            "verify",
            [200, {"reward": 0, "mask_sample": True, "failure_kind": "oom"}],
            InfrastructureError,
            "oom",
        ),
        ("verify", [200, {"reward": None}], InfrastructureError, "reward"),
        ("seed_session", [422, "no such field"], BadRowError, r"422 for data\[0\].*no such field"),
    ],
)
def test_a_nemo_servers_failure_is_never_a_reward(route, answer, kind, words, nemo):
    gives = {f"{route}_gives": answer}
    with pytest.raises(kind, match=words):
        rewards_of(nemo(ROW | gives), [call("add", **gives), "Done."])


def test_a_session_that_a_restart_lost_is_never_a_reward(stack):
    with serving(counter_server([])) as url:
        env = stack.enter_context(closing(gym.make(REMOTE, url=url, protocol="nemo", data=[ROW])))
        rewards_of(env, [call("add", n=3)])
    stack.enter_context(serving(counter_server([]), port_of(url)))
    with pytest.raises(InfrastructureError, match="may have restarted"):
        env.step("Done.")
    assert rewards_of(env, [call("add", n=3), "Done."]) == [0.0, 1.0]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ("words", "must be an object"),
        ({"input": []}, "must be text or a list"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "must hold a data URL"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": "Q", "tools": [ADD | {"name": "verify"}]}, "no tool named 'verify'"),
        ({"input": "Q", "tools": [ADD | {"name": ".."}]}, "no tool named '..'"),
    ],
)
def test_a_bad_nemo_row_is_left_out_and_named(asked, words, nemo):
    env = nemo({"responses_create_params": asked}, *[ROW] * 10).unwrapped
    with pytest.raises(BadRowError, match=words):
        env.task_at(0)
    assert env.reset()[1]["index"] == 1


def test_a_rows_input_may_be_an_earlier_conversation():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Q"}]},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "0"},
    ]
    system, user, assistant, result = opening_of({"instructions": "Be brief.", "input": items}, "row")
    assert (system["content"], user["content"], result["content"]) == ("Be brief.", "Q", "0")
    assert assistant["tool_calls"][0]["id"] == result["tool_call_id"] == "c"


BLOCK = {"type": "image", "data": url_of().partition(",")[2], "mimeType": "image/png"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": [{"type": "text", "text": "See"}, BLOCK]}, "See<red>"),
        ({"goal": "Go", "screen": url_of()}, '<red>{"goal": "Go", "screen": "[image 1]"}'),
    ],
)
def test_an_observations_images_are_shown(fields, expected, openenv):
    env, _ = openenv(TEXT, seen(**fields), seen(0, **fields))
    assert spelled(env.reset()[0]) == spelled(env.step("Hi")[0]) == [expected]


def test_an_openenv_tools_images_are_shown_after_the_rows(openenv):
    listed = seen(tools=[{"name": "look", "input_schema": {"type": "object"}}])
    results = ({"content": [BLOCK, {"type": "text", "text": "!"}]}, {"content": [BLOCK | {"data": "AAAA"}]})
    rows = [{"question": "Q", "image": png("blue")}]
    answers = (seen(0, result=result) for result in results)
    env, _ = openenv(TOOLS, seen(prompt=[BLOCK]), listed, *answers, data=rows)
    assert spelled(env.reset()[0]) == ["<blue>Q\n\n<red>"]
    assert spelled(env.step(call("look"))[0]) == ["<red>!"]
    assert spelled(env.step(call("look"))[0])[0].startswith("Error: an image is damaged")


def test_a_nemo_rows_images_are_shown(nemo):
    parts = [
        {"type": "input_image", "image_url": url_of(), "detail": "low"},
        {"type": "input_text", "text": "Q"},
    ]
    env = nemo(ROW | {"responses_create_params": {"input": [{"role": "user", "content": parts}]}})
    assert spelled(env.reset()[0]) == ["<red>Q"]
