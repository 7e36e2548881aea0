"""PostgreSQL and DuckDB. `server.py` runs in the env's process, and the rest in a worker."""
