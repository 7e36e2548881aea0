"""A game with discrete actions, as a chat task."""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle
from typing import Any, Literal

from gymnasium.spaces import Discrete

from toolgym.arguments import Flag, Natural, checked
from toolgym.chat.images import MAX_IMAGES, read_image
from toolgym.chat.messages import Content, Message, content_of, content_text
from toolgym.data.task import Task
from toolgym.env import ChatEnv, Outcome, Turn
from toolgym.envs.adapters import ActionNames, make_game, plain_rendering
from toolgym.errors import InfrastructureError, InputError, require_choice
from toolgym.interface import Info
from toolgym.verdict import finite_reward, has_parameter

Opponent = Literal["random"] | Callable[[Any, list[int]], int]

MAX_OPPONENT_MOVES = 100_000  # in a row


class GameEnv(ChatEnv):
    """A Gymnasium or PettingZoo env with discrete actions. Each task is a seed for it.

    Args:
        env: An env, a Gymnasium id, or a function that makes an env.
        actions: A name for each action, in order.
        describe: A function of an observation, giving text. If it has the parameter `env` or `seat`, it gets
            those too. By default, the env's text rendering.
        frames: Show the env's rendered frame (`render_mode="rgb_array"`) at each turn, before any text.
        rules: What opens each agent's conversation.
        examples: Pairs of a prompt and its reply, which come after the rules. A small model needs some.
        env_kwargs: For the id or the function.
        opponents: Who plays the agents that the policy does not: "random", or a function of an observation
            and the legal actions. Give one for each agent by name, or one for all but the agent that the
            task draws. By default the policy plays every agent.
        invalid_reward: For a reply that names no legal action. It makes no move.
        retries: How many such replies an agent may make before the game ends. By default, any number.
        forfeit_reward: For the reply after those, or one that a limit of the agent loop ends the game at. By
            default `invalid_reward` for each turn that was left, since a game may charge for every step.
    """

    hears_cut_off_replies = True  # or rambling would be a way out of a lost game

    @checked
    def __init__(
        self,
        env: Any,
        actions: Iterable[object],
        *,
        describe: Callable[..., str] | None = None,
        frames: Flag = False,
        rules: str = "",
        examples: Iterable[tuple[str, str]] = (),
        env_kwargs: Mapping[str, Any] | None = None,
        opponents: Opponent | Mapping[str, Opponent] | None = None,
        invalid_reward: float = -1.0,
        retries: Natural | None = None,
        forfeit_reward: float | None = None,
        max_turns: int = 100,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("tools"):
            raise InputError("a game takes no tools, since each reply is a move")
        super().__init__(_seeded_game, max_turns=max_turns, **kwargs)
        if frames and max_turns >= MAX_IMAGES:
            raise InputError(f"with frames, max_turns must be under {MAX_IMAGES}, an episode's most images")
        if frames and not self._images:
            raise InputError("frames cannot be shown with images=False")
        mode = "rgb_array" if frames else None if describe else "ansi"
        self._game = game = make_game(env, mode, env_kwargs or {})
        self._frames = self.shows_images = frames
        self._actions = ActionNames(actions)
        if frames and mode not in game.env.metadata.get("render_modes", ()):
            raise InputError("the env has no rgb_array rendering, so it has no frames to show")
        if frames and getattr(game.env, "render_mode", None) != mode:
            raise InputError('to show frames, the env must be made with render_mode="rgb_array"')
        if mode == "ansi" and mode not in game.env.metadata.get("render_modes", ()):
            raise InputError("the env has no text rendering, so it needs describe=")
        if mode == "ansi" and getattr(game.env, "render_mode", None) != mode:
            raise InputError('the env must be made with render_mode="ansi", or come with describe=')
        self._describe = describe
        self._wanted = [name for name in ("env", "seat") if describe and has_parameter(describe, name)]
        self._rules = rules
        self._examples = _in_turns(examples)
        self._opponents = opponents or {}
        self._invalid_reward = finite_reward(invalid_reward, "invalid_reward")
        self._retries = retries
        self._forfeit = None if forfeit_reward is None else finite_reward(forfeit_reward, "forfeit_reward")
        self.seats = tuple(filter(None, self._check_agents()))
        self.plays_several_seats = len(self.seats) > 1 and isinstance(self._opponents, Mapping)
        game.claim()

    def begin(self, task: Task) -> list[Message]:
        self._random = random.Random(task["seed"])
        self._others = self._draw_opponents()
        self._invalid: dict[str, int] = defaultdict(int)
        self._greeted: set[str] = set()
        self._earned: dict[str, float] = defaultdict(float)
        self._game.reset(task["seed"])
        self._let_opponents_move()
        if self._game.agent is None:
            raise InfrastructureError(f"the game of {task.origin} ended before the policy's first move")
        return self._prompt()

    def close(self) -> None:
        super().close()
        self._game.close()

    def _needs_verifier(self) -> bool:
        return False

    def _opening_info(self) -> Info:
        return super()._opening_info() | self._turn_info()

    def _outcome_of(self, reply: Message) -> Outcome:
        game, agent = self._game, self._game.agent or ""
        move = None if reply.get("cut_off") else self._actions.read(content_text(reply))
        is_valid = move is not None and move in game.legal_moves()
        if move is not None and is_valid:
            self._move(move)
            self._let_opponents_move()
        self._invalid[agent] += not is_valid
        is_forfeit = self._retries is not None and self._invalid[agent] > self._retries
        if not is_valid:
            self._earned[agent] += (
                self._forfeit_reward(self._turns_taken - 1) if is_forfeit else self._invalid_reward
            )
        rewards = {name: reward for name, reward in self._earned.items() if name not in self._others}
        self._earned.clear()
        info = Info(rewards=rewards) if self.seats else Info()
        turn = functools.partial(Turn, "", rewards.get(agent, 0.0), parts={"invalid": not is_valid})
        if is_forfeit:
            return Outcome(turn(True, reason="the reply named no legal action"), [], info)
        if game.agent is None:
            return Outcome(turn(not game.truncated, reason="the game ended"), [], info, game.truncated)
        again = [{"role": "user", "content": f"That names no legal action. {self._question()}"}]
        return Outcome(turn(), self._prompt() if is_valid else again, info | self._turn_info())

    def _prompt(self) -> list[Message]:
        agent = self._game.agent or ""
        if agent in self._greeted:
            return [{"role": "user", "content": self._situation(agent)}]
        self._greeted.add(agent)
        rules = f"{self._rules}\n" if self._rules else ""
        if self._examples:
            contents = [rules + self._examples[0], *self._examples[1:], self._situation(agent)]
        else:
            contents = [self._situation(agent, rules)]
        said = zip(cycle(("user", "assistant")), contents)
        system = [("system", self._system_prompt)] if self._system_prompt else []
        return [{"role": role, "content": content} for role, content in (*system, *said)]

    def _situation(self, agent: str, rules: str = "") -> Content:
        has_text = self._describe or not self._frames
        text = f"{self._text(agent, self._game.observation)}\n" if has_text else ""
        frame = [read_image(self._game.env.render()).part()] if self._frames else []
        return content_of([rules, *frame, text + self._question()])

    def _question(self) -> str:
        legal = (self._actions.names[move] for move in self._game.legal_moves())
        return f"Reply with one of: {', '.join(legal)}."

    def _text(self, agent: str, observation: Any) -> str:
        if self._describe is None and self._frames:
            return str(observation)  # for a centralised critic
        if self._describe is None:
            return plain_rendering(str(self._game.env.render()))
        offered = {"env": self._game.env, "seat": agent}
        return str(self._describe(observation, **{name: offered[name] for name in self._wanted}))

    def _forfeit_reward(self, turns_taken: int) -> float:
        return (
            self._invalid_reward * (self.max_turns - turns_taken) if self._forfeit is None else self._forfeit
        )

    def _turn_info(self) -> Info:
        """`state` is for a centralised critic: what every agent sees, which no policy may."""
        info = Info(forfeit_reward=self._forfeit_reward(self._turns_taken))
        if not self.seats:
            return info
        game = self._game
        views = ((agent, game.view(agent)) for agent in game.agents)
        state = [f"{agent} sees:\n{self._text(agent, view)}" for agent, view in views if view is not None]
        return info | {
            "seat": game.agent or "",
            "state": "\n\n".join([*state, f"{game.agent} has the move."]),
        }

    def _move(self, place: int) -> None:
        action = place + int(self._game.action_space(self._game.agent or "").start)
        for agent, reward in self._game.move(action).items():
            self._earned[agent] += reward

    def _let_opponents_move(self) -> None:
        game = self._game
        for _ in range(MAX_OPPONENT_MOVES):
            if game.agent is None or game.agent not in self._others:
                return
            opponent, legal = self._others[game.agent], game.legal_moves()
            move = self._random.choice(legal) if opponent == "random" else opponent(game.observation, legal)
            if move not in legal:
                raise InfrastructureError(
                    f"the opponent {game.agent} chose {move!r:.40}, and not one of {legal}"
                )
            self._move(int(move))
        raise InfrastructureError(f"the opponents made {MAX_OPPONENT_MOVES} moves in a row")

    def _draw_opponents(self) -> Mapping[str, Opponent]:
        if isinstance(self._opponents, Mapping):
            return self._opponents
        own = self._random.choice(self._game.agents)
        return {agent: self._opponents for agent in self._game.agents if agent != own}

    def _check_agents(self) -> list[str]:
        """Return those that the policy may play."""
        agents, given = self._game.agents, self._opponents
        if given and agents == ("",):
            raise InputError("opponents needs a PettingZoo env")
        for opponent in given.values() if isinstance(given, Mapping) else [given]:
            if opponent != "random" and not callable(opponent):
                raise InputError(f'an opponent is "random" or a function, not {opponent!r:.80}')
        named = given if isinstance(given, Mapping) else ()
        taken = {require_choice("agent", agent, agents) for agent in named}
        if len(taken) == len(agents):
            raise InputError("opponents leaves no agent to the policy")
        for agent in agents:
            if not isinstance(space := self._game.action_space(agent), Discrete):
                raise InputError(f"the env's actions must be Discrete, not {space}")
            if agent not in taken and space.n != len(self._actions.names):
                raise InputError(
                    f"the env has {space.n} actions, and actions names {len(self._actions.names)}"
                )
        return [agent for agent in agents if agent not in taken]


def wrap_env(env: Any, actions: Iterable[object], **kwargs: Any) -> GameEnv:
    """Turn a Gymnasium or PettingZoo env with discrete actions into a chat task. `GameEnv` has the arguments.

    To train on it, register it: `toolgym.register(id, toolgym.wrap_env, env=..., actions=[...])`.
    """
    return GameEnv(env, actions, **kwargs)


def _in_turns(examples: Iterable[tuple[str, str]]) -> list[str]:
    pairs = list(examples)
    if any(isinstance(pair, str) or [*map(type, pair)] != [str, str] for pair in pairs):
        raise InputError(f"examples must be pairs of a prompt and its reply, not {pairs!r:.80}")
    return [text for pair in pairs for text in pair]


def _seeded_game(rng: random.Random, split: str) -> dict[str, int]:
    return {"seed": 2 * rng.getrandbits(30) + (split == "test")}
