"""An episode's limits."""

from dataclasses import dataclass
from typing import Literal, get_args

from toolgym.errors import require_choice, require_count, require_seconds

WhenFull = Literal["stop", "clip", "drop", "summarise"]


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on an episode, beside the env's own.

    Attributes:
        max_reply_tokens: With `max_episode_tokens`, it counts sampled tokens.
        max_seconds: The time that its turns may take in the env. Waiting for the model does not count, so
            that a busy sampler costs no reward.
        max_context_tokens: A smaller window than the model's own.
        when_full: What happens when the next reply would not fit the window: "stop" the episode, "clip" old
            tool output, "drop" old turns, or have the model "summarise" them.
    """

    max_reply_tokens: int = 512
    max_episode_tokens: int | None = None
    max_turns: int | None = None
    max_seconds: float | None = None
    max_context_tokens: int | None = None
    when_full: WhenFull = "stop"

    def __post_init__(self) -> None:
        require_choice("when_full", self.when_full, get_args(WhenFull))
        for name, value in vars(self).items():
            if value is not None and name != "when_full":
                (require_seconds if name == "max_seconds" else require_count)(name, value)
