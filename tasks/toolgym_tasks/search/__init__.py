"""Questions that are answered by searching a corpus."""

from toolgym_tasks.search.env import SearchEnv

__all__ = ["SearchEnv"]
