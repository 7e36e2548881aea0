"""The record of one episode."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from toolgym.chat.messages import Message, ToolSchema
from toolgym.verdict import Record
from toolgym_agent.image_tokens import content_keys
from toolgym_agent.sampling import Routing, Sample, extend_routing


class StopReason(enum.StrEnum):
    """Why an episode ended. After an `ERROR`, or if its row was `SKIPPED`, it has no reward."""

    DONE = "done"
    TURN_LIMIT = "turn_limit"
    REPLY_LIMIT = "reply_limit"
    EPISODE_LIMIT = "episode_limit"
    CONTEXT_FULL = "context_full"
    TIME_LIMIT = "time_limit"
    ERROR = "error"
    SKIPPED = "skipped"


_UNSCORED = StopReason.ERROR, StopReason.SKIPPED
FORFEITS = StopReason.EPISODE_LIMIT, StopReason.CONTEXT_FULL  # which a game charges for


@dataclass
class Branch:
    """One token sequence, exactly as the model read and wrote it.

    `positions` are the indices of the sampled tokens. `logprobs`, `versions` and `turns` run beside it.
    A token that stands for an image knows which one, until it is saved as a plain id.
    The attribute `routing` joins the samples' own. It is large, so it is no field, and is never saved.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.routing: Routing | None = None

    def leads_to(self, prompt: Sequence[int]) -> bool:
        return content_keys(prompt[: len(self.tokens)]) == content_keys(self.tokens)

    def add(self, prompt: Sequence[int], sample: Sample, turn: int) -> None:
        self.tokens += [*prompt[len(self.tokens) :], *sample.tokens]
        self.positions += range(len(prompt), len(self.tokens))
        self.logprobs += sample.logprobs
        self.versions += sample.versions
        self.turns += [turn] * len(sample.tokens)
        self.routing = extend_routing(self.routing, sample.routing)


@dataclass
class Conversation:
    """One history of an agent that keeps several: its messages' places, of which `opening` are its prompt."""

    tools: list[ToolSchema]
    opening: int
    places: list[int]


@dataclass(kw_only=True)
class Trajectory:
    """One episode, or one agent's part in a game.

    Attributes:
        task: Its task's name in a training mix or a suite.
        index: The task, as `reset(options={"index": ...})` picks it.
        group: Shared by the episodes of a rollout that tried the same task.
        member: Its place in the group, which the agents of one game share.
        seat: Its agent's name, in a multi-agent game.
        seed: What its env was reset with.
        messages: All that was said, whatever the model was shown of it.
        opening: How many of the messages are the prompt.
        rewards: One for each turn.
        parts: Named scores, such as a rubric's, summed over the turns.
        stop: None while the episode runs.
        cut_off: Whether the last reply met a token limit.
        unfinished: If a limit came before its answer, the rule for its reward: see `Budget.unfinished`.
        reason: The verifier's words, or the failure.
        retries: How often the episode was begun again after a failure.
        branches: A token-level policy's tokens. Each sampled token is in `positions` of exactly one branch.
        conversations: How an existing agent's messages divide into histories.
        states: In a multi-agent game, what all agents saw before each of this one's turns.
        stop_strings: Text at which the task wants a reply to end.
        trained: Whether its group was part of a training step's update.
        task_id: Its task's id, if `toolgym eval` or a run played it.
        model: Likewise its model, which in a run is the one that the run started from.
    """

    task: str = ""
    index: int
    group: int = 0
    member: int = 0
    seat: str = ""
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
    conversations: list[Conversation] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    stop_strings: list[str] = field(default_factory=list)
    trained: bool = False
    unfinished: str = ""
    task_id: str = ""
    model: str = ""

    @property
    def reward(self) -> float | None:
        """The sum of the turns' rewards, or None if the episode is unscored."""
        return None if self.stop in _UNSCORED or self.unfinished == "skip" else sum(self.rewards, 0.0)

    @property
    def hides_its_last_reply(self) -> bool:
        """Whether no verifier may see it, since it was cut off."""
        return self.cut_off and self.unfinished != "grade"

    def add_parts(self, parts: Mapping[str, float]) -> None:
        for name, score in parts.items():
            self.parts[name] = self.parts.get(name, 0.0) + float(score)

    def histories(self) -> list[Conversation]:
        """Its `conversations`, or the one that all its messages make."""
        return self.conversations or [Conversation(self.tools, self.opening, [*range(len(self.messages))])]

    def reply_places(self) -> list[int]:
        """Where the policy's own messages stand, in order. A prompt may hold examples of replies."""
        said = (place for history in self.histories() for place in history.places[history.opening :])
        return sorted(place for place in said if self.messages[place]["role"] == "assistant")

    def tokens_by_turn(self) -> Counter[int]:
        """It is empty for a policy that gives no tokens."""
        return Counter(turn for branch in self.branches for turn in branch.turns)

    def record(self) -> Record:
        """Its messages, as a verifier gets them."""
        counts, calls = self.tokens_by_turn(), Record.of(self.messages, self.opening).calls
        return Record(self.messages, calls, [counts.get(turn) for turn in range(len(self.reply_places()))])

    def add_tokens(self, prompt: Sequence[int], sample: Sample, after: Branch | None) -> Branch:
        """Record this turn's sample: on the branch `after` if the prompt extends it, else on a new one."""
        if after is None or not after.leads_to(prompt):
            self.branches.append(after := Branch())
        after.add(prompt, sample, len(self.rewards))
        return after


def tokens_to_train(episode: Trajectory) -> int:
    """Unlike `sampled_tokens`, it counts only what the branches hold."""
    return sum(len(branch.positions) for branch in episode.branches)


def by_agent(episodes: Iterable[Trajectory]) -> dict[str, list[Trajectory]]:
    """Rewards are compared only within an agent. Outside multi-agent games, the one agent has no name."""
    found: dict[str, list[Trajectory]] = {}
    for episode in episodes:
        found.setdefault(episode.seat, []).append(episode)
    return found
