"""An agent that is a program, run in another task's sandbox, which can reach nothing but the model."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import httpx

from toolgym import InfrastructureError, InputError, Task, Verdict
from toolgym.chat.messages import content_text, image_urls
from toolgym.errors import BadRowError, describe
from toolgym.registry import open_task


class Sandboxed:
    def __init__(self, command: str | None, env_id: str | None, kwargs: Mapping[str, Any]) -> None:
        if not (isinstance(command, str) and isinstance(env_id, str)):
            raise InputError("a program needs both command=, one string for a shell, and env=, a task's id")
        self._command = command
        given = {name: value for name, value in kwargs.items() if value is not None}
        self.env: Any = open_task(env_id, 1, given).task_env
        if not hasattr(self.env, "_agent_program"):
            self.env.close()
            raise InputError(f"a program needs a repository task to run in, and {env_id} is none")

    def begin(self, index: int) -> Callable[[Task, str], str]:
        """Open the task's sandbox, and return the program as an agent. That returns how it failed, if so."""
        messages = self.env.reset(options={"index": index})[0]
        if image_urls(messages):
            raise BadRowError(f"the prompt of task {index} has an image, and a program is given only text")
        prompt = "\n\n".join(map(content_text, messages))
        return functools.partial(_run, self.env._agent_program(self._command), prompt)

    def verdict(self, failure: str) -> Verdict:
        """Its work counts however it ended, or a model could escape a low reward by killing it."""
        _, reward, _, _, info = self.env.step("")
        reason = info["reason"] + f" (the program failed: {failure})" * bool(failure)
        return Verdict(reward, reason, parts=info.get("parts", {}))


def _run(program: Callable[..., str], prompt: str, task: Task, base_url: str) -> str:
    headers = {"content-type": "application/json", "x-api-key": os.environ.get("TOOLGYM_API_KEY", "")}
    # It is our own server, in plain HTTP, so there are no certificates to load.
    with httpx.Client(headers=headers, timeout=None, trust_env=False, verify=False) as client:

        def forward(method: str, path: str, body: bytes) -> tuple[int, str, bytes]:
            try:
                reply = client.request(method, base_url + path, content=body)
            except httpx.HTTPError as error:
                raise InfrastructureError(f"the program's request was lost: {describe(error)}") from error
            return reply.status_code, reply.headers.get("content-type", ""), reply.content

        return program(prompt, forward)
