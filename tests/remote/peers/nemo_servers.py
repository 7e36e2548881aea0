"""NeMo Gym's counter example and its own agent, whose model replays a script. Runs in NeMo Gym's environment.

The arguments are a file for the example's rows, and a port. The agent and the model take the next two.
"""

import asyncio
import json
import shutil
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from nemo_gym.config_types import BaseServerConfig
from nemo_gym.server_utils import GlobalAIOHTTPAsyncClientConfig, ServerClient, set_global_aiohttp_client
from omegaconf import DictConfig
from resources_servers.example_session_state_mgmt import app as counter
from responses_api_agents.simple_agent.app import SimpleAgent, SimpleAgentConfig

KINDS = {"counter": "resources_servers", "agent": "responses_api_agents", "model": "responses_api_models"}
PLACES = {name: {"host": "127.0.0.1", "port": int(sys.argv[2]) + at} for at, name in enumerate(KINDS)}
model = FastAPI()


@model.post("/v1/responses")
async def replay(request: Request):
    """The script is the request's `metadata`: a call's arguments for each turn, and then words."""
    asked = await request.json()
    turn = sum(item.get("type") == "function_call" for item in asked["input"])
    calls = json.loads(asked["metadata"]["script"])
    said = [{"type": "output_text", "text": "Done.", "annotations": []}]
    item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": said}
    if turn < len(calls):
        name, arguments = calls[turn]["name"], json.dumps(calls[turn]["arguments"])
        item = {"type": "function_call", "call_id": f"c{turn}", "name": name, "arguments": arguments}
    constant = {"id": "r", "created_at": 0, "model": "script", "object": "response", "tools": []}
    return constant | {"output": [item], "parallel_tool_calls": True, "tool_choice": "auto"}


async def main():
    set_global_aiohttp_client(GlobalAIOHTTPAsyncClientConfig())
    everyone = DictConfig({name: {kind: {name: PLACES[name]}} for name, kind in KINDS.items()})
    client = ServerClient(head_server_config=BaseServerConfig(**PLACES["agent"]), global_config_dict=everyone)
    own = {name: {"name": name, "entrypoint": "", **place} for name, place in PLACES.items()}
    refs = {name: {"type": kind, "name": name} for name, kind in KINDS.items()}
    resources = counter.StatefulCounterResourcesServer(
        config=counter.StatefulCounterResourcesServerConfig(**own["counter"]), server_client=client
    )
    agent = SimpleAgent(
        config=SimpleAgentConfig(
            **own["agent"], resources_server=refs["counter"], model_server=refs["model"]
        ),
        server_client=client,
    )
    apps = [resources.setup_webserver(), agent.setup_webserver(), model]
    listeners = [socket.create_server((place["host"], place["port"])) for place in PLACES.values()]
    print(f"http://127.0.0.1:{sys.argv[2]}", flush=True)
    servers = [uvicorn.Server(uvicorn.Config(app, log_level="error")) for app in apps]
    await asyncio.gather(*(server.serve([own]) for server, own in zip(servers, listeners, strict=True)))


shutil.copy(Path(counter.__file__).with_name("data") / "example.jsonl", sys.argv[1])
asyncio.run(main())
