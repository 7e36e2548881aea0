"""toolgym's tasks, for other trainers: TRL, SkyRL and verl."""

from toolgym_trainer.bridges.rows import export_rows
from toolgym_trainer.bridges.skyrl import register_with_skyrl
from toolgym_trainer.bridges.trl import trl_arguments
from toolgym_trainer.bridges.verl import compute_score

__all__ = ["compute_score", "export_rows", "register_with_skyrl", "trl_arguments"]
