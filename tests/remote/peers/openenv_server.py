"""Three envs on OpenEnv's own server, one for each kind of action. Runs in OpenEnv's environment."""

import random
import socket

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Move(Action):
    """Move along the line."""

    by: int


class Seen(Observation):
    text: str


class Letters(Environment):
    """Two turns, each paid for its share of characters at or above a letter that the seed draws."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.letter, self.turns = random.Random(seed).choice("AHOV"), 0
        return Seen(text=f"Write from {self.letter} on.")

    def step(self, action, **kwargs):
        if action.message == "crash":
            raise RuntimeError("a bug in the env")
        self.turns += 1
        share = sum(character >= self.letter for character in action.message) / max(len(action.message), 1)
        return Seen(text="More.", reward=share, done=self.turns >= 2)


class Line(Environment):
    """It pays again for each step after the end. Its server has the default room, for one session."""

    state = State()

    def reset(self, seed=None, goal=2, **kwargs):
        self.left = goal
        return Seen(text=f"Go {goal}.")

    def step(self, action, **kwargs):
        self.left -= action.by
        return Seen(text=f"{self.left} to go.", reward=self.left <= 0, done=self.left <= 0)


class Doubler(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("doubler")

        @tools.tool
        def double(number: int) -> int:
            """Double a number."""
            return 2 * number

        super().__init__(tools)

    def reset(self, seed=None, **kwargs):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **kwargs):
        raise TypeError("only tools can be called")


app = FastAPI()
app.mount("/letters", create_app(Letters, Say, Seen, max_concurrent_envs=64))
app.mount("/line", create_app(Line, Move, Seen))
app.mount("/doubler", create_app(Doubler, CallToolAction, CallToolObservation, max_concurrent_envs=4))
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
