"""The processes that run queries."""

import sqlite3

from toolgym_tasks.workers import Pool

MEMORY_BYTES = 2**29


def limit_memory() -> None:
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {MEMORY_BYTES}")


POOL = Pool("SQL", limit_memory)
