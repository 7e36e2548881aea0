"""Coding tasks, graded in a sandbox."""

from toolgym_tasks.code.env import CodeEnv

__all__ = ["CodeEnv"]
