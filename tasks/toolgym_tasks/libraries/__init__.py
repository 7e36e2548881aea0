"""Other libraries' tasks, as chat tasks."""
