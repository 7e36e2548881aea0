"""Terminal tasks in Harbor's folder format, run in Docker."""

from toolgym_tasks.terminal.env import TerminalEnv

__all__ = ["TerminalEnv"]
