"""The vector env, whose slots can be stepped together or each on its own."""
