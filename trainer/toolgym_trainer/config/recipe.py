"""A run's settings, and how a file and `key=value` overrides become them."""

import importlib.resources
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field, JsonValue

from toolgym.errors import InputError, describe, suggestion
from toolgym.lookup import look_for_modules
from toolgym_agent.budget import Budget
from toolgym_trainer.config.parsing import parse_overrides, parse_yaml
from toolgym_trainer.config.sections import (
    MAX_EPISODES,
    OWN_BACKENDS,
    PRESETS,
    AlgorithmSettings,
    BackendSettings,
    CheckpointSettings,
    Count,
    EnvSettings,
    EvalSet,
    EvalSettings,
    LoraSettings,
    MixedTask,
    Name,
    OptimizerSettings,
    Positive,
    RolloutSettings,
    SamplerSettings,
    Section,
    Whole,
)

logger = logging.getLogger(__name__)

FORMAT = 1
DEFAULT_RECIPE = "quickstart"
Shape = TypeVar("Shape", bound=Section)
_NAMED = ("algorithm", "backend", "sampler")
_SHORTHAND = re.compile(rf"^({'|'.join(_NAMED)})=(?=\w)")


class Recipe(Section):
    """Every setting of a run."""

    format: Literal[1] = 1
    model: Name
    env: EnvSettings | None = None
    mix: dict[Name, MixedTask] = Field(default={})
    steps: Count = 100
    seed: Whole = 0
    tasks_per_step: Count = 8
    group_size: Count = 8
    temperature: Positive = 1.0
    template_kwargs: dict[str, JsonValue] = Field(default={})
    image_kwargs: dict[str, JsonValue] = Field(default={})
    algorithm: AlgorithmSettings = AlgorithmSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    lora: LoraSettings | None = None
    eval: EvalSettings = EvalSettings()
    backend: BackendSettings = BackendSettings()
    sampler: SamplerSettings = SamplerSettings()
    rollout: RolloutSettings = RolloutSettings()
    ray_address: Name | None = None
    checkpoint: CheckpointSettings = CheckpointSettings()
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default=[])
    monitors: list[Name] = Field(default=[])

    @pydantic.field_validator("trackers", "monitors", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value or []

    @pydantic.model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if self.env and self.mix:
            raise ValueError("a recipe has env or mix, not both")
        if not self.tasks and (not self.algorithm.episodes or self.algorithm.trains_on_solutions):
            raise ValueError("the setting env is missing")
        if not self.tasks and (self.eval.kwargs or self.algorithm.average == "fixed"):
            raise ValueError("eval.kwargs and algorithm.average=fixed need an env")
        if not (self.tasks or self.eval.sets) and self.eval.temperature:
            raise ValueError(
                "with no env and no eval.sets nothing is sampled, so eval.temperature does not apply"
            )
        if self.mix and self.eval.kwargs:
            raise ValueError("in a mix, each task has its own eval_kwargs in place of eval.kwargs")
        if len(self.mix) > self.eval.tasks:
            raise ValueError(f"eval.tasks must be at least {len(self.mix)}, one for each task of the mix")
        return self

    @pydantic.model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.group_size < 2 and self.algorithm.compares_within_groups:
            raise ValueError(f"group_size should be greater than or equal to 2 for {self.algorithm.name}")
        if (episodes := self.tasks_per_step * self.group_size) > MAX_EPISODES:
            raise ValueError(
                f"tasks_per_step times group_size is {episodes}, and may be at most {MAX_EPISODES}"
            )
        if self.algorithm.minibatches > (
            groups := episodes if self.algorithm.episodes else self.tasks_per_step
        ):
            raise ValueError(f"algorithm.minibatches can be at most a step's {groups} groups")
        for task in self.tasks.values():
            if self.algorithm.overlong_buffer > (limit := task.max_episode_tokens or task.max_reply_tokens):
                raise ValueError(
                    f"algorithm.overlong_buffer can be at most the task's limit of {limit} tokens"
                )
        if self.lora and self.sampler.name == "vllm" and self.sampler.sync != "files":
            raise ValueError("an adapter reaches vLLM as a small file, so set sampler.sync=files")
        if self.backend.kwargs.get("load_in_4bit") is True:
            _check_4bit(self.backend, self.sampler, bool(self.lora))
        if self.lora and self.backend.kwargs.get("train_vision") is True:
            raise ValueError("train_vision needs full weights, since no adapter is put on a vision tower")
        if self.lora and self.lora.per_seat and self.sampler.name != "builtin":
            raise ValueError("lora.per_seat needs the built-in sampler")
        return self

    @pydantic.model_validator(mode="after")
    def _weights_can_travel(self) -> Self:
        sampler, kwargs = self.sampler, self.backend.kwargs
        if sampler.sync == "files" or sampler.urls:
            return self
        if kwargs.get("launcher") == "ray":
            raise ValueError("ranks on Ray cannot reach launched servers: give sampler.urls, or sync=files")
        if self.backend.name == "fsdp":
            ranks = kwargs.get("ranks")
            shared = not isinstance(ranks, int) or min(sampler.gpus, default=0) < ranks
        else:
            shared = (str(kwargs.get("device")).partition(":")[2] or "0") in map(str, sampler.gpus or [0])
        if shared and sampler.sync == "nccl":
            raise ValueError("sampler.sync=nccl needs sampler.gpus that the learner does not take")
        return self

    @property
    def tasks(self) -> dict[str, MixedTask]:
        """A recipe's one task is a mix of one, with no name."""
        return {"": MixedTask(**dict(self.env), eval_kwargs=self.eval.kwargs)} if self.env else self.mix

    @property
    def eval_sets(self) -> dict[str, MixedTask]:
        """A set has the limits of the run's first task, where it states none."""
        limits = next(iter(self.tasks.values()), MixedTask(id="none")).model_dump(include={*vars(Budget())})
        return {
            name: MixedTask(**limits | own.model_dump(exclude={"tasks"}, exclude_none=True))
            for name, own in self.eval.sets.items()
        }


def _check_4bit(backend: BackendSettings, sampler: SamplerSettings, has_adapter: bool) -> None:
    if backend.name == "fsdp":
        raise ValueError("FSDP2 cannot shard 4-bit weights, so load_in_4bit needs backend.name=local")
    if backend.name == "local" and not has_adapter:
        raise ValueError("load_in_4bit freezes the weights, so it needs an adapter: set lora.rank")
    if backend.name == "local" and sampler.name == "vllm":
        raise ValueError("vLLM would sample from other weights, so load_in_4bit needs the built-in sampler")


class Hardware(Section):
    """The part of a recipe that a server has too."""

    backend: BackendSettings = BackendSettings()
    sampler: SamplerSettings = SamplerSettings()

    @pydantic.model_validator(mode="after")
    def _sampler_takes_many_adapters(self) -> Self:
        if self.sampler.name not in ("builtin", "vllm"):
            raise ValueError(f"a server's sampler is builtin or vllm, not {self.sampler.name}")
        return self


def read_hardware(overrides: Iterable[str]) -> Hardware:
    return validated(Hardware, _parse(overrides))


def load_recipe(source: str | os.PathLike[str] | None = None, overrides: Iterable[str] = ()) -> Recipe:
    """Read a shipped recipe or a YAML file, by default the quick start, and apply `key=value` overrides.

    Overriding `env.id` with another task, or giving a `mix`, drops the recipe's task and `eval.kwargs`.
    Naming another algorithm, backend or sampler drops the rest of that section. If the recipe names a
    module that is only found beside its file, that folder is added to `sys.path`.
    """
    name = DEFAULT_RECIPE if source is None else os.fspath(source)
    settings = parse_yaml(_read(name), name)
    if not isinstance(settings, dict):
        raise InputError(f"{name} must hold settings as `key: value` lines")
    versions = settings.pop("versions", None)  # so that a run's config.yaml is a recipe too
    if settings.get("format", FORMAT) != FORMAT:
        raise InputError(f"{name} has format {settings['format']!r}, and this toolgym reads {FORMAT}")
    recipe = _overridden(settings, overrides)
    if (file := Path(name).expanduser().absolute()).is_file():
        earlier = versions.get("module_folders", ()) if isinstance(versions, dict) else ()
        look_for_modules(recipe.model_dump(), [file.parent, *map(Path, earlier)])
    return recipe


def change_recipe(recipe: Recipe, overrides: Iterable[str]) -> Recipe:
    return _overridden(recipe.model_dump(), overrides)


def _overridden(settings: dict[str, Any], overrides: Iterable[str]) -> Recipe:
    changes = _parse(overrides)
    for each in (settings, changes):
        each.update({key: {"name": each[key]} for key in _NAMED if isinstance(each.get(key), str)})
    for key in _NAMED:
        if _entry(changes, key, "name") not in (None, _entry(settings, key, "name") or _default_name(key)):
            settings.pop(key, None)
    preset = PRESETS.get(str(_entry(settings, "algorithm", "name")), {}).get("loss_settings", {})
    # A run's config.yaml spells out the preset's settings, which are for the preset's own loss.
    if _entry(changes, "algorithm", "loss") and isinstance(
        own := _entry(settings, "algorithm", "loss_settings"), dict
    ):
        settings["algorithm"]["loss_settings"] = {
            key: value for key, value in own.items() if preset.get(key) != value
        }
    if _entry(changes, "env", "id") not in (None, _entry(settings, "env", "id")) or (
        changes.get("mix") and not settings.get("mix")
    ):
        settings.pop("env", None)
        settings.pop("mix", None)
        if isinstance(settings.get("eval"), dict):
            settings["eval"].pop("kwargs", None)
    if "env" in changes and changes["env"] is None and isinstance(settings.get("eval"), dict):
        settings["eval"].pop("kwargs", None)
    return validate_recipe(_merged(settings, changes))


def with_default_loss(recipe: Recipe, saved: Recipe | None) -> Recipe:
    """Stale tokens get DPPO, since PPO's clip is for one step's change. A resumed run keeps its loss."""
    algorithm = recipe.algorithm
    if algorithm.loss != "ppo":
        return recipe
    is_tuned = algorithm.loss_settings or algorithm.importance_cap or algorithm.advantages == "gae"
    needs_dppo = bool(recipe.rollout.staleness) and recipe.backend.name in OWN_BACKENDS and not is_tuned
    gets_dppo = saved.algorithm.loss == "dppo" if saved else needs_dppo
    if gets_dppo and "loss" not in algorithm.model_fields_set:
        return recipe.model_copy(update={"algorithm": algorithm.model_copy(update={"loss": "dppo"})})
    if needs_dppo:
        logger.warning("PPO's clip leaves most stale tokens with no gradient. algorithm.loss=dppo does not.")
    return recipe


def validate_recipe(settings: Mapping[str, Any]) -> Recipe:
    return validated(Recipe, settings)


def _parse(overrides: Iterable[str]) -> dict[str, Any]:
    return parse_overrides(_SHORTHAND.sub(r"\1.name=", each) for each in overrides)


def validated(shape: type[Shape], settings: Mapping[str, Any]) -> Shape:
    try:
        return shape.model_validate(dict(settings))
    except pydantic.ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(_explain(faults[0], shape)) from None


def _read(name: str) -> bytes:
    shipped = {
        Path(file.name).stem: file
        for file in importlib.resources.files(__package__).joinpath("recipes").iterdir()
    }
    if name in shipped and not Path(name).is_file():
        return shipped[name].read_bytes()
    try:
        return Path(name).expanduser().read_bytes()
    except FileNotFoundError:
        raise InputError(
            f"{name} is neither a file nor a shipped recipe; {suggestion(name, shipped)}"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {describe(error)}") from error


def _entry(settings: Mapping[str, Any], section: str, key: str) -> Any:
    entries = settings.get(section)
    return entries.get(key) if isinstance(entries, dict) else None


def _default_name(section: str) -> str:
    return str(Recipe.model_fields[section].default.name)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_sections else value
    return merged


def _explain(fault: Mapping[str, Any], shape: type[Section]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "value_error":
        return str(fault["msg"]).removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        section = key.rpartition(".")[0] + "."
        by_name: dict[str, type[Section]] = {"mix": MixedTask, "eval.sets": EvalSet}
        inner = by_name.get(section.rsplit(".", 2)[0]) if section.count(".") > 1 else None
        known = list(setting_names(inner, section) if inner else setting_names(shape))
        return f"there is no setting {key}; {_likely_setting(key, known)}"
    if fault["type"] == "missing":
        return f"the setting {key} is missing"
    expected = (
        "should be a section of settings"
        if fault["type"] == "model_type"
        else fault["msg"].removeprefix("Input ").partition(", unable")[0]
    )
    return f"{key} {expected}, not {fault['input']!r:.60}"


def _likely_setting(key: str, known: list[str]) -> str:
    """The same name in another section, the name that it abbreviates, or a like one in its own section."""
    section, dot, name = key.rpartition(".")
    own = [other for other in known if other.startswith(section + dot)]
    for other in (*own, *known):
        words = (leaf := other.rpartition(".")[2]).split("_")
        if name == leaf or (len(words) > 1 and name == "".join(word[0] for word in words)):
            return f"did you mean {other}?"
    leaves = [other.removeprefix(section + dot) for other in own]
    return suggestion(name, leaves).replace("did you mean ", f"did you mean {section}{dot}")


def setting_names(section: type[pydantic.BaseModel], prefix: str = "") -> Iterable[str]:
    for name, field in section.model_fields.items():
        options = getattr(field.annotation, "__args__", (field.annotation,))
        inner = [option for option in options if isinstance(option, type) and issubclass(option, Section)]
        path = f"{prefix}{name}.{'NAME.' * (name in ('mix', 'sets'))}"
        yield from setting_names(inner[0], path) if inner else [prefix + name]
