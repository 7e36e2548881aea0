"""A run's settings, and how a file and `key=value` overrides become them."""

import importlib.resources
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, JsonValue

from toolgym.errors import InputError, describe, suggestion
from toolgym_trainer.settings_text import parse_overrides, parse_yaml

FORMAT = 1
DEFAULT_RECIPE = "quickstart"


def _no_truth_value(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value  # pydantic would read true as 1


_NUMBER = pydantic.BeforeValidator(_no_truth_value)
Count = Annotated[int, Field(ge=1), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Name = Annotated[str, Field(min_length=1)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _empty_section_is_its_defaults(cls, value: object, info: pydantic.ValidationInfo) -> object:
        """YAML reads a section whose lines are all commented out as null."""
        default = cls.model_fields[str(info.field_name)].default
        return {} if value is None and isinstance(default, dict | _Section) else value


class EnvSettings(_Section):
    """All that belongs to the task, so that naming another task starts from these defaults."""

    id: Name
    kwargs: dict[str, JsonValue] = {}
    max_reply_tokens: Count = 256
    max_episode_tokens: Count | None = None
    max_turns: Count | None = None


class MixedTask(EnvSettings):
    weight: Positive = 1.0
    eval_kwargs: dict[str, JsonValue] = {}


class EvalSettings(_Section):
    tasks: Count = 64
    kwargs: dict[str, JsonValue] = {}
    temperature: NonNegative = 0.0
    every: Count | None = None


class OptimizerSettings(_Section):
    learning_rate: Positive = 1e-5
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    grad_clip_norm: NonNegative = 1.0


class LoraSettings(_Section):
    rank: Count = 32
    alpha: Count = 32


class BackendSettings(_Section):
    name: Name = "local"
    kwargs: dict[str, JsonValue] = {}


class CheckpointSettings(_Section):
    every: Count = 10


class Recipe(_Section):
    """Every setting of a run. docs/training.md explains each."""

    format: Literal[1] = 1
    model: Name
    env: EnvSettings | None = None
    mix: dict[Name, MixedTask] = {}
    steps: Count = 100
    seed: Annotated[int, Field(ge=0), _NUMBER] = 0
    tasks_per_step: Count = 8
    group_size: Annotated[int, Field(ge=2), _NUMBER] = 8
    temperature: Positive = 1.0
    template_kwargs: dict[str, JsonValue] = {}
    optimizer: OptimizerSettings = OptimizerSettings()
    lora: LoraSettings | None = None
    eval: EvalSettings = EvalSettings()
    backend: BackendSettings = BackendSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @pydantic.model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if (self.env is None) == (not self.mix):
            raise ValueError(
                "a recipe has env or mix, not both" if self.mix else "the setting env is missing"
            )
        if self.mix and self.eval.kwargs:
            raise ValueError("in a mix, each task has its own eval_kwargs in place of eval.kwargs")
        if len(self.mix) > self.eval.tasks:
            raise ValueError(f"eval.tasks must be at least {len(self.mix)}, one for each task of the mix")
        return self


def load_recipe(source: str | os.PathLike[str] | None = None, overrides: Iterable[str] = ()) -> Recipe:
    """Read a shipped recipe or a YAML file, by default the quick start, and apply `key=value` overrides.

    Overriding `env.id` with another task, or giving a `mix`, drops the recipe's task and `eval.kwargs`.
    """
    name = DEFAULT_RECIPE if source is None else os.fspath(source)
    settings = parse_yaml(_read(name), name)
    if not isinstance(settings, dict):
        raise InputError(f"{name} must hold settings as `key: value` lines")
    settings.pop("versions", None)  # so that a run's config.yaml is a recipe too
    if settings.get("format", FORMAT) != FORMAT:
        raise InputError(f"{name} has format {settings['format']!r}, and this toolgym reads {FORMAT}")
    changes = parse_overrides(overrides)
    if _task_of(changes) not in (None, _task_of(settings)) or (
        changes.get("mix") and not settings.get("mix")
    ):
        settings.pop("env", None)
        settings.pop("mix", None)
        if isinstance(settings.get("eval"), dict):
            settings["eval"].pop("kwargs", None)
    return validate_recipe(_merged(settings, changes))


def validate_recipe(settings: Mapping[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(dict(settings))
    except pydantic.ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(_explain(faults[0])) from None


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


def _task_of(settings: Mapping[str, Any]) -> Any:
    env = settings.get("env")
    return env.get("id") if isinstance(env, dict) else None


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_sections else value
    return merged


def _explain(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if not key:
        return str(fault["msg"]).removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        in_mix = fault["loc"][0] == "mix"
        known = list(setting_names(MixedTask, f"mix.{fault['loc'][1]}.") if in_mix else setting_names(Recipe))
        elsewhere = [name for name in known if name.rpartition(".")[2] == fault["loc"][-1]]
        hint = f"did you mean {elsewhere[0]}?" if elsewhere else suggestion(key, known)
        return f"there is no setting {key}; {hint}"
    if fault["type"] == "missing":
        return f"the setting {key} is missing"
    expected = (
        "should be a section of settings"
        if fault["type"] == "model_type"
        else fault["msg"].removeprefix("Input ").partition(", unable")[0]
    )
    return f"{key} {expected}, not {fault['input']!r:.60}"


def setting_names(section: type[pydantic.BaseModel], prefix: str = "") -> Iterable[str]:
    for name, field in section.model_fields.items():
        options = getattr(field.annotation, "__args__", (field.annotation,))
        inner = [option for option in options if isinstance(option, type) and issubclass(option, _Section)]
        path = f"{prefix}{name}.{'NAME.' * (name == 'mix')}"
        yield from setting_names(inner[0], path) if inner else [prefix + name]
