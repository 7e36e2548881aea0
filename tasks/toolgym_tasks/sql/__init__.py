"""Questions about a database, answered with a query."""

from toolgym_tasks.sql.env import SQLEnv

__all__ = ["SQLEnv"]
