"""A real MCP server's tools, as a task's."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import ROWS, call, eventually, exact
from toolgym import ChatEnv, InfrastructureError, InputError, mcp_tools

SERVER = [sys.executable, str(Path(__file__).parents[1] / "mcp_server.py")]


def use(tools, action, **kwargs):
    env = ChatEnv(ROWS, verifier=exact, tools=tools, **kwargs)
    env.reset()
    messages, *_, info = env.step(action)
    return [message["content"] for message in messages], info["tool_errors"]


@pytest.fixture(scope="module")
def tools():
    return mcp_tools(SERVER, env={"GREETING": "hello"})


def test_a_servers_tools_are_listed_and_called(tools):
    schema = ChatEnv(ROWS, verifier=exact, tools=tools).reset()[1]["tools"][0]["function"]
    assert (schema["name"], schema["description"]) == ("add", "Add two numbers.")
    assert schema["parameters"]["required"] == ["a", "b"]
    assert use(tools, call("add", a=2, b=3) + call("setting", name="GREETING")) == (["5", "hello"], 0)
    assert use(pickle.loads(pickle.dumps(tools)), call("add", a=1, b=1)) == (["2"], 0)


def test_a_rejected_call_is_the_models_mistake(tools):
    (text,), errors = use(tools, call("add", a="two"))
    assert (text.startswith("Error:"), errors) == (True, 1)


def test_a_late_call_leaves_the_connection_usable(tools):
    assert use(tools, call("wait", seconds=600), tool_timeout=0.2)[1] == 1
    assert use(tools, call("add", a=2, b=2)) == (["4"], 0)


def test_a_lost_server_fails_the_episode_and_is_started_again(tools):
    with pytest.raises(InfrastructureError, match="MCP server"):
        use(tools, call("crash"))
    assert use(tools, call("add", a=2, b=2)) == (["4"], 0)


def test_only_some_tools_may_be_kept(tools):
    assert [tool.name for tool in mcp_tools(SERVER, only=["wait"], env={"GREETING": "hello"})] == ["wait"]
    with pytest.raises(InputError, match="add"):
        mcp_tools(SERVER, only=["ad"], env={"GREETING": "hello"})


def test_a_server_that_does_not_start_is_named():
    with pytest.raises(InfrastructureError, match="no-such-program"):
        mcp_tools("no-such-program --flag")


def test_a_server_on_http():
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*SERVER, str(port)]) as server:
        try:
            assert eventually(is_up)
            tools = mcp_tools(f"http://127.0.0.1:{port}/mcp")
            assert use(tools, call("add", a=20, b=22)) == (["42"], 0)
        finally:
            server.kill()
    with pytest.raises(InfrastructureError, match="MCP server"):
        use(tools, call("add", a=1, b=1))


def test_each_episode_may_have_a_server_of_its_own_which_ends_with_it():
    tools = pickle.loads(pickle.dumps(mcp_tools(SERVER, only=["process", "add"], per_episode=True)))
    first, second = (ChatEnv(ROWS, verifier=exact, tools=tools) for _ in range(2))
    servers = []
    for env in (first, second, first):
        env.reset()
        servers.append(int(env.step(call("process"))[0][0]["content"]))
        assert env.run_tool("process") == str(servers[-1])
    assert len(set(servers)) == 3
    assert [*map(psutil.pid_exists, servers)] == [False, True, True]
    first.step("An answer."), second.close()
    assert not any(map(psutil.pid_exists, servers))
