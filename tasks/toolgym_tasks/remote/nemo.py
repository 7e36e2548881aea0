"""A NeMo Gym resource server's task: seed a session, call its tools, and have it verify the episode."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from toolgym import InfrastructureError, InputError, Task, Turn
from toolgym.chat.messages import Message
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym.data.task import unpacked
from toolgym.env import Outcome
from toolgym.errors import BadRowError
from toolgym.interface import Info
from toolgym.tools.rows import read_schema
from toolgym.tools.toolbox import DeclaredTool, Tool, ToolError
from toolgym_tasks.remote.base import Contact, RemoteEnv
from toolgym_tasks.remote.responses import opening_of, response_of
from toolgym_tasks.remote.restarts import watch_of
from toolgym_tasks.remote.server import RefusedError, Reply, Server

_REQUEST = "responses_create_params"
_TOOL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_NO_TOOLS = ("seed_session", "close_session", "verify", "aggregate_metrics")
# A status of 500 is mostly a tool that raised on the model's arguments. These are the server's own failures.
_OWN_FAILURE = re.compile(r'"(Hit an exception in \S+ calling an inner server|Request was cancelled)')


class _Verdict(BaseModel):
    reward: float
    mask_sample: bool | None = None
    failure_kind: str | None = None
    failure_reason: str | None = None
    reward_components: dict[str, float] | None = None


def require_resource_server(server: Server) -> None:
    if server.request("/verify").status == 404:  # the route takes only POST, so a real one answers 405
        raise RefusedError(f"{server.url} has no /verify, so it is no NeMo Gym resource server")


class NemoEnv(RemoteEnv):
    """The server keeps an episode's state under a cookie. The rows are the client's."""

    def __init__(self, known: Contact, data: Data, **kwargs: Any) -> None:
        self._cookies: dict[str, str] = {}
        self._breaks = 0
        self._opening = 0
        super().__init__(known, data, **kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        if not isinstance(request := unpacked(row[_REQUEST]), Mapping):
            raise InputError(f"{row.origin}: {_REQUEST!r} must be an object, not {request!r:.80}")
        opening_of(request, row.origin)
        _functions_of(request, row.origin)
        try:
            json.dumps(fields := {**row, _REQUEST: request}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{row.origin} must hold only JSON values: {error}") from None
        return fields

    def begin(self, task: Task) -> list[Message]:
        def seed() -> Reply:
            self._cookies, self._breaks = {}, watch_of(self._server).enter(id(self))
            return self._post("seed_session", dict(task))

        self._require_accepted(self._server.when_available(seed), "seed_session")
        return opening_of(task[_REQUEST], task.origin)

    def tools_for(self, task: Task) -> Iterable[Tool]:
        return [
            DeclaredTool(**function, run=functools.partial(self._call, function["name"]))
            for function in _functions_of(task[_REQUEST], task.origin)
        ]

    def respond(self, response: str) -> Turn:
        return self._verify([])

    def end(self) -> None:
        watch_of(self._server).leave(id(self))

    def _opening_info(self) -> Info:
        self._opening = len(self.messages)
        return super()._opening_info()

    def _outcome_of(self, reply: Message) -> Outcome:
        """NeMo Gym's own agent has an episode verified at its limit of steps too."""
        outcome = super()._outcome_of(reply)
        if outcome.turn.done or self._turns_taken < self.max_turns:
            return outcome
        return Outcome(self._verify(outcome.observation), outcome.observation, outcome.info)

    def _call(self, name: str, arguments: dict[str, Any]) -> str:
        reply = self._post(name, arguments)
        if reply.status > 500 or (reply.status == 500 and _OWN_FAILURE.match(reply.text)):
            raise InfrastructureError(f"{self._server.url}/{name} answered {reply.status}: {reply.text:.300}")
        if reply.status >= 300:
            raise ToolError(reply.text)
        return reply.text

    def _verify(self, results: list[Message]) -> Turn:
        response = response_of([*self.messages[self._opening :], *results], self.task[_REQUEST])
        reply = self._post("verify", {**self.task, "response": response})
        watch_of(self._server).require_unbroken(self._breaks)
        self._require_accepted(reply, "verify")
        verdict = self._server.read(_Verdict, reply.text)
        reason = verdict.failure_reason or verdict.failure_kind or ""
        if verdict.mask_sample:
            raise InfrastructureError(f"{self._server.url} could not score {self.task.origin}. {reason}")
        return Turn("", verdict.reward, True, reason=reason, parts=verdict.reward_components or {})

    def _post(self, route: str, body: object) -> Reply:
        reply = self._server.request(f"/{route}", body, self._cookies)
        self._cookies |= reply.cookies
        return reply

    def _require_accepted(self, reply: Reply, route: str) -> None:
        if reply.status != 200:
            kind = BadRowError if reply.status == 422 else InfrastructureError
            answer = f"{reply.status} for {self.task.origin}: {reply.text:.300}"
            raise kind(f"{self._server.url}/{route} answered {answer}")


def _functions_of(request: Mapping[str, Any], origin: str) -> list[dict[str, Any]]:
    """A tool's name becomes a URL's path, so only the row's own names are called, and only plain ones."""
    if not isinstance(tools := request.get("tools") or [], list):
        raise InputError(f"{origin}: 'tools' must be a list, not {tools!r:.80}")
    functions = [read_schema(tool, f"{origin}: 'tools'")["function"] for tool in tools]
    for name in (function["name"] for function in functions):
        if name in _NO_TOOLS or not _TOOL_NAME.fullmatch(name):
            raise InputError(f"{origin}: a resource server can have no tool named {name!r:.80}")
    return functions
