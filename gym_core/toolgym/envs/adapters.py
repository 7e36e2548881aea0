"""Gymnasium and PettingZoo games behind one interface, with their states and actions in words."""

import re
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from toolgym.chat.messages import visible
from toolgym.errors import InputError

_in_use: weakref.WeakValueDictionary[int, "Game"] = weakref.WeakValueDictionary()  # by the env's id
_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_NEGATION = re.compile(r"\b(?:not|never|cannot|avoid|wrong|bad)\b|n['’]t\b", re.IGNORECASE)


def is_game(value: object) -> bool:
    zoo: Any = sys.modules.get("pettingzoo")  # whoever has one of its envs has imported it
    return isinstance(value, (gym.Env, zoo.AECEnv, zoo.ParallelEnv) if zoo else gym.Env)


class Game(ABC):
    """`agent` has the move, and is None once the game is over. A lone player's agent has no name."""

    agents: tuple[str, ...]
    agent: str | None
    observation: Any
    info: Mapping[str, Any]
    truncated: bool

    def __init__(self, env: Any) -> None:
        self.env = env
        self._first_env = env.unwrapped

    def claim(self) -> None:
        if _in_use.setdefault(id(self._first_env), self) is not self:
            raise InputError(
                "this env is wrapped already; each slot needs its own, so give a function that makes one"
            )

    def close(self) -> None:
        _in_use.pop(id(self._first_env), None)
        self.env.close()

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    @abstractmethod
    def move(self, action: Any) -> dict[str, float]:
        """Return what each agent earns by it."""

    @abstractmethod
    def action_space(self, agent: str) -> Any: ...

    def view(self, agent: str) -> Any:
        """What an agent observes now, whoever has the move."""
        return self.observation

    def legal_moves(self) -> list[int]:
        """By their places in the action space. Both libraries put a mask in the observation or in `info`."""
        holders = (each for each in (self.observation, self.info) if isinstance(each, Mapping))
        mask = next((each["action_mask"] for each in holders if "action_mask" in each), None)
        if mask is None:
            return [*range(self.action_space(self.agent or "").n)]
        return [*map(int, np.flatnonzero(mask))]


class GymnasiumGame(Game):
    agents = ("",)

    def reset(self, seed: int) -> None:
        self.observation, self.info = self.env.reset(seed=seed)
        self.agent, self.truncated = "", False

    def move(self, action: Any) -> dict[str, float]:
        self.observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.agent = None if terminated or truncated else ""
        self.truncated = bool(truncated and not terminated)
        return {"": float(reward)}

    def action_space(self, agent: str) -> Any:
        return self.env.action_space


class PettingZooGame(Game):
    """A parallel env takes its agents' moves one by one, and makes them together, so none sees another's."""

    def __init__(self, env: Any) -> None:
        from pettingzoo import ParallelEnv
        from pettingzoo.utils.conversions import parallel_to_aec

        super().__init__(parallel_to_aec(env) if isinstance(env, ParallelEnv) else env)
        self._ids = {str(agent): agent for agent in env.possible_agents}
        self.agents = tuple(self._ids)

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self.truncated = False
        self._find_next_agent()

    def move(self, action: Any) -> dict[str, float]:
        self.env.step(action)
        rewards = {str(agent): float(reward) for agent, reward in self.env.rewards.items()}
        self._find_next_agent()
        return rewards

    def action_space(self, agent: str) -> Any:
        return self.env.action_space(self._ids[agent])

    def view(self, agent: str) -> Any:
        return self.env.observe(self._ids[agent]) if self._ids[agent] in self.env.agents else None

    def _find_next_agent(self) -> None:
        while self.env.agents:
            self.observation, _, terminated, truncated, self.info = self.env.last()
            if not (terminated or truncated):
                self.agent = str(self.env.agent_selection)
                return
            self.truncated = bool(truncated and not terminated)
            self.env.step(None)
        self.agent = None


def make_game(source: Any, render_mode: str | None, kwargs: Mapping[str, Any]) -> Game:
    """From an env, a Gymnasium id, or a function that makes an env."""
    env = source
    if isinstance(source, str):
        defaults: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
        try:
            env = gym.make(source, **defaults | dict(kwargs))
        except gym.error.Error as error:
            raise InputError(f"cannot make {source}: {error}") from error
    elif not is_game(source) and callable(source):
        env = source(**kwargs)
    elif kwargs:
        raise InputError("env_kwargs needs an env's id, or a function that makes one")
    if not is_game(env):
        raise InputError(f"expected a Gymnasium or PettingZoo env, not {env!r:.80}")
    return GymnasiumGame(env) if isinstance(env, gym.Env) else PettingZooGame(env)


def plain_rendering(text: str) -> str:
    """Text renderings say much by colour alone, so a coloured cell becomes `[R: blue on yellow]`."""
    from rich.text import Text

    styled, end = Text.from_ansi(text), 0
    pieces: list[str] = []
    for span in styled.spans:
        style: Any = span.style
        colours = (("", style.color), ("on ", style.bgcolor))
        if words := " ".join(before + _name_of(colour) for before, colour in colours if colour):
            pieces += styled.plain[end : span.start], f"[{styled.plain[span.start : span.end]}: {words}]"
            end = span.end
    return "".join([*pieces, styled.plain[end:]]).strip("\n")


def _name_of(colour: Any) -> str:
    return _COLOURS[colour.number % 8] if colour.number in range(16) else str(colour.name)


class ActionNames:
    """A reply names an action if all of it, or its last line, mentions no other and negates nothing."""

    def __init__(self, names: Iterable[object]) -> None:
        self.names = [] if isinstance(names, str) else [str(name).strip() for name in names]
        if not all(self.names) or len({name.casefold() for name in self.names}) < max(len(self.names), 1):
            raise InputError(f"actions must be a list of different names, not {names!r:.80}")
        self._longest_first = sorted(range(len(self.names)), key=lambda place: -len(self.names[place]))
        options = "|".join(f"({re.escape(self.names[place])})" for place in self._longest_first)
        self._mention = re.compile(rf"(?<!\w)(?:{options})(?!\w)", re.IGNORECASE)

    def read(self, reply: str) -> int | None:
        text = visible(reply) or ""
        for part in (text, text.rpartition("\n")[2]):
            named = {match.lastindex or 0 for match in self._mention.finditer(part)}
            if len(named) == 1 and not _NEGATION.search(self._mention.sub(" ", part)):
                return self._longest_first[named.pop() - 1]
        return None
