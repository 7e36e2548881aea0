"""The `toolgym` command."""
