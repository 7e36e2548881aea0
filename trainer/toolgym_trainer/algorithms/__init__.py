"""From episodes to an update. The mathematics is in pure functions."""
