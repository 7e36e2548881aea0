"""skyrl-gym's environments."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from toolgym import ChatEnv, InfrastructureError, InputError, Task, Turn
from toolgym.chat.messages import Message, content_text
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.task import MissingFieldError, unpacked
from toolgym.env import Outcome
from toolgym.errors import describe, require_choice
from toolgym.interface import Info
from toolgym.lookup import import_library

_ANSWER_FORMS = {"gsm8k": "#### {}", "gsm8k_multi_turn": "#### {}", "aime": "Answer: {}"}
_STOPS = {"search": ["</search>", "</answer>"], "text2sql": ["</sql>", "</solution>"]}


class SkyRLEnv(ChatEnv):
    """SkyRL's rows, each played by the skyrl-gym environment that it names.

    Args:
        data: Rows with `prompt`, `env_class` and whatever that environment reads.
        env_class: The environment for rows that name none.
        env_config: The environment's settings.
        stop: Strings that end a reply. By default, those that SkyRL's recipes for search and SQL use.
        answer_form: A template for `solution()`, with `{}` for the row's answer. GSM8K and AIME need none.
    """

    def __init__(
        self,
        data: Data | None = None,
        *,
        env_class: str | None = None,
        env_config: Mapping[str, Any] | None = None,
        stop: Sequence[str] | None = None,
        answer_form: str | None = None,
        **kwargs: Any,
    ) -> None:
        if data is None:
            raise InputError("this task needs data=, rows in SkyRL's layout")
        self._env_class = env_class
        self._env_config = dict(env_config or {})
        self._stop = [stop] if isinstance(stop, str) else stop
        self._answer_form = answer_form
        self._inner: Any = None
        defaults: dict[str, Any] = {"solution": self._solution_of}
        super().__init__(data, **defaults | kwargs)
        self._make(self.task_at(next(self.usable_indices(count())))).close()

    def begin(self, task: Task) -> list[Message]:
        self._inner = self._make(task)
        prompt = own_prompt(task) or [{"role": "user", "content": task.text("question", "prompt")}]
        return list(self._inner.init(copy.deepcopy(self._with_row_images(prompt)))[0])

    def end(self) -> None:
        inner, self._inner = self._inner, None
        if inner is not None:
            inner.close()

    def _needs_verifier(self) -> bool:
        return False

    def _opening_info(self) -> Info:
        stop = _STOPS.get(self._name(self.task), []) if self._stop is None else self._stop
        return super()._opening_info() | {"stop": list(stop)}

    def _outcome_of(self, reply: Message) -> Outcome:
        try:
            result = self._inner.step(content_text(reply))
        except Exception as error:
            raise InfrastructureError(f"skyrl-gym failed on {self.task.origin}: {describe(error)}") from error
        done = bool(result["done"])
        found = (done and result.get("metadata")) or {}  # mid-episode metadata may leak the answer
        parts = {name: float(value) for name, value in found.items() if isinstance(value, numbers.Real)}
        observation = [dict(message) for message in result["observations"]]
        return Outcome(Turn("", result["reward"], done, parts=parts), observation)

    def _name(self, task: Task) -> str:
        return self._env_class or task.text("env_class")

    def _make(self, task: Task) -> Any:
        library = import_library("skyrl_gym", "skyrl-gym")
        name = require_choice("env_class", self._name(task), library.envs.registration.registry)
        extras = {key: unpacked(value) for key, value in task.items() if key not in ("prompt", "env_class")}
        config = import_library("omegaconf", "skyrl-gym").OmegaConf.create(self._env_config)
        try:
            return library.make(name, env_config=config, extras={"max_turns": self.max_turns} | extras)
        except Exception as error:
            raise InputError(f"skyrl-gym cannot make {name} for {task.origin}: {describe(error)}") from error

    def _solution_of(self, task: Task) -> str:
        if not (form := self._answer_form or _ANSWER_FORMS.get(self._name(task))):
            raise MissingFieldError("the form of a solution is unknown: give answer_form=")
        return form.replace("{}", task.text("answer"))
