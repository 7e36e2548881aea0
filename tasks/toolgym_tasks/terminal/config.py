"""The tables of Harbor's task.toml. An unsupported field is an error, and is never ignored."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from toolgym import InputError
from toolgym.errors import describe

T = TypeVar("T", bound=pydantic.BaseModel)

Pause = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0)]
Size = Annotated[int, Field(gt=0)]
User = Annotated[str | None, Field(coerce_numbers_to_str=True)]
Variables = dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]]
AbsolutePath = Annotated[str, Field(pattern=r"^/.*[^/]")]

_SIZE = re.compile(r"([\d.]+)\s*([KMG])i?B?", re.IGNORECASE)


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_empty_unsupported_fields(cls, table: Any) -> Any:
        """Harbor's own templates write `gpus = 0` and `collect = []`."""
        if not isinstance(table, dict):
            return table
        return {
            key: value for key, value in table.items() if key in cls.model_fields or value not in (0, [], {})
        }


class Environment(Table):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: Literal["linux"] = "linux"
    workdir: str | None = None
    cpus: Annotated[float, Field(gt=0)] = 1
    memory_mb: Size = Field(default=2048, validation_alias=pydantic.AliasChoices("memory_mb", "memory"))
    storage_mb: Size = Field(default=10_240, validation_alias=pydantic.AliasChoices("storage_mb", "storage"))
    env: Variables = {}
    network_mode: Literal["public", "no-network"] | None = None
    allow_internet: bool | None = None

    @pydantic.field_validator("memory_mb", "storage_mb", mode="before")
    @classmethod
    def _megabytes(cls, size: Any) -> Any:
        if not isinstance(size, str) or not (match := _SIZE.fullmatch(size.strip())):
            return size
        return round(float(match[1]) * 1024 ** "KMG".index(match[2].upper()) / 1024)

    @property
    def wants_network(self) -> bool | None:
        return self.allow_internet if self.network_mode is None else self.network_mode == "public"


class Healthcheck(Table):
    command: str | list[str]
    interval_sec: Pause = 5
    timeout_sec: Seconds = 30
    start_period_sec: Pause = 0
    start_interval_sec: Pause = 5
    retries: int = 3


class McpServer(Table):
    name: str
    transport: Literal["stdio", "sse", "streamable-http", "http"] = "sse"
    url: Annotated[str, Field(pattern=r"^https?://[^/]")] | None = None
    command: str | None = None
    args: list[str] = []
    headers: Variables = {}

    @pydantic.model_validator(mode="after")
    def _fits_its_transport(self) -> Self:
        needed, *unused = (
            ("command", "url", "headers") if self.transport == "stdio" else ("url", "command", "args")
        )
        if not getattr(self, needed) or any(getattr(self, name) for name in unused):
            raise ValueError(f"the transport {self.transport} takes {needed}, and no {' or '.join(unused)}")
        return self


class AgentEnvironment(Environment):
    healthcheck: Healthcheck | None = None
    mcp_servers: list[McpServer] = []
    skills_dir: str | None = None


class Agent(Table):
    timeout_sec: Seconds | None = None
    user: User = None


class Verifier(Table):
    timeout_sec: Seconds = 600
    env: Variables = {}
    user: User = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('verifier.environment needs environment_mode = "separate"')
        return self

    @property
    def mode(self) -> str | None:
        return "separate" if self.environment else self.environment_mode


class Solution(Table):
    env: Variables = {}


class Artifact(Table):
    source: AbsolutePath
    destination: str | None = None  # where Harbor keeps a copy for people to look at


class StepTable(Table):
    name: Annotated[str, Field(pattern=r"^[^/\\\x00-\x1f]*[^/\\\x00-\x1f.]$")]
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] = {}
    healthcheck: Healthcheck | None = None
    artifacts: list[AbsolutePath | Artifact] = []


class Config(Table):
    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: Any = None
    metadata: Any = None
    artifacts: list[AbsolutePath | Artifact] = []
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    environment: AgentEnvironment = AgentEnvironment()
    solution: Solution = Solution()
    steps: list[StepTable] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"


def validated(model: type[T], content: Any, path: Path, context: Any = None) -> T:
    """Raise an error that names the file and the field."""
    try:
        return model.model_validate(content, context=context)
    except pydantic.ValidationError as error:
        faults = error.errors()
        fault = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
        name = ".".join(map(str, fault["loc"])) or "the file"
        causes = {"extra_forbidden": "is not supported", "missing": "is missing"}
        cause = causes.get(fault["type"]) or f"cannot be {fault['input']!r:.60}: {fault['msg']}"
        raise InputError(f"{path}: {name} {cause}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {describe(error)}") from error
