"""What `toolgym eval` is to score: some models on some tasks, from its flags or from a YAML file."""

import dataclasses
import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field, JsonValue

from toolgym.errors import InputError, ToolgymError, describe, suggestion
from toolgym.lookup import look_for_modules
from toolgym_agent import Budget
from toolgym_agent.budget import WhenFull
from toolgym_trainer.config.parsing import parse_yaml
from toolgym_trainer.config.recipe import validated
from toolgym_trainer.config.sections import ENV_SECONDS, NUMBER, Count, Name, Section, Whole

FORMAT = 1
_SECTIONS = ("format", "models", "tasks", "defaults")
_TASK_ARGUMENTS = ("data", "columns", "split", "level", "system_prompt")  # the usual ones
_FILE_NAME = re.compile(r"\w[\w.-]{0,99}")
Number = Annotated[float, NUMBER]


class _Settings(Section):
    model_config = pydantic.ConfigDict(allow_inf_nan=True)  # a limit may be inf


class ModelSettings(_Settings):
    model: Name
    base_url: Name | None = None
    api_key_env: Name = "OPENAI_API_KEY"
    timeout: Annotated[Number, Field(gt=0)] = 300.0
    body: list[str] | None = None
    image_kwargs: list[str] | None = None

    @pydantic.field_validator("body", "image_kwargs", mode="before")
    @classmethod
    def _as_flags_spell_them(cls, value: object) -> object:
        if isinstance(value, dict):
            return [f"{key}={json.dumps(own, default=str)}" for key, own in value.items()]
        return value or None


