"""The server behind `toolgym host`."""
