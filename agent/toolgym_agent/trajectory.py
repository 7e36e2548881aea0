"""The record of one episode."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from toolgym.chat.messages import Message, ToolSchema
from toolgym_agent.sampling import Sample


class StopReason(enum.StrEnum):
    """Why an episode ended. At any limit it keeps the rewards that it had earned."""

    DONE = "done"
    TURN_LIMIT = "turn_limit"
    REPLY_LIMIT = "reply_limit"
    EPISODE_LIMIT = "episode_limit"
    CONTEXT_FULL = "context_full"
    ERROR = "error"


@dataclass
class Branch:
    """One token sequence, exactly as the model read and wrote it.

    `positions` are the indices of the sampled tokens. `logprobs`, `versions` and `turns` run beside it.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class Trajectory:
    """One episode.

    Attributes:
        task: In a training mix, the name of the part that it is from.
        index: The task, as `reset(options={"index": ...})` picks it.
        group: Shared by the episodes of a rollout that tried the same task.
        seed: What its env was reset with.
        messages: The whole conversation.
        opening: How many of the messages are the prompt.
        rewards: One for each turn.
        parts: Named scores, such as a rubric's, summed over the turns.
        stop: None while the episode runs.
        cut_off: Whether the last reply met a limit, so that no verifier may see it.
        reason: The verifier's words, or the failure.
        retries: How often the episode was begun again after a failure.
        branches: A token-level policy's tokens. Each sampled token is in `positions` of exactly one branch.
    """

    task: str = ""
    index: int
    group: int = 0
    seed: int = 0
    tools: list[ToolSchema] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    opening: int = 0
    rewards: list[float] = field(default_factory=list)
    parts: dict[str, float] = field(default_factory=dict)
    stop: StopReason | None = None
    cut_off: bool = False
    reason: str = ""
    retries: int = 0
    sampled_tokens: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    branches: list[Branch] = field(default_factory=list)

    @property
    def reward(self) -> float | None:
        """The sum of the turns' rewards, or None if a failure left the episode unscored."""
        return None if self.stop is StopReason.ERROR else sum(self.rewards, 0.0)

    def add_parts(self, parts: Mapping[str, float]) -> None:
        for name, score in parts.items():
            self.parts[name] = self.parts.get(name, 0.0) + float(score)

    def add_tokens(self, prompt: Sequence[int], sample: Sample) -> None:
        """Record this turn's sample: on the last branch if the prompt extends it, else on a new one."""
        known = self.branches[-1].tokens if self.branches else None
        if known is None or list(prompt[: len(known)]) != known:
            self.branches.append(Branch())
        branch = self.branches[-1]
        branch.tokens += [*prompt[len(branch.tokens) :], *sample.tokens]
        branch.positions += range(len(prompt), len(branch.tokens))
        branch.logprobs += sample.logprobs
        branch.versions += sample.versions
        branch.turns += [len(self.rewards)] * len(sample.tokens)
