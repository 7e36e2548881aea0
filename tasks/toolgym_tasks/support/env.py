"""The env of the support task, and its scripted customer."""

import re
from typing import Any

from toolgym import StateEnv, Task
from toolgym.chat.calls import read_calls
from toolgym.chat.messages import Message, content_text, visible
from toolgym.data.load import Data
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.support.requests import LEVELS, make_request
from toolgym_tasks.support.shop import POLICY, TOOLS

_ASKS_WHO = re.compile(r"e-?mail|identi[ft]y|your account|who you are", re.IGNORECASE)


class SupportEnv(StateEnv):
    """Cancel, redirect or refund a customer's orders as a policy says, or decline, in four levels.

    Args:
        level: 1 to 4, for generated requests. By default, all levels.
    """

    def __init__(self, data: Data | None = None, *, level: int | None = None, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {"tools": TOOLS, "system_prompt": POLICY}
        super().__init__(generated_unless(data, level, LEVELS, make_request), **defaults | kwargs)
        self.user = _customer

    def solution(self) -> str:
        heard = _heard(self.messages)
        if self.task.get("email", "") not in heard:
            return "What is your email address?"
        waiting = [words for words in self.task.get("later", ()) if words not in heard]
        # Each request takes two calls, and none is made before the customer has asked for it.
        is_idle = len(self.task["calls"]) - len(self._call_record) <= 2 * len(waiting)
        return "That is dealt with. Is there anything else?" if waiting and is_idle else super().solution()


def _heard(messages: list[Message]) -> str:
    return "\n".join(content_text(message) for message in messages if message["role"] == "user")


def _customer(messages: list[Message], task: Task) -> str | None:
    """Give the email address when asked, and each further request once the assistant has done some work."""
    heard = _heard(messages)
    if task.get("email", "") not in heard and _ASKS_WHO.search(visible(content_text(messages[-1])) or ""):
        return f"It is {task['email']}."
    has_worked = any(read_calls(message) for message in messages if message["role"] == "assistant")
    return next((words for words in task.get("later", ()) if has_worked and words not in heard), None)