class TaskSettings(_Settings):
    id: Name
    kwargs: dict[str, JsonValue] = Field(default={})
    tasks: Count | None = None
    samples: Annotated[Count, Field(le=65_536)] = 1
    temperature: Annotated[Number, Field(ge=0)] | None = None
    max_tokens: Count = 512
    max_turns: Count | None = None
    max_seconds: Number | None = None
    max_context: Count | None = None
    when_full: WhenFull = "stop"
    max_thinking: Count | None = None
    notice_at: Number | None = None
    unfinished: Any = "lowest"
    env_timeout: Annotated[Number, Field(gt=0)] = ENV_SECONDS
    concurrency: Annotated[Count, Field(le=16_384)] = 32
    seed: Whole = 0

    @pydantic.model_validator(mode="after")
    def _can_be_met(self) -> Self:
        self.budget()
        return self

    @property
    def sampling_temperature(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature

    def budget(self) -> Budget:
        return Budget(
            max_reply_tokens=self.max_tokens,
            max_turns=self.max_turns,
            max_seconds=self.max_seconds,
            max_context_tokens=self.max_context,
            when_full=self.when_full,
            max_thinking_tokens=self.max_thinking,
            notice_at=self.notice_at,
            unfinished=self.unfinished,
        )


@dataclasses.dataclass(frozen=True)
class Suite:
    """Both are by name, and a name is also a folder's or a file's."""

    models: dict[str, ModelSettings]
    tasks: dict[str, TaskSettings]


def is_suite(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def read_suite(name: str, models: Sequence[str], flags: Mapping[str, Any]) -> Suite:
    """`models` are names of the file's, or replace them. `flags` are settings that win over the file's."""
    try:
        text = (path := Path(name).expanduser()).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {describe(error)}") from error
    if not isinstance(found := parse_yaml(text, name), dict):
        raise InputError(f"{name} must hold `models:` and `tasks:`")
    with naming(name):
        if found.get("format", FORMAT) != FORMAT:
            raise InputError(f"it has format {found['format']!r}, and this toolgym reads {FORMAT}")
        for key in (key for key in found if key not in _SECTIONS):
            is_shared = key in TaskSettings.model_fields or key in ModelSettings.model_fields.keys() - {
                "model"
            }
            advice = "put it under defaults" if is_shared else suggestion(str(key), _SECTIONS)
            raise InputError(f"a suite has no section {key}; {advice}")
        if not isinstance(defaults := found.get("defaults") or {}, dict):
            raise InputError(f"defaults must hold settings as `key: value` lines, not {defaults!r:.60}")
        look_for_modules(found, [path.absolute().parent])
        own = found.get("models")
        if models:
            own = _chosen(models, own if isinstance(own, dict) else {}, "base_url" in {*defaults, *flags})
        return make_suite(own, found.get("tasks"), defaults, flags)


def _chosen(models: Sequence[str], named: Mapping[str, Any], is_endpoint: bool) -> dict[str, Any]:
    others = [model for model in models if model not in named]
    for model in others:
        is_bare = not (is_endpoint or "/" in model or Path(model).exists())
        if is_bare and (close := difflib.get_close_matches(model, map(str, named), n=1, cutoff=0.8)):
            raise InputError(f"it has no model {model}; did you mean {close[0]}?")
    picked = {model: named[model] for model in models if model in named}
    added = _by_name("models", others, "model") if others else {}
    for name in picked.keys() & added.keys():
        raise InputError(f"two models would have the name {name}; add the new one to the file")
    return picked | added


def make_suite(models: Any, tasks: Any, defaults: Mapping[str, Any], flags: Mapping[str, Any]) -> Suite:
    shared = {*ModelSettings.model_fields, *TaskSettings.model_fields} - {"model", "id"}
    for key in (key for key in defaults if key not in shared):
        raise InputError(f"there is no setting defaults.{key}; {suggestion(str(key), shared)}")

    def section(shape: Any, name: str, entries: Any, main_key: str) -> dict[str, Any]:
        below, above = (only_of(shape, each) for each in (defaults, flags))
        settings = {}
        for label, own in _by_name(name, entries, main_key).items():
            with naming(f"{name}.{label}"):
                for key in own.keys() & _TASK_ARGUMENTS:
                    raise InputError(f"{key} is an argument of a task, so put it under the task's kwargs")
                settings[label] = validated(shape, below | own | above)
        return settings

    return Suite(
        section(ModelSettings, "models", models, "model"), section(TaskSettings, "tasks", tasks, "id")
    )


def only_of(shape: type[Section], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in shape.model_fields}


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except ToolgymError as error:
        error.args = (f"{place}: {error}",)
        raise


def _by_name(section: str, entries: Any, main_key: str) -> dict[str, dict[str, Any]]:
    """An entry may be only its id. In a list, each is named after the shortest end of that."""
    if not entries or not isinstance(entries, str | list | dict):
        raise InputError(
            f"{section} must name one or more {section}" + ", or give --model" * (main_key != "id")
        )
    listed = (
        [entries]
        if isinstance(entries, str)
        else [*(entries.values() if isinstance(entries, dict) else entries)]
    )
    spelled = [own if isinstance(own, dict) else {main_key: own} for own in listed]
    if isinstance(entries, dict):
        names = [*map(str, entries)]
    else:
        if not all(main_key in own for own in spelled):
            raise InputError(f"each entry in the list of {section} needs its {main_key}")
        names = _short_names([str(own[main_key]) for own in spelled])
    for name in names:
        if not _FILE_NAME.fullmatch(name):
            raise InputError(
                f"a name in {section} has up to 100 letters, digits, ., _ and -, unlike {name!r:.60}"
            )
    if len({name.casefold() for name in names}) < len(names):
        raise InputError(f"two {section} have the same name; in a suite, write each as `NAME: ...`")
    return dict(zip(names, spelled, strict=True))


def _short_names(ids: list[str]) -> list[str]:
    parts = [
        [re.sub(r"[^\w.-]", "-", part) for part in re.findall(r"\w[^/]*", id)] or ["model"] for id in ids
    ]
    for count in range(1, max(map(len, parts)) + 1):
        if len({*(names := ["-".join(own[-count:]) for own in parts])}) == len(ids):
            break
    return names
