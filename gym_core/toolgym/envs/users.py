"""A simulated user, who talks with the model until it is time to grade."""

import copy
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import gymnasium as gym

from toolgym.chat.calls import split_calls
from toolgym.chat.messages import Message, content_text, visible, without_images
from toolgym.concurrency import resolve
from toolgym.data.task import Task
from toolgym.env import ChatEnv
from toolgym.errors import InfrastructureError, InputError, ToolgymError, describe
from toolgym.vector.slot import Env

User = Callable[[list[Message], Task], str | Awaitable[str | None] | None]

_END = "[DONE]"
_PART = (
    "You play a person who is talking to an assistant. Write only that person's next message, briefly. "
    "Give details when you are asked for them, and invent none. "
    f"When the matter is settled, write {_END}.\n\nThe person:\n"
)


class SimulatedUser(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Each reply that calls no tool goes to `user`. When the user has no more to say, the task grades it.

    Args:
        user: A function `(messages, task)` giving the user's next words, or None to stop. It may be async.
            The messages are those that a person would see: no system prompt, reasoning, calls or results.
    """

    def __init__(self, env: Env, user: User) -> None:
        task_env = env.unwrapped
        if not isinstance(task_env, ChatEnv) or type(task_env)._outcome_of is not ChatEnv._outcome_of:
            raise InputError("SimulatedUser wraps a chat task, but no game, agent or other library's env")
        gym.utils.RecordConstructorArgs.__init__(self, user=user, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._user = user
        task_env.user = self._answer

    def _answer(self, messages: list[Message], task: Task) -> str | None:
        try:
            words = resolve(self._user(_as_seen(messages), task))
        except ToolgymError:
            raise
        except Exception as error:
            raise InfrastructureError(f"the simulated user failed: {describe(error)}") from error
        if not isinstance(words, str | None):
            raise InfrastructureError(f"the simulated user must give text or None, not {words!r:.80}")
        return words


class ModelUser:
    """A user played by a model behind an OpenAI-compatible endpoint. Of a row it reads one field.

    Args:
        field: The field that says who the user is, and what they want.
        api_key: By default, OPENAI_API_KEY.
        extra_body: More fields for each request. A value of None removes a field.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        field: str = "persona",
        api_key: str | None = None,
        timeout: float = 120.0,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        from toolgym.chat.client import ChatClient

        key = api_key or os.environ.get("OPENAI_API_KEY")
        self._client = ChatClient(base_url, api_key=key, timeout=timeout, retries=2)
        self._field = field
        body = {"model": model, "temperature": 0.0, "max_tokens": 256, **(extra_body or {})}
        self._body = {name: value for name, value in body.items() if value is not None}

    def __deepcopy__(self, memo: object) -> "ModelUser":
        return copy.copy(self)

    async def __call__(self, messages: list[Message], task: Task) -> str | None:
        swapped = [
            # The user's own messages become the assistant's here, which cannot hold an image.
            {
                "role": "user" if each["role"] == "assistant" else "assistant",
                "content": without_images(each)["content"],
            }
            for each in messages
        ]
        part = {"role": "system", "content": _PART + task.text(self._field)}
        opening = [{"role": "user", "content": "How can I help?"}]  # templates want a user to speak first
        completion = await self._client.complete(self._body | {"messages": [part, *opening, *swapped]})
        if not (words := visible(content_text(completion.message))):
            raise InfrastructureError("the simulated user said nothing; raise max_tokens in extra_body")
        return None if _END in words else words


def _as_seen(messages: list[Message]) -> list[Message]:
    seen = []
    for message in messages:
        text = content_text(message)
        if message["role"] == "user":
            seen.append({"role": "user", "content": copy.deepcopy(message["content"])})
        elif message["role"] == "assistant" and (
            message is messages[-1] or not (message.get("tool_calls") or split_calls(text)[1])
        ):
            seen.append({"role": "assistant", "content": visible(text) or ""})
    return seen
