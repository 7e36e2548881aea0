"""The reward audit: playing a task with no model, to find what is paid that should not be."""
