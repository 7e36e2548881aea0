"""All that the agent loop reads from an env, beyond Gymnasium's own API. Every part is optional."""

from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

import gymnasium as gym

from toolgym.chat.messages import ToolSchema
from toolgym.verdict import GroupVerifier


class Info(TypedDict, total=False):
    """The keys of `info`, from `reset` and `step`. docs/writing-tasks.md describes them for users."""

    index: int
    tools: list[ToolSchema]
    # About the step that was just taken:
    tool_calls: int
    tool_errors: int
    parts: dict[str, float]
    reason: str
    out_of_time: bool
    # About the next reply:
    stop: list[str]
    max_tokens: int  # 0 for no limit
    conversation: int  # which history the observation belongs to, if the env keeps several
    # In a game:
    forfeit_reward: float  # charged if a token limit ends the episode now
    seat: str  # the agent that moves next
    rewards: dict[str, float]  # what each agent earned by this step
    state: str  # what all agents see, for a centralised critic


@dataclass(frozen=True)
class Traits:
    """An env's attributes of these names, with the values that hold for an env that lacks them.

    Attributes:
        hears_cut_off_replies: A reply that reached its token limit goes to `step`, marked `cut_off`.
            Otherwise it ends the episode.
        counts_tokens: Each reply goes to `step` as a message, with its number of `tokens`.
        runs_a_program: The env runs an agent's own code between replies. `reset` may then be slow or have
            side effects, and it takes the option `max_seconds`.
        group_verifier: Scores the episodes of a group together, once all have ended.
        skip_bad_rows: A row that cannot be used is left out. Otherwise it ends the job.
    """

    hears_cut_off_replies: bool = False
    counts_tokens: bool = False
    runs_a_program: bool = False
    group_verifier: GroupVerifier | None = None
    skip_bad_rows: bool = True

    @classmethod
    def of(cls, env: gym.Env[Any, Any]) -> Self:
        names = (trait.name for trait in fields(cls) if hasattr(env.unwrapped, trait.name))
        return cls(**{name: getattr(env.unwrapped, name) for name in names})
