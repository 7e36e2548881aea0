"""The sections of a recipe. docs/training.md leads to each setting's meaning."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import Field, JsonValue

from toolgym.errors import require_choice
from toolgym_agent.budget import Budget, Unfinished, WhenFull

ENV_SECONDS = 1800  # for one reset, step or group verifier
OWN_BACKENDS = ("local", "fsdp")
MAX_STALENESS = 1000
MAX_RANK = 16_384
MAX_EPISODES = 2**20  # in one step


def _no_truth_value(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value  # pydantic would read true as 1


NUMBER = pydantic.BeforeValidator(_no_truth_value)
Count = Annotated[int, Field(ge=1), NUMBER]
Whole = Annotated[int, Field(ge=0), NUMBER]
Positive = Annotated[float, Field(gt=0), NUMBER]
NonNegative = Annotated[float, Field(ge=0), NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), NUMBER]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Name = Annotated[str, Field(min_length=1)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _empty_section_is_its_defaults(cls, value: object, info: pydantic.ValidationInfo) -> object:
        """YAML reads a section whose lines are all commented out as null."""
        default = cls.model_fields[str(info.field_name)].default
        return {} if value is None and isinstance(default, dict | Section) else value


class EnvSettings(Section):
    """All that belongs to the task, so that naming another task starts from these defaults."""

    id: Name
    kwargs: dict[str, JsonValue] = {}
    max_reply_tokens: Count = 256
    max_episode_tokens: Count | None = None
    max_turns: Count | None = None
    max_seconds: Positive | None = None
    max_context_tokens: Count | None = None
    when_full: WhenFull = "stop"
    unfinished: Unfinished | Annotated[float, NUMBER] = "lowest"
    max_thinking_tokens: Count | None = None
    notice_at: Annotated[Share, Field(gt=0, lt=1)] | None = None
    strict_verifier: Name | None = None

    @pydantic.field_validator("unfinished", mode="before")
    @classmethod
    def _a_rule_or_a_reward(cls, value: Any) -> Any:
        return Budget(unfinished=value).unfinished

    @pydantic.model_validator(mode="after")
    def _leaves_room_to_answer(self) -> Self:
        Budget(max_reply_tokens=self.max_reply_tokens, max_thinking_tokens=self.max_thinking_tokens)
        return self


class MixedTask(EnvSettings):
    weight: Positive = 1.0
    eval_kwargs: dict[str, JsonValue] = {}


class EvalSet(Section):
    """What is None is as for the run's own evaluation."""

    id: Name
    kwargs: dict[str, JsonValue] = {}
    tasks: Count | None = None
    max_reply_tokens: Count | None = None
    max_turns: Count | None = None


class EvalSettings(Section):
    tasks: Count = 64
    sets: dict[str, EvalSet] = {}
    samples: Annotated[Count, Field(le=65_536)] = 1
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    kwargs: dict[str, JsonValue] = {}
    temperature: NonNegative = 0.0
    every: Count | None = None

    @pydantic.model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if not self.temperature and (self.samples > 1 or self.top_p < 1):
            raise ValueError(
                "eval.samples and eval.top_p do nothing at a temperature of 0: set eval.temperature"
            )
        if odd := [name for name in self.sets if not re.fullmatch(r"[\w-]{1,64}", name)]:
            raise ValueError(
                f"a name in eval.sets has only letters, digits, _ and -, and {odd[0]!r} has more"
            )
        return self


class OptimizerSettings(Section):
    learning_rate: Positive = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    grad_clip_norm: NonNegative = 1.0
    value_learning_rate: Positive = 3e-3


