"""Evaluations: their settings, playing them, and reading what they saved."""
