"""The server that `toolgym serve` starts."""
