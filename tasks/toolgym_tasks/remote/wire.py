"""What `toolgym host` and its client say to each other, inside OpenEnv's frames and beside them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from toolgym.chat.messages import Message
from toolgym.errors import BadRowError, InfrastructureError, InputError, ToolgymError

MAX_MESSAGE_BYTES = 16 * 2**20  # of a reply
MAX_BYTES_WITH_IMAGES = 128 * 2**20  # of what may hold images: four of the largest, in base64
ROWS_IN_A_PAGE = 10_000
# An error frame's `kind`. A subclass comes before its base.
ERROR_KINDS: dict[str, type[ToolgymError]] = {
    "bad_row": BadRowError,
    "input": InputError,
    "infrastructure": InfrastructureError,
}

Split = Literal["train", "test"]
Whole = Annotated[int, Field(ge=0)]


class Traits(BaseModel):
    """The attributes of a hosted `ChatEnv` that its stand-in must have too."""

    hears_cut_off_replies: bool
    counts_tokens: bool
    runs_a_program: bool
    needs_tools: bool
    seats: tuple[str, ...]
    plays_several_seats: bool
    shows_images: bool = False


class Hosted(BaseModel):
    """The `toolgym` field of `GET /metadata`. `tasks` has each split's rows, or None for a generator."""

    format: Literal[1] = 1
    fingerprint: str
    split: Split
    tasks: dict[Split, int | None]
    max_turns: int
    skip_bad_rows: bool
    scores_groups: bool
    traits: Traits


class Page(BaseModel):
    """`GET /rows`. Copies of a row have one id. `faults` says, by index, why a row cannot be used."""

    ids: list[str]
    faults: dict[int, str]


class Reset(BaseModel):
    """Starts an episode. With no index and no seed, rows are served in order."""

    model_config = ConfigDict(extra="forbid", strict=True)

    seed: Whole | None = None
    episode_id: str | None = None
    index: Whole | None = None
    split: Split | None = None
    max_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    fingerprint: str | None = None


class Observation(BaseModel):
    """The new messages. The first `info` has the `tools`, and the last has the `reason`."""

    messages: list[Message]
    truncated: bool
    info: dict[str, Any]


class Group(BaseModel):
    """`POST /score_group`, which is answered with a list of verdicts."""

    split: Split
    index: Whole
    conversations: list[list[Message]]
