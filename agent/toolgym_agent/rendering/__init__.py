"""Between chat messages and a model's tokens."""