class LoraSettings(Section):
    rank: Annotated[Count, Field(le=MAX_RANK)] = 32
    alpha: Annotated[Count, Field(le=10**6)] = 32
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    per_seat: bool = False

    @pydantic.field_validator("targets", mode="before")
    @classmethod
    def _words_are_a_list(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value


class NamedSection(Section):
    """`backend: fsdp` is short for `backend: {name: fsdp}`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, value: Any) -> Any:
        return cls._completed({"name": value} if isinstance(value, str) else value)

    @classmethod
    def _completed(cls, value: Any) -> Any:
        return value


class BackendSettings(NamedSection):
    name: Name = "local"
    kwargs: dict[str, JsonValue] = {}


# What each algorithm's name stands for. A recipe may change any part.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantages": "dr_grpo", "average": "fixed"},
    "rloo": {"advantages": "rloo", "average": "fixed"},
    "reinforce_pp": {"advantages": "reinforce_pp"},
    # Yu et al. (2025), "DAPO: An Open-Source LLM Reinforcement Learning System at Scale"
    "dapo": {"loss_settings": {"clip_low_threshold": 0.8, "clip_high_threshold": 1.28}, "refill": 4},
    # Khatri et al. (2025), "The Art of Scaling Reinforcement Learning Compute for LLMs"
    "scalerl": {
        "advantages": "batch",
        "loss": "cispo",
        "average": "prompts",
        "drop_tied": True,
        "retire_at": 0.9,
    },
    "gspo": {"loss": "gspo", "average": "episodes"},
    "cispo": {"loss": "cispo"},
    "ppo": {"advantages": "gae"},
    "ippo": {"advantages": "gae"},
    "mappo": {"advantages": "gae", "critic": "central"},
    "sft": {"advantages": "one", "loss": "cross_entropy"},
    # Agarwal et al. (2024), "On-Policy Distillation of Language Models"
    "distill": {"advantages": "zero", "kl": 1.0},
}


class AlgorithmSettings(NamedSection):
    name: Name = "grpo"
    advantages: Name = "grpo"
    loss: Name = "ppo"
    loss_settings: dict[str, Annotated[float, NUMBER]] = {}
    average: Literal["tokens", "episodes", "prompts", "fixed"] = "tokens"
    refill: Annotated[Whole, Field(le=100)] = 0
    minibatches: Count = 1
    epochs: Annotated[Count, Field(le=100)] = 1
    importance_cap: Annotated[Positive, Field(ge=1)] | None = None
    entropy_bonus: NonNegative = 0.0
    drop_tied: bool = False
    overlong_buffer: Whole = 0
    overlong_penalty: Positive = 1.0
    retire_at: Annotated[Share, Field(gt=0)] | None = None
    prefer_mixed: Annotated[Positive, Field(ge=1, le=100)] = 1.0
    kl: NonNegative = 0.0
    reference: Name | None = None
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    value_weight: Positive = 0.5
    critic: Literal["own", "central"] = "own"
    replay_routing: bool = True
    episodes: Name | None = None
    min_reward: Annotated[float, NUMBER] | None = 1.0

    @classmethod
    def _completed(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        preset = dict(PRESETS[require_choice("algorithm", value.get("name", "grpo"), PRESETS)])
        if value.get("loss") not in (None, preset.get("loss", cls.model_fields["loss"].default)):
            preset.pop("loss_settings", None)
        if isinstance(own := value.get("loss_settings", {}), dict):
            value = value | {"loss_settings": preset.get("loss_settings", {}) | own}
        return preset | value

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.name == "sft") != (self.episodes is not None):
            raise ValueError("algorithm.name=sft and algorithm.episodes go together")
        low, high = (self.loss_settings.get(f"clip_{end}_threshold", 1) for end in ("low", "high"))
        if not low <= 1 <= high:
            raise ValueError("the clip thresholds bound a ratio, so they lie around 1, such as 0.8 and 1.28")
        if self.name == "distill" and not self.reference:
            raise ValueError("distill needs its teacher as algorithm.reference")
        if not self.kl and ":" not in self.loss and (self.reference or self.advantages == "zero"):
            raise ValueError("algorithm.kl must be above 0, or the reference counts for nothing")
        if self.critic == "central" and self.advantages != "gae":
            raise ValueError("algorithm.critic needs algorithm.advantages=gae, as in mappo")
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.episodes and (unused := changed & {"kl", "importance_cap", "retire_at", "prefer_mixed"}):
            raise ValueError(f"sft samples nothing, so algorithm.{min(unused)} does not apply")
        if self.advantages in ("zero", "one") and (
            unused := changed & {"refill", "drop_tied", "overlong_buffer"}
        ):
            raise ValueError(
                f"{self.name} takes no notice of rewards, so algorithm.{min(unused)} does not apply"
            )
        if "overlong_penalty" in changed and not self.overlong_buffer:
            raise ValueError("algorithm.overlong_penalty needs algorithm.overlong_buffer, a number of tokens")
        return self

    @property
    def updates_in_a_step(self) -> int:
        return self.minibatches * self.epochs

    @property
    def trains_on_solutions(self) -> bool:
        return self.episodes == "solutions" and not Path(self.episodes).exists()

    @property
    def compares_within_groups(self) -> bool:
        return bool(self.refill or self.drop_tied) or self.advantages in ("grpo", "dr_grpo", "rloo", "batch")


class RolloutSettings(Section):
    staleness: Annotated[Whole, Field(le=MAX_STALENESS)] = 0
    lookahead: Whole | None = None
    slots: Annotated[Count, Field(le=16_384)] = 256
    workers: Annotated[Whole, Field(le=1024)] = 0
    timeout: Positive = ENV_SECONDS

    @pydantic.model_validator(mode="after")
    def _keeps_its_bound(self) -> Self:
        if self.batches_ahead > self.staleness:
            raise ValueError(
                f"rollout.lookahead cannot be above rollout.staleness, which is {self.staleness}"
            )
        return self

    @property
    def batches_ahead(self) -> int:
        """By default half of the bound, which leaves the other half to slow episodes."""
        return math.ceil(self.staleness / 2) if self.lookahead is None else self.lookahead


class SamplerSettings(NamedSection):
    name: Name = "builtin"
    urls: list[Name] = []
    replicas: Annotated[Count, Field(le=64)] = 1
    gpus: list[Whole] = []
    command: Name = "vllm"
    args: dict[str, JsonValue] = {}
    sync: Literal["files", "nccl", "ipc"] = "files"
    tolerance: Positive = 0.1
    timeout: Positive = 1800
    start_timeout: Positive = 900

    @pydantic.field_validator("urls", "gpus", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str | int) else value

    @pydantic.field_validator("urls")
    @classmethod
    def _server_roots(cls, urls: list[str]) -> list[str]:
        roots = [url.strip().rstrip("/").removesuffix("/v1") for url in urls]
        for url in roots:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError(f"sampler.urls must be like http://127.0.0.1:8000, not {url}")
        if len(set(roots)) < len(roots):
            raise ValueError("sampler.urls names a server twice")
        return roots

    @pydantic.model_validator(mode="after")
    def _can_be_met(self) -> Self:
        used = {"name"} if self.name == "builtin" else {"name", "args"}
        if self.name != "vllm" and (ignored := self.model_dump(exclude_defaults=True, exclude=used)):
            raise ValueError(f"sampler.{min(ignored)} needs sampler.name=vllm")
        if self.gpus and not self.urls and len(self.gpus) % self.replicas:
            raise ValueError(
                f"sampler.gpus lists GPUs by number, and {self.gpus} cannot be shared among "
                f"{self.replicas} replicas"
            )
        if self.name == "vllm" and {"port", "--port"} & self.args.keys():
            raise ValueError("each launched server gets a free port, so sampler.args cannot name one")
        return self

    @property
    def flags(self) -> dict[str, JsonValue]:
        """`args`, by vLLM's own spelling."""
        return {key.replace("_", "-").lstrip("-"): value for key, value in self.args.items()}


class CheckpointSettings(Section):
    every: Count = 10
    keep: Count = 1
    best: bool = True
