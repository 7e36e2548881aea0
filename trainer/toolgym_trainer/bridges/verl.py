"""A reward function for verl."""

from collections.abc import Mapping
from typing import Any

from toolgym_trainer.bridges.rows import episode_of


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    **_: Any,
) -> float:
    """Grade one reply to a row that `export_rows` wrote. A failure of the verifier is raised."""
    with episode_of(extra_info) as (env, _messages, _info):
        return float(env.step(solution_str)[1])
