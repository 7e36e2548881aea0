"""Tools from typed functions."""
