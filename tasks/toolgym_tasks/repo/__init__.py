"""Repository tasks: an issue, a checkout, and tests that the model cannot touch."""

from toolgym_tasks.repo.env import RepoEnv

__all__ = ["RepoEnv"]
