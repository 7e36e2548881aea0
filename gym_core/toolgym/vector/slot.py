"""One env of a vector env."""

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym

from toolgym.chat.messages import Action, Message
from toolgym.errors import BadRowError

Env = gym.Env[list[Message], Action]
ResetResult = tuple[list[Message], dict[str, Any]]
StepResult = tuple[list[Message], SupportsFloat, bool, bool, dict[str, Any]]


class Slot:
    """Lets one thread at a time at an env: a call whose caller was cancelled may still be running."""

    def __init__(self, make_env: Callable[[], Env]) -> None:
        self._make_env = make_env
        self._lock = threading.Lock()
        self._broken = False
        self._owns_env = True
        self.env = make_env()
        self.observation: list[Message] = []
        self.finished = False

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Slot,), {key: value for key, value in vars(self).items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        with self._lock:
            if self._broken:
                with contextlib.suppress(Exception):  # its first failure was already reported
                    self.close()
                self.env = self._make_env()
                self._broken, self._owns_env = False, True
            try:
                self.observation, info = self.env.reset(seed=seed, options=options)
            except BadRowError:
                # Gymnasium's passive checker would break at the next step, if this was its first reset.
                if self.env.has_wrapper_attr("checked_reset"):
                    self.env.set_wrapper_attr("checked_reset", False)
                raise
            self.finished = False
            return self.observation, info

    def step(self, action: Action) -> StepResult:
        with self._lock:
            self.observation, reward, terminated, truncated, info = self.env.step(action)
            self.finished = bool(terminated or truncated)
            return self.observation, reward, terminated, truncated, info

    def discard(self) -> None:
        self._broken = True

    def successor(self) -> "Slot":
        """A slot that starts with a new env, and leaves this one's to the call that hangs in it."""
        slot = copy.copy(self)
        slot._broken, slot._owns_env = True, False
        return slot

    def close(self) -> None:
        if self._owns_env:
            self.env.close()
