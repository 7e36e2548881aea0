"""Where tasks come from: rows in memory, files, the hub and generators."""
