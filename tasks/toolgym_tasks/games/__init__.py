"""Two small games, which show what `toolgym.wrap_env` makes."""
